"""The dense product in C++."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, data_and_scale, with_derivative_of
from pallas_kernels.dense import reference
from pallas_kernels.formats import BLOCK, Stored


def takes(x: Float[Array, "tokens groups inner"], data: Array) -> bool:
    """It works in whole blocks. Of the release, only the patch embedding has others."""
    _, groups, inner = x.shape
    whole = inner % BLOCK == 0 and (groups == 1 or len(data) % (groups * BLOCK) == 0)
    return whole and data.dtype not in (jnp.float16, jnp.float64)


def product(
    x: Float[Array, "tokens groups inner"], weight: Stored, backend: Backend
) -> Float32[Array, "tokens out"]:
    def fast(x: Array, weight: Stored) -> Array:
        data, scale = data_and_scale(weight)
        return call("dense", backend, (len(x), len(data)), x.astype(jnp.float32), data, scale)

    return with_derivative_of(reference.product, fast)(x, weight)
