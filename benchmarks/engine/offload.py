"""Time to the first token of a 4,096-token conversation: cold, evicted, and after a restart.

    flashjax synthesize --preset slice DIR
    python benchmarks/engine/offload.py DIR

The restart is a new process, and the folder's files are dropped from the page cache. Linux only.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from flashjax import LLM, SamplingParams

LENGTH = 4096


def first_token(llm: LLM, seed: int, length: int = LENGTH) -> tuple[float, int]:
    """Return the TTFT in seconds, and the number of cached tokens."""
    prompt = np.random.default_rng(seed).integers(300, 30_000, length).tolist()
    start = time.perf_counter()
    (completion,) = llm.generate(prompt, SamplingParams(max_tokens=1))
    return time.perf_counter() - start, completion.cached_tokens


def run_process(model: Path, folder: Path, is_first: bool) -> dict[str, tuple[float, int]]:
    sizes = {"max_model_len": LENGTH + 64, "num_pages": LENGTH // 64 + 1, "warmup": True}
    with LLM(model, kv_offloading_size=1, kv_offloading_dir=folder, **sizes) as llm:
        if not is_first:
            return {"after a restart": first_token(llm, 0)}
        cold = first_token(llm, 0)
        for seed in range(1, 3):  # These take every page.
            first_token(llm, seed, LENGTH // 2 + 32)
        return {"cold": cold, "evicted": first_token(llm, 0)}


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(model: Path) -> None:
    with (
        tempfile.TemporaryDirectory(dir=model.parent) as scratch,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        results = pool.apply(run_process, (model, folder := Path(scratch), True))
        drop_from_page_cache(folder)
        results |= pool.apply(run_process, (model, folder, False))
    for name, (seconds, cached) in results.items():
        sooner = results["cold"][0] / seconds
        print(f"{name}: {seconds:.2f} s, {sooner:.1f} times sooner; {cached:,} tokens cached")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
