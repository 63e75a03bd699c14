"""flashjax against llama.cpp on the 8-layer benchmark model.

    python benchmarks/llama_cpp/compare.py DIR MODEL.gguf LLAMA_CPP/build/bin [--rounds 3] [--long]

Their runs are interleaved, each on every core that this process may use. docs/performance.md says
how to build llama.cpp and convert the model for it.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts


class Work(NamedTuple):
    name: str
    batch: int
    prompt: int
    reply: int  # 0 to time the prompt.
    most_rounds: int = sys.maxsize


WORKS = [
    Work("Decode, 1 sequence", 1, 16, 48),
    Work("Decode, 8 sequences", 8, 16, 24),
    Work("Prefill, 512 tokens", 1, 512, 0),
]
LONG = Work("Prefill, 4,096 tokens", 1, 4096, 0, most_rounds=1)


def run(*command: object) -> tuple[Any, int]:
    """Run a command. Return the JSON that it prints, and its peak memory with mapped files."""
    arguments = list(map(str, command))
    child = subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    assert child.stdout is not None
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(arguments)}")
    return json.loads(output.strip().splitlines()[-1]), usage.ru_maxrss * 1024


def ours(folder: Path, work: Work) -> tuple[float, int, float]:
    """Run flashjax with its defaults. Return tokens/s, peak memory and share of the roofline."""
    sizes = ["--batch-size", work.batch, "--input-len", work.prompt, "--output-len", work.reply + 1]
    command = [sys.executable, "-m", "flashjax", "bench", "latency", "--model", folder, *sizes]
    report, peak = run(*command, "--num-iters", 1, "--json")
    phase = report["results"][0]["decode" if work.reply else "prefill"]
    return phase["tokens_per_s"], peak, phase["roofline"]["share"]


def theirs(gguf: Path, programs: Path, work: Work) -> tuple[float, int]:
    common = ["-m", gguf, "-t", len(os.sched_getaffinity(0)), "-fa", "on"]
    if work.batch > 1:
        sizes = ["-c", 2048, "-npp", work.prompt, "-ntg", work.reply, "-npl", work.batch]
        report, peak = run(
            programs / "llama-batched-bench", *common, *sizes, "--output-format", "jsonl"
        )
        return report["speed_tg"], peak
    sizes = ["-p", 0 if work.reply else work.prompt, "-n", work.reply, "-r", 1]
    # Its warm-up runs the whole prompt once more, which gains a long one nothing.
    skip = ["--no-warmup"] * (work.prompt > 512)
    report, peak = run(programs / "llama-bench", *common, *sizes, *skip, "-o", "jsonl")
    return report["avg_ts"], peak


def main(folder: Path, gguf: Path, programs: Path, rounds: int = 3, *, long: bool = False) -> None:
    """Print the median rates. `--long` adds a prompt that takes llama.cpp many minutes."""
    own_peaks: list[float] = []
    llama_peaks: list[float] = []
    for work in WORKS + [LONG] * long:
        count = min(rounds, work.most_rounds)
        runs = [(*ours(folder, work), *theirs(gguf, programs, work)) for _ in range(count)]
        own, own_peak, share, llama, llama_peak = zip(*runs, strict=True)
        own_peaks += own_peak
        llama_peaks += llama_peak
        ratios = [a / b for a, b in zip(own, llama, strict=True)]
        print(
            f"{work.name}: {statistics.median(own):.1f} against "
            f"{statistics.median(llama):.1f} tokens/s, "
            f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f}); "
            f"{statistics.median(share):.0%} of the roofline",
            flush=True,
        )
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(
        f"Peak memory: {max(own_peaks) / 1e9:.2f} GB, the checkpoint plus "
        f"{(max(own_peaks) - size) / 1e9:.2f} GB, against {max(llama_peaks) / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    cyclopts.run(main)
