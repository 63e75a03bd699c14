"""How long the full model's default batch buckets take to compile.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/compile_time.py [BUCKET ...] [--gpu a100]

No GPU is needed. As in a warm-up, buckets compile on every core at once, and here none is cached.
"""

import argparse
import time

import jax
from absent_gpus import AbstractFullModel

from flashjax.runtime.xla_options import compile_at_once
from pallas_kernels.gpus import GPUS
from sharding.parallel_config import ParallelConfig


def main(sizes: list[int], gpu: str, tensor: int, data: int) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    layout = ParallelConfig(data, tensor, expert_parallel=data > 1)
    start, full = time.perf_counter(), AbstractFullModel(gpu, layout)
    sizes = sizes or full.runner.buckets
    compile_at_once(each for size in sizes for each in full.lower(size))
    print(f"{len(sizes)} buckets up to {max(sizes):,} tokens: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", type=int, nargs="*")
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("-tp", dest="tensor", type=int, default=8)
    parser.add_argument("-dp", dest="data", type=int, default=1, help="with expert parallelism")
    main(**vars(parser.parse_args()))
