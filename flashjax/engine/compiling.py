"""What XLA is told when it compiles a step."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from pallas_kernels.backend import Backend

_MOST_COMPILES = 8
_COMMANDS = "FUSION,DYNAMIC_SLICE_FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL"


def compiler_options(backend: Backend) -> dict[str, Any] | None:
    """For a function that is not called from inside another.

    XLA keeps to 256 bits unless asked, and unpacking weights is bound by arithmetic.
    """
    return {"xla_cpu_prefer_vector_width": 512} if backend.on_cpu else None


@functools.cache
def in_one_command_buffer() -> dict[str, Any] | None:
    """With XLA's own list, each loop and each large collective would end a command buffer."""
    name = "xla_gpu_enable_command_buffer"
    if name in os.environ.get("XLA_FLAGS", ""):
        return None
    options = {name: f"{_COMMANDS},WHILE,COLLECTIVES,COLLECTIVES_KERNEL"}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # An older XLA lacks the last.
        options = {name: f"{_COMMANDS},WHILE,COLLECTIVES"}
    return options


def compile_at_once(lowered: Iterable[Any]) -> None:
    """XLA keeps to one core for most of a compile, and lets go of the interpreter."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILES)) as pool:
        for compiling in [pool.submit(each.compile) for each in lowered]:
            compiling.result()
