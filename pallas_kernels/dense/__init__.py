"""Products with dense weights: FP8 tiles, bfloat16 or float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.dense import cpp, cpu, gpu, reference
from pallas_kernels.formats import BLOCK, Packed, Stored

_SMALL_WEIGHT = 2**19  # Elements. Expanded whole, such a weight still fits a CPU's cache.


def dense_product(
    x: Float[Array, "tokens groups inner"], weight: Stored, backend: Backend
) -> Float32[Array, "tokens out"]:
    """x times an [out, inner] weight, whose rows fall into equal runs, one for each group of x."""
    data = weight.data if isinstance(weight, Packed) else weight
    if backend.kernels == "cpp" and cpp.takes(x, len(data)):
        return cpp.product(x, weight, backend)
    if backend.on_cpu and data.dtype != jnp.float32 and data.size > _SMALL_WEIGHT:
        return cpu.product(x, weight)
    scaled = not backend.on_cpu and x.dtype == jnp.bfloat16 and x.shape[-1] % BLOCK == 0
    # XLA cannot compile its fused product in a program for several devices.
    if scaled and isinstance(weight, Packed) and not jax.sharding.get_abstract_mesh().manual_axes:
        return gpu.product(x, weight)
    return reference.product(x, weight)
