"""The dense matmul, arranged for XLA's CPU back end.

Left alone, XLA converts the whole weight to float32 before it multiplies. These forms keep the
float32 values in registers (one token) or in the CPU's cache (several). The barriers stop XLA from
fusing the steps into one loop that it cannot vectorise.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float32

from pallas_kernels import formats
from pallas_kernels.backend import largest_divisor
from pallas_kernels.formats import BLOCK, MaybeQuantized, QuantizedArray, e4m3_unscaled
from pallas_kernels.matmul import reference
from pallas_kernels.shapes import Grouped, Projected

BLOCK_ELEMENTS = 2**21  # How much of a weight is dequantised at a time.
_FOLDS = 20  # At most this many segments of a row are added up before the sum along it.


def matmul(x: Grouped, weight: MaybeQuantized) -> Projected:
    tokens, groups, inner = x.shape
    out = (weight.data if isinstance(weight, QuantizedArray) else weight).shape[0]
    if out // groups % BLOCK or inner % BLOCK:
        return reference.matmul(x, weight)
    x = x.astype(jnp.float32)
    if tokens == 1:
        return _one_token(x[0], weight, out)[None]

    rows = largest_divisor(out // groups, BLOCK_ELEMENTS // inner, BLOCK)
    blocks = jax.tree.map(lambda a: a.reshape(out // rows, -1, a.shape[-1]), weight)
    by_group = x.swapaxes(0, 1)

    @jax.checkpoint  # Or a backward pass would keep every dequantised block.
    def block_matmul(group_and_block: tuple[Array, MaybeQuantized]) -> Array:
        group, block = group_and_block
        if isinstance(block, QuantizedArray):
            matrix = e4m3_unscaled(block.data).reshape(-1, BLOCK, inner) * barrier(_scales(block))
        else:
            matrix = block.astype(jnp.float32)
        return barrier(matrix.reshape(rows, inner)) @ by_group[group].T

    group_of_block = jnp.arange(out // rows) // (out // groups // rows)
    return lax.map(block_matmul, (group_of_block, blocks)).reshape(out, tokens).T


def _scales(weight: QuantizedArray) -> Float32[Array, "tile_rows 1 inner"]:
    return (formats.decode_e8m0(weight.scale) * formats.E4M3_RESCALE).repeat(BLOCK, 1)[:, None]


def _one_token(
    x: Float32[Array, "groups inner"], weight: MaybeQuantized, out: int
) -> Float32[Array, "out"]:
    groups, inner = x.shape
    factors = x.repeat(out // groups // BLOCK, 0)[:, None]  # One row for each row of tiles.
    if isinstance(weight, QuantizedArray):
        data, widen, factors = weight.data, e4m3_unscaled, factors * _scales(weight)
    else:
        data, widen = weight, _widen_bfloat16
    data, factors = data.reshape(-1, BLOCK, inner), barrier(factors)
    folds = largest_divisor(inner // BLOCK, _FOLDS)
    parts = zip(jnp.split(data, folds, -1), jnp.split(factors, folds, -1), strict=True)
    folded: Array = barrier(sum(widen(part) * factor for part, factor in parts))
    return folded.sum(-1).reshape(out)


def _widen_bfloat16(code: Array) -> Float32[Array, "..."]:
    bits = lax.bitcast_convert_type(code, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, jnp.float32)
