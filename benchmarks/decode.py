"""Decoding at batch 1 on a CPU: its share of read bandwidth, its memory, and what a high
`max_model_len` costs it.

    flashjax synthesize --preset slice DIR
    python benchmarks/decode.py DIR

The ceiling and both limits are measured in turns, so that drift cancels in the ratios.
"""

import os
import resource
import statistics
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from flashjax import LLM, SamplingParams
from flashjax.checkpoint.config_file import read_config
from flashjax.checkpoint.manifest import weights_of
from flashjax.model.transformer import Transformer

CONTEXT, STEPS, ROUNDS = 100, 5, 5


def bytes_per_token(model: Transformer) -> float:
    total = 0.0
    for weight in weights_of(model):
        if len(weight.names) > 1:
            total += weight.spec.size * model.config.num_experts_per_tok
        elif "embed." not in weight.names[0]:  # Of these, a token reads a few rows.
            total += weight.size
    return total


def read_bandwidth(data: np.ndarray) -> float:
    """The best of three passes on every core, in bytes a second."""
    threads, seconds = len(os.sched_getaffinity(0)), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(np.max, np.array_split(data, threads)))
            seconds.append(time.perf_counter() - start)
    return data.nbytes / min(seconds)


def start_decoding(llm: LLM) -> None:
    params = SamplingParams(ignore_eos=True, seed=0)
    llm._engine.add(llm._requests.for_reply(range(300, 300 + CONTEXT), params, "the prompt"))
    step_seconds(llm)  # The prefill, and the compiles.


def step_seconds(llm: LLM) -> float:
    """The median time of a step, sampler and host work included."""
    return statistics.median(timeit.repeat(llm._engine.step, number=1, repeat=STEPS))


def main(folder: Path) -> None:
    config = read_config(folder / "config.json")
    size = sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
    plain = {"kernels": "xla", "enable_prefix_caching": False, "decoder_replay": "off"}
    longest = LLM(folder, **plain)
    full_chunk, one_token = list(range(512)), SamplingParams(max_tokens=1)
    longest.generate(full_chunk, one_token)
    start = time.perf_counter()
    longest.generate(full_chunk, one_token)
    print(f"whole-model prefill: {512 / (time.perf_counter() - start):.1f} tokens/s")
    start_decoding(longest)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"peak memory: {peak / 1e9:.2f} GB, the checkpoint plus {(peak - size) / 1e9:.2f} GB")

    short, data = LLM(folder, max_model_len=4096, **plain), np.ones(2**28, np.uint64)
    start_decoding(short)
    rounds = [
        (read_bandwidth(data), step_seconds(longest), step_seconds(short)) for _ in range(ROUNDS)
    ]
    bandwidth, at_longest, at_short = map(statistics.median, zip(*rounds, strict=True))
    read = bytes_per_token(Transformer(config))
    print(
        f"decode: {1 / at_longest:.2f} tokens/s at {read / 1e9:.3f} GB a token, which is "
        f"{read / at_longest / bandwidth:.1%} of {bandwidth / 1e9:.1f} GB/s\n"
        f"a step at max_model_len {config.max_position_embeddings:,} against 4,096: "
        f"{at_longest / at_short:.2f} times"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
