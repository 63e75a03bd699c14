"""Attention in XLA, for one token and the rows gathered for it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import contract


def softmax_with_sink(
    scores: Float32[Array, "*tokens heads rows"],
    seen: Bool[Array, "*tokens rows"],
    sink: Float32[Array, " heads"],
) -> Float32[Array, "*tokens heads rows"]:
    """The sink takes a share of each head's weight and adds no value."""
    scores = jnp.where(seen[..., None, :], scores, -jnp.inf)
    peak = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink[:, None]))
    weights = jnp.exp(scores - peak)
    return weights / (weights.sum(-1, keepdims=True) + jnp.exp(sink[:, None] - peak))


def attend(
    query: Float[Array, "heads width"],
    rows: Float[Array, "rows width"],
    seen: Bool[Array, " rows"],
    sink: Float32[Array, " heads"],
) -> Float[Array, "heads width"]:
    """Each row is both key and value. Rows that are not seen may hold anything, NaN included."""
    rows = jnp.where(seen[:, None], rows, 0)
    scores = contract("hd,rd->hr", query, rows) * query.shape[-1] ** -0.5
    weights = softmax_with_sink(scores, seen, sink).astype(rows.dtype)
    return contract("hr,rd->hd", weights, rows).astype(query.dtype)
