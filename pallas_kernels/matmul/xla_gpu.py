"""The FP8 matmul as `lax.scaled_dot`, which XLA fuses: no dequantised weight reaches memory."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.formats import BLOCK, QuantizedArray


def matmul(
    x: BFloat16[Array, "tokens groups inner"], weight: QuantizedArray
) -> Float32[Array, "tokens out"]:
    tokens, groups, _ = x.shape

    def by_group(codes: Array, dtype: DTypeLike) -> Array:
        values = lax.bitcast_convert_type(codes, dtype)
        return values.reshape(groups, -1, codes.shape[1]).swapaxes(1, 2)

    out = lax.scaled_dot(
        x.swapaxes(0, 1),
        by_group(weight.data, jnp.float8_e4m3fn),
        rhs_scale=by_group(weight.scale.repeat(BLOCK, 0)[: len(weight.data)], jnp.float8_e8m0fnu),
        dimension_numbers=(((2,), (1,)), ((0,), (0,))),
        preferred_element_type=jnp.float32,
    )
    return out.swapaxes(0, 1).reshape(tokens, -1)
