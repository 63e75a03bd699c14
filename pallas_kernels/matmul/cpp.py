"""The dense matmul in C++."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import WITH_BFLOAT16, call, data_and_scale
from pallas_kernels.formats import BLOCK, MaybeQuantized, QuantizedArray
from pallas_kernels.matmul import reference, xla
from pallas_kernels.shapes import Grouped, Projected
from pallas_kernels.split_k import SplitKPartials


def matmuls(
    x: SplitKPartials, weights: Sequence[MaybeQuantized], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    def one_matmul(x: Array, weight: MaybeQuantized) -> Array:
        fits = is_supported(x, *data_and_scale(weight))
        return (matmul if fits else xla.matmul)(x, weight, backend)

    return reference.one_by_one(one_matmul, x, weights, dtype)


def is_supported(x: Grouped, data: Array, scale: Array) -> bool:
    """It needs whole blocks. In the full checkpoint, only the patch embedding lacks them."""
    _, groups, inner = x.shape
    is_repacked = scale.dtype == jnp.bfloat16  # Then each row has scales of its own.
    whole = inner % BLOCK == 0 and (groups == 1 or is_repacked or len(data) % (groups * BLOCK) == 0)
    return whole and data.dtype not in (jnp.float16, jnp.float64)


def matmul(x: Grouped, weight: MaybeQuantized, backend: Backend) -> Projected:
    data, scale = data_and_scale(weight)
    operands = x.astype(jnp.float32), data, scale
    return call("dense", backend, (len(x), len(data)), *operands, rounds=backend.rounds(data.size))


def repacks(data: Any, backend: Backend) -> bool:
    """Whether an FP8 or bfloat16 weight with this shape and type gains by `repack`."""
    is_narrow = data.dtype in (jnp.uint8, jnp.bfloat16)
    return is_narrow and backend.rounds(data.size) and data.shape[1] % BLOCK == 0


def repack(weight: MaybeQuantized, backend: Backend) -> QuantizedArray:
    """Round a weight to int8, plus 128, with a bfloat16 scale for each block of a row.

    Only these kernels read that form. They round the input of its matmuls too.
    """
    data, scale = data_and_scale(weight)
    results = [
        jax.ShapeDtypeStruct(data.shape, jnp.uint8),
        jax.ShapeDtypeStruct((len(data), data.shape[1] // BLOCK), jnp.bfloat16),
    ]
    return QuantizedArray(*call("repack", backend, results, data, scale))


def rounded_types(backend: Backend) -> str:
    return "int8 and bfloat16" if backend.target in WITH_BFLOAT16 else "int8"
