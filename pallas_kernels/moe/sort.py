"""Sorting tokens by expert into tiles for the grouped matmul, and combining its results."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import quotient
from pallas_kernels.shapes import HiddenF32, TopKIds, TopKWeights


class Tiles(NamedTuple):
    """(Token, expert) pairs sorted by expert, each expert's run padded to whole tiles."""

    used: Int32[Array, ""]  # How many tiles are in use; they come first.
    expert: Int32[Array, " tiles"]
    token: Int32[Array, " rows"]  # The token in each row of each tile; 0 in padding.
    row: TopKIds  # Where each pair went; -1 if it is skipped.


def sort_into_tiles(topk_ids: TopKIds, experts: int, tile_rows: int) -> Tiles:
    pairs = topk_ids.size
    tiles = min(pairs, pairs // tile_rows + experts)
    expert = jnp.where(topk_ids >= 0, topk_ids, experts).reshape(-1)
    # On a GPU, `bincount` would take two launches, and atomics.
    sizes = (expert == jnp.arange(experts + 1)[:, None]).sum(-1, dtype=jnp.int32)
    tile_counts = quotient(sizes + tile_rows - 1, tile_rows)
    tile_ends = jnp.cumsum(tile_counts)
    padding_before = (tile_ends - tile_counts) * tile_rows - (jnp.cumsum(sizes) - sizes)

    rank = jnp.arange(pairs, dtype=jnp.int32)
    expert, pair = lax.sort((expert, rank), num_keys=1)
    place = jnp.where(expert < experts, rank + padding_before[expert], -1)

    def scatter(size: int, at: Array, values: Array) -> Array:
        return (
            jnp.zeros(size, jnp.int32).at[at].set(values, mode="drop", wrap_negative_indices=False)
        )

    row = scatter(pairs, pair, place)
    token = scatter(tiles * tile_rows, place, quotient(pair, topk_ids.shape[1]))
    tile_expert = (tile_ends[: experts - 1] <= jnp.arange(tiles)[:, None]).sum(-1, dtype=jnp.int32)
    return Tiles(tile_ends[experts - 1], tile_expert, token, row.reshape(topk_ids.shape))


def combine(
    rows: Float[Array, "rows hidden"], tiles: Tiles, topk_weights: TopKWeights
) -> HiddenF32:
    """Each token's weighted sum. Rows that no pair owns may hold anything."""
    outputs = jnp.where(tiles.row[..., None] >= 0, rows[tiles.row], 0)
    return (outputs.astype(jnp.float32) * topk_weights[..., None]).sum(1)
