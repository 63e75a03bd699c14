"""The dense matmul in XLA, in the form that suits the device and the weight."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK, MaybeQuantized, QuantizedArray
from pallas_kernels.matmul import reference, xla_cpu, xla_gpu
from pallas_kernels.shapes import Grouped, Projected
from pallas_kernels.split_k import SplitKPartials

_SMALL_WEIGHT = 2**19  # Elements. Dequantised whole, such a weight still fits a CPU's cache.


def matmuls(
    x: SplitKPartials, weights: Sequence[MaybeQuantized], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    return reference.one_by_one(lambda x, weight: matmul(x, weight, backend), x, weights, dtype)


def matmul(x: Grouped, weight: MaybeQuantized, backend: Backend) -> Projected:
    data = weight.data if isinstance(weight, QuantizedArray) else weight
    if backend.on_cpu and data.dtype != jnp.float32 and data.size > _SMALL_WEIGHT:
        return xla_cpu.matmul(x, weight)
    fuses = not backend.on_cpu and x.dtype == jnp.bfloat16 and x.shape[-1] % BLOCK == 0
    # XLA cannot compile its fused matmul in a program for several devices.
    sharded = jax.sharding.get_abstract_mesh().manual_axes
    if fuses and not sharded and isinstance(weight, QuantizedArray):
        return xla_gpu.matmul(x, weight)
    return reference.matmul(x, weight)
