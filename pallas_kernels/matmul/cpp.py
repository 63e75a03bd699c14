"""The dense matmul in C++."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, data_and_scale, with_derivative_of
from pallas_kernels.formats import BLOCK, MaybeQuantized
from pallas_kernels.matmul import reference, xla
from pallas_kernels.shapes import Grouped, Projected
from pallas_kernels.split_k import SplitKPartials


def matmuls(
    x: SplitKPartials, weights: Sequence[MaybeQuantized], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    def one_matmul(x: Array, weight: MaybeQuantized) -> Array:
        fits = is_supported(x, data_and_scale(weight)[0])
        return (matmul if fits else xla.matmul)(x, weight, backend)

    return reference.one_by_one(one_matmul, x, weights, dtype)


def is_supported(x: Grouped, data: Array) -> bool:
    """It needs whole blocks. In the full checkpoint, only the patch embedding lacks them."""
    _, groups, inner = x.shape
    whole = inner % BLOCK == 0 and (groups == 1 or len(data) % (groups * BLOCK) == 0)
    return whole and data.dtype not in (jnp.float16, jnp.float64)


def matmul(x: Grouped, weight: MaybeQuantized, backend: Backend) -> Projected:
    def fast(x: Array, weight: MaybeQuantized) -> Array:
        data, scale = data_and_scale(weight)
        return call("dense", backend, (len(x), len(data)), x.astype(jnp.float32), data, scale)

    return with_derivative_of(reference.matmul, fast)(x, weight)
