"""Attention in XLA, which gathers the rows of a tile of tokens at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.attention.types import AttentionInput
from pallas_kernels.backend import Backend, einsum_f32, largest_divisor
from pallas_kernels.formats import FP4_16, FP8_ROWS
from pallas_kernels.shapes import Heads

_CPU_TILE, _GPU_TILE = 8, 256  # Tokens. In the full checkpoint, each one's rows take 1.3 MB.
_LEAST_GATHERED = 2**19  # Elements.


def softmax_with_sink(
    scores: Float32[Array, "*tokens heads rows"],
    seen: Bool[Array, "*tokens rows"],
    sink: Float32[Array, " heads"],
) -> Float32[Array, "*tokens heads rows"]:
    """The attention sink joins each head's denominator, and adds no value."""
    scores = jnp.where(seen[..., None, :], scores, -jnp.inf)
    peak = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink[:, None]))
    weights = jnp.exp(scores - peak)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(sink[:, None] - peak))


def attend(inputs: AttentionInput, backend: Backend) -> Heads:
    queries, rope, sink, window, groups = inputs

    @jax.checkpoint  # Or a backward pass would keep every token's rows.
    def attend_token(token: tuple[Array, Array, Array | None]) -> Array:
        query, recent, selected = token

        def window_rows(rings: Array, own: Array) -> Array:
            new = recent - rings.shape[0] * rings.shape[1]
            return jnp.where(new[:, None] >= 0, _rows(own[None], new), _rows(rings, recent))

        if window.own is None:
            stored = jax.tree.map(lambda rings: _rows(rings, recent), window.rings)
        else:
            stored = jax.tree.map(window_rows, window.rings, window.own)
        rows, seen = FP8_ROWS.dequantize(stored, query.dtype), recent >= 0
        if groups is not None and selected is not None:
            stored = jax.tree.map(lambda pool: _rows(pool, selected), groups.pool)
            rows = jnp.concatenate([rows, FP4_16.dequantize(stored, query.dtype)])
            seen = jnp.concatenate([seen, selected >= 0])
        rows = jnp.where(seen[:, None], rows, 0)
        scores = einsum_f32("hd,rd->hr", query, rows) * query.shape[-1] ** -0.5
        weights = softmax_with_sink(scores, seen, sink).astype(rows.dtype)
        return einsum_f32("hr,rd->hd", weights, rows).astype(query.dtype)

    most = _CPU_TILE if backend.on_cpu else _GPU_TILE
    if backend.differentiable:  # Each tile's gradient is as large as the tables, so few are best.
        rows_each = sum(each.ids.shape[1] for each in (window, groups) if each)
        most = max(most, _LEAST_GATHERED // (rows_each * queries.shape[2]))
    tile = largest_divisor(queries.shape[0], most)
    tokens = rope(queries.value()), window.ids, groups and groups.ids
    return rope.inverse(lax.map(attend_token, tokens, batch_size=tile))


def _rows(array: Array, ids: Int32[Array, " rows"]) -> Array:
    return array.at[jnp.divmod(jnp.maximum(ids, 0), array.shape[1])].get(mode="clip")
