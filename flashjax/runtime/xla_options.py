"""XLA's compiler options for a step, and compiling in parallel."""

import functools
import gc
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from flashjax.utils.log import Advance
from pallas_kernels.backend import Backend

_MOST_COMPILES = 16
_COMMAND_LIST = "xla_gpu_enable_command_buffer"
# XLA records a buffer with NCCL's collectives again for each run, so they stay outside.
_COMMANDS = "FUSION,DYNAMIC_SLICE_FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"


def compiler_options(backend: Backend) -> dict[str, Any] | None:
    """Options for a top-level jit, which is the only kind that takes them.

    XLA uses 256-bit vectors unless asked, and dequantizing weights is compute-bound.
    """
    return {"xla_cpu_prefer_vector_width": 512} if backend.on_cpu else None


def step_options(backend: Backend) -> dict[str, Any] | None:
    """Options for the executables of a step. The user's XLA_FLAGS come first."""
    if backend.on_cpu:
        return compiler_options(backend)
    options: dict[str, Any] = {}
    # With XLA's own list, each loop would end a command buffer. On ROCm it does in any case.
    if not backend.on_amd:
        own_collectives = ",COLLECTIVES_KERNEL" if _has_collective_kernels() else ""
        options[_COMMAND_LIST] = _COMMANDS + own_collectives
        # Outside one, a loop would make the host wait for the device.
        options["xla_gpu_graph_min_graph_size"] = 1
    if backend.has_gpu_kernels:
        # It compiles each fusion again, and between our kernels the fusions are small.
        options["xla_gpu_experimental_enable_fusion_autotuner"] = False
    flags = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in options.items() if name not in flags}


@functools.cache
def _has_collective_kernels() -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={_COMMAND_LIST: "COLLECTIVES_KERNEL"}).lower().compile()
    except jax.errors.JaxRuntimeError:  # An older XLA.
        return False
    return True


def compile_at_once(lowered: Iterable[Any], advance: Advance = lambda _: None) -> None:
    """Compile in threads, since XLA uses one core for most of a compile and releases the GIL."""

    def compile_one(each: Any) -> None:
        each.compile()
        advance(1)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILES))
    was_collecting = gc.isenabled()
    try:
        gc.disable()  # Lowering makes many objects that last, and collections take a quarter of it.
        for compiling in [pool.submit(compile_one, each) for each in lowered]:
            compiling.result()
    finally:
        if was_collecting:
            gc.enable()
        pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for those that have begun.
