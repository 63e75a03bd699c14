"""The indexer's scores in XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.backend import Backend, einsum_f32, largest_divisor
from pallas_kernels.formats import MXFP4
from pallas_kernels.indexer.types import Column, PagedKeys, Queries, Scores, Winners, groups_at

_KEYS_AT_A_TIME = 2**14  # When each row gathers and dequantises its own keys.
_ROWS_TO_SHARE = 64  # From this many, a scan of one sequence dequantises its keys only once.


def top_k(scores: Scores, k: int, backend: Backend) -> Winners:
    return lax.top_k(scores, k)


def score(
    queries: Queries, keys: PagedKeys, start: Column, span: int, block_size: int, backend: Backend
) -> Scores:
    """Scores of the columns from `start` on; -inf where the row cannot see the group."""
    page_rows = jax.tree.leaves(keys.pool)[0].shape[1]
    columns, rows = start + jnp.arange(span), len(queries.slot)

    def load(slot: Array, group: Int32[Array, " span"]) -> Array:
        page = keys.page_table.at[slot, group // page_rows].get(mode="clip")
        stored = jax.tree.map(lambda a: a[page, group % page_rows], keys.pool)
        return MXFP4.dequantize(stored, queries.heads.dtype)

    def score_row(query: Queries, shared: Array | None) -> Array:
        group = groups_at(columns, query.candidates, block_size)
        own = load(query.slot, group) if shared is None else shared
        matches = jax.nn.relu(einsum_f32("hd,gd->hg", query.heads, own))
        scores = einsum_f32("h,hg->g", query.weights, matches)
        return jnp.where(group < query.visible, scores, -jnp.inf)

    def score_rows(shared: Array | None) -> Array:
        batch_size = largest_divisor(rows, _KEYS_AT_A_TIME // span * (1 if shared is None else 4))
        return lax.map(lambda query: score_row(query, shared), queries, batch_size=batch_size)

    if queries.candidates is not None or rows < _ROWS_TO_SHARE:
        return score_rows(None)
    one_sequence = ((queries.slot == queries.slot[0]) | (queries.visible == 0)).all()
    return lax.cond(
        one_sequence, lambda: score_rows(load(queries.slot[0], columns)), lambda: score_rows(None)
    )
