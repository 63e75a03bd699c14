"""Loading the C++ kernels, and calling them."""

import ctypes
import functools
import itertools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.build import is_cut_off, library_path
from pallas_kernels.formats import MaybeQuantized, QuantizedArray

ISA_VARIABLE = "FLASHJAX_CPU_ISA"
ROUNDS_FROM = 2**19
"""The fewest weights of a matmul that rounds its inputs. Smaller ones would gain little."""
WITH_BFLOAT16 = ("avx512_bf16", "amx")

_HANDLERS = (
    *("repack", "dense", "experts", "mapped_experts"),
    *("attention", "index_scores", "top_k", "hyper_connection"),
)


class Unavailable(Exception):
    """The C++ kernels cannot be used; the message says why."""


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets of this CPU, slowest first. The first call loads the kernels."""
    if not (path := library_path()).exists():
        raise Unavailable("they have not been built")
    try:
        if is_cut_off(path):
            raise OSError(f"{path} is cut off")
        library = ctypes.CDLL(str(path))
        for name in _HANDLERS:
            handler = jax.ffi.pycapsule(getattr(library, f"flashjax_{name}"))
            jax.ffi.register_ffi_target(f"flashjax_{name}", handler, platform="cpu")
    except (OSError, RuntimeError) as error:
        raise Unavailable(f"they cannot be loaded: {error}") from error
    name_of = library.flashjax_instructions
    name_of.argtypes, name_of.restype = [ctypes.c_size_t], ctypes.c_char_p
    names = itertools.takewhile(bool, map(name_of, itertools.count()))
    return tuple(name.decode() for name in names)


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the library that XLA does not call. Other Python threads run while it does."""
    instruction_sets()
    found = getattr(ctypes.CDLL(str(library_path())), f"flashjax_{name}")
    found.restype, found.argtypes = result, arguments
    return found


def fastest(full_precision: bool) -> Backend:
    """With the instruction set that the environment names, if it names one."""
    sets = instruction_sets()
    if (name := os.environ.get(ISA_VARIABLE, "").strip().lower() or sets[-1]) not in sets:
        raise ValueError(f"{ISA_VARIABLE} is {name!r}, but this CPU has only {', '.join(sets)}")
    return Backend("cpp", "cpu", name, rounds_from=None if full_precision else ROUNDS_FROM)


def call(
    name: str,
    backend: Backend,
    shape: tuple[int, ...] | list[jax.ShapeDtypeStruct],
    *operands: Any,
    in_place: bool = False,
    **attributes: Any,
) -> Any:
    """Call a C++ kernel. A shape alone means float32. `in_place` overwrites operand 0."""
    instruction_sets()
    kernel = jax.ffi.ffi_call(
        f"flashjax_{name}",
        shape if isinstance(shape, list) else jax.ShapeDtypeStruct(shape, jnp.float32),
        vmap_method="sequential",
        input_output_aliases={0: 0} if in_place else None,
    )
    # With JAX's 64-bit types on, an id may have been widened.
    operands = tuple(a.astype(jnp.int32) if a.dtype == jnp.int64 else a for a in operands)
    return kernel(*operands, instructions=backend.target, **attributes)


def data_and_scale(stored: MaybeQuantized) -> tuple[Any, Any]:
    return stored if isinstance(stored, QuantizedArray) else (stored, np.zeros(0, np.uint8))
