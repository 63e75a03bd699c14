"""How long the full model's default batch buckets take to compile for 8 H100 at `-tp 8`.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/compile_time.py [BUCKET ...]

No GPU is needed. As in a warm-up, buckets compile on every core at once, and here none is cached.
"""

import sys
import time

import jax
from absent_gpus import AbstractFullModel

from flashjax.runtime.xla_options import compile_at_once
from sharding.parallel_config import ParallelConfig


def main(sizes: list[int]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    start, full = time.perf_counter(), AbstractFullModel("h100", ParallelConfig(tensor=8))
    sizes = sizes or full.runner.buckets
    compile_at_once(each for size in sizes for each in full.lower(size))
    print(f"{len(sizes)} buckets up to {max(sizes):,} tokens: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
