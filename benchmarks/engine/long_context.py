"""Peak memory beyond the KV cache, for a prompt of 13,000 tokens and then one of 131,072.

    python benchmarks/engine/long_context.py tests/data/tiny

Each length runs in a process of its own, on a copy of the checkpoint with its limit raised.
"""

import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from flashjax import LLM, SamplingParams
from flashjax.cache.layout import size_in_bytes

LENGTHS = (13_000, 131_072)


def memory_beyond_kv_cache(folder: Path, length: int) -> int:
    llm = LLM(folder, max_model_len=length + 64, num_pages=length // 64 + 2)
    prompt = np.random.default_rng(0).integers(3, 700, length).tolist()
    start = time.perf_counter()
    (completion,) = llm.generate(prompt, SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0))
    assert np.isfinite([value for row in completion.logprobs or () for value in row.values()]).all()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    beyond = peak - size_in_bytes(llm.engine.cache_layout.abstract())
    print(
        f"{length:,} tokens: {time.perf_counter() - start:.0f} s, {beyond / 1e6:.0f} MB", flush=True
    )
    return beyond


def main(checkpoint: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(checkpoint, Path(scratch, "model"))
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = 2 * max(LENGTHS)
        (folder / "config.json").write_text(json.dumps(config))
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            short, long = (pool.apply(memory_beyond_kv_cache, (folder, n)) for n in LENGTHS)
    print(f"memory beyond the KV cache: {long / short:.2f} times")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
