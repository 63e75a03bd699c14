"""The indexer's scores in XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.backend import contract, largest_divisor
from pallas_kernels.formats import MXFP4
from pallas_kernels.indexer.common import PagedKeys, Queries, groups_at

_KEYS_AT_A_TIME = 2**14  # Each row gathers and expands its own keys.


def score(
    queries: Queries, keys: PagedKeys, start: Int32[Array, ""], span: int, block_size: int
) -> Float32[Array, "rows span"]:
    """Scores of the columns from `start` on; -inf where the row cannot see the group."""
    page_rows = jax.tree.leaves(keys.pool)[0].shape[1]

    def score_row(query: Queries) -> Array:
        group = groups_at(start + jnp.arange(span), query.candidates, block_size)
        seen = group < query.visible
        group = jnp.where(seen, group, 0)
        page = keys.page_table[query.slot, group // page_rows]
        rows = jax.tree.map(lambda a: a[page, group % page_rows], keys.pool)
        matches = contract("gd,hd->gh", MXFP4.dequantize(rows, query.heads.dtype), query.heads)
        return jnp.where(seen, (jax.nn.relu(matches) * query.weights).sum(-1), -jnp.inf)

    batch_size = largest_divisor(len(queries.slot), _KEYS_AT_A_TIME // span)
    return lax.map(score_row, queries, batch_size=batch_size)
