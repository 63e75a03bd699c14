"""Measuring this machine's peak memory bandwidth and matmul FLOP/s."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flashjax.model.transformer import ExecutionConfig
from flashjax.planning.flops import Work
from flashjax.runtime.device import free_device_memory
from flashjax.runtime.xla_options import compiler_options
from pallas_kernels.backend import einsum_f32
from pallas_kernels.matmul import cpp, matmul

_PASSES, _SECONDS = 5, 0.4  # Minimums, so that some pass may find the machine quiet.
_ROW = 4096  # The width of the array that is read.
_LEAST_CACHE = 2**25
_GPU_CACHE = 2**28  # The largest last-level cache of current GPUs; JAX does not report it.


class PeakRates(NamedTuple):
    bytes_per_s: float
    flops_per_s: float

    def seconds(self, work: Work) -> float:
        """The roofline time, at which memory reads and compute overlap perfectly."""
        return max(work.bytes / self.bytes_per_s, work.flops / self.flops_per_s)

    def bound(self, work: Work) -> str:
        reads = work.bytes / self.bytes_per_s >= work.flops / self.flops_per_s
        return "memory" if reads else "compute"


def measure_peak_rates(execution: ExecutionConfig) -> PeakRates:
    """Measure one device, and scale by the mesh's GPUs. CPU devices all share the same cores."""
    devices = 1 if execution.backend.on_cpu else execution.mesh.size
    return PeakRates(devices * _read_rate(execution), devices * _matmul_rate(execution))


def cache_bytes(on_cpu: bool) -> int:
    """The total size of the last-level cache. A CPU may have one for each group of cores."""
    if not on_cpu:
        return _GPU_CACHE
    sizes = {}
    try:
        for folder in Path("/sys/devices/system/cpu").glob("cpu*/cache/index3"):
            kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
            sizes[(folder / "shared_cpu_list").read_text()] = kibibytes * 2**10
    except (OSError, ValueError):
        return _LEAST_CACHE
    return max(sum(sizes.values()), _LEAST_CACHE)


def _read_rate(execution: ExecutionConfig) -> float:
    """Time several ways to read memory and take the best, since any one may be compute-bound."""
    backend = execution.backend
    size = min(16 * cache_bytes(backend.on_cpu), 2**32, free_device_memory() // 4)
    data, row = jnp.ones((size // (4 * _ROW), _ROW), jnp.float32), jnp.ones(_ROW, jnp.float32)
    options = compiler_options(backend)
    add = jax.jit(lambda data: data.sum(1), compiler_options=options)
    multiply = jax.jit(jnp.matmul, compiler_options=options)
    seconds = min(_fastest(lambda: add(data)), _fastest(lambda: multiply(data, row)))
    if backend.on_cpu:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        parts = np.array_split(np.asarray(data).view(np.uint64), cores or 1)
        with ThreadPoolExecutor(cores) as pool:
            seconds = min(seconds, _fastest(lambda: list(pool.map(np.max, parts))))
    return data.nbytes / seconds


def _matmul_rate(execution: ExecutionConfig) -> float:
    """Take the faster of XLA's matmul and the kernels' own, which may use a narrower dtype."""
    backend = execution.backend
    side, options = 2048 if backend.on_cpu else 8192, compiler_options(backend)
    # Random values, because a GPU draws less power for zeros and then clocks higher.
    values = np.random.default_rng(0).standard_normal((side, side), np.float32)
    x, weight = jnp.asarray(values, execution.dtype), jnp.asarray(values, jnp.bfloat16)
    stored = cpp.repack(weight, backend) if cpp.repacks(weight, backend) else weight
    plain = jax.jit(lambda a, b: einsum_f32("ij,jk->ik", a, b), compiler_options=options)
    own = jax.jit(lambda a, b: matmul(a[:, None], b, backend), compiler_options=options)
    return 2 * side**3 / min(_fastest(lambda: plain(x, x)), _fastest(lambda: own(x, stored)))


def _fastest(call: Callable[[], object]) -> float:
    jax.block_until_ready(call())  # This compiles.
    seconds: list[float] = []
    while len(seconds) < _PASSES or sum(seconds) < _SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return min(seconds)
