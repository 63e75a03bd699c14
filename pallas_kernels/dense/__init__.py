"""Products with dense weights: FP8 tiles, bfloat16 or float32."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.deferred import Deferred
from pallas_kernels.dense import cpp, cpu, gpu, reference, scaled
from pallas_kernels.formats import BLOCK, Packed, Stored

_SMALL_WEIGHT = 2**19  # Elements. Expanded whole, such a weight still fits a CPU's cache.


def dense_product(
    x: Float[Array, "tokens groups inner"], weight: Stored, backend: Backend
) -> Float32[Array, "tokens out"]:
    """x times an [out, inner] weight, whose rows fall into equal runs, one for each group of x."""
    return dense_products(Deferred.of(x), [weight], backend, jnp.float32)[0].value()


def dense_products(
    x: Deferred, weights: Sequence[Stored], backend: Backend, dtype: DTypeLike
) -> list[Deferred]:
    """The same for several weights of one width. A token's groups may be laid end to end."""
    # XLA's own product is as good for a weight that needs no unpacking.
    if backend.kernels == "pallas" and all(isinstance(weight, Packed) for weight in weights):
        flat = x.reshape(x.shape[0], -1)
        return gpu.products(flat, cast(Sequence[Packed], weights), backend, dtype)
    inner = jax.tree.leaves(weights)[0].shape[1]
    grouped = x.value().reshape(x.shape[0], -1, inner)
    return [Deferred(_product(grouped, weight, backend)[None], dtype) for weight in weights]


def _product(
    x: Float[Array, "tokens groups inner"], weight: Stored, backend: Backend
) -> Float32[Array, "tokens out"]:
    data = weight.data if isinstance(weight, Packed) else weight
    if backend.kernels == "cpp" and cpp.takes(x, data):
        return cpp.product(x, weight, backend)
    if backend.on_cpu and data.dtype != jnp.float32 and data.size > _SMALL_WEIGHT:
        return cpu.product(x, weight)
    fuses = not backend.on_cpu and x.dtype == jnp.bfloat16 and x.shape[-1] % BLOCK == 0
    # XLA cannot compile its fused product in a program for several devices.
    if fuses and isinstance(weight, Packed) and not jax.sharding.get_abstract_mesh().manual_axes:
        return scaled.product(x, weight)
    return reference.product(x, weight)
