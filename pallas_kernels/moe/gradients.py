"""The experts' MXFP4 matmul in a form that JAX can differentiate, with respect to its inputs.

It takes a few tiles of tokens at a time, and dequantises only their experts. The backward pass
dequantises them again, so no float weights are kept.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import MXFP4, QuantizedArray
from pallas_kernels.moe.sort import combine, sort_into_tiles
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.shapes import Hidden, HiddenF32, TopK
from pallas_kernels.split_k import clamped_swiglu
from pallas_kernels.tuning import next_power_of_2

_LEAST_ROWS, _MOST_ROWS = 8, 256  # Of a tile.
_CPU_ELEMENTS, GPU_ELEMENTS = 2**20, 2**26  # Dequantised at once, for each of the three matrices.
_LEAST_STEPS = 4  # Over the stack, however small it is.


def mxfp4_experts(
    x: Hidden, topk: TopK, weights: ExpertWeights, limit: float, backend: Backend
) -> HiddenF32:
    (topk_ids, topk_weights), (experts, width, _) = topk, weights.gate.data.shape
    rows = min(max(next_power_of_2(topk_ids.size // experts), _LEAST_ROWS), _MOST_ROWS)
    room = (_CPU_ELEMENTS if backend.on_cpu else GPU_ELEMENTS) // (width * x.shape[1])
    at_once = max(min(room, experts // _LEAST_STEPS), 1)
    tiles = sort_into_tiles(topk_ids, experts, rows)
    places = jnp.zeros(len(tiles.token), jnp.float32).at[tiles.row]
    shares = places.add(topk_weights, mode="drop", wrap_negative_indices=False)

    def by_step(array: Array, *shape: int) -> Array:
        padding = -len(tiles.expert) % at_once * (len(array) // len(tiles.expert))
        return jnp.pad(array, (0, padding)).reshape(-1, at_once, *shape)

    def run(
        ids: Int32[Array, " tiles"],
        inputs: Float[Array, "tiles rows hidden"],
        shares: Float32[Array, "tiles rows"],
    ) -> Float[Array, "tiles rows hidden"]:
        def matmul(inputs: Array, stack: QuantizedArray) -> Array:
            matrices = MXFP4.dequantize(jax.tree.map(lambda a: a[ids], stack), x.dtype)
            precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
            return jnp.einsum("eti,eoi->eto", inputs, matrices, precision=precision)

        gate, up = (matmul(inputs, stack).astype(jnp.float32) for stack in weights[:2])
        inner = clamped_swiglu(gate, up, limit) * shares[..., None]
        return matmul(inner.astype(x.dtype), weights.down)

    @jax.checkpoint
    def step(operands: tuple[Array, ...]) -> Array:
        first, *others = operands
        return lax.cond(first < tiles.used, run, lambda _, inputs, __: 0 * inputs, *others)

    ids = by_step(tiles.expert)
    inputs = x[by_step(tiles.token, rows)]
    outputs = lax.map(step, (at_once * jnp.arange(len(ids)), ids, inputs, by_step(shares, rows)))
    return combine(outputs.reshape(-1, x.shape[1]), tiles, jnp.ones_like(topk_weights))
