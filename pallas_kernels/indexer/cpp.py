"""The indexer's scores in C++, which reads the paged keys where they lie."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, data_and_scale
from pallas_kernels.indexer.reference import TOP_K_SORTS, top_k
from pallas_kernels.indexer.types import PagedKeys, Queries

__all__ = ["TOP_K_SORTS", "score", "top_k"]


def score(
    queries: Queries,
    keys: PagedKeys,
    start: Int32[Array, ""],
    span: int,
    block_size: int,
    backend: Backend,
) -> Float32[Array, "rows span"]:
    """Scores of the columns from `start` on; -inf where the row cannot see the group."""
    heads, weights, slot, visible, candidates = queries
    every_block = np.zeros((len(slot), 0), np.int32)
    return call(
        "index_scores",
        backend,
        (len(slot), span),
        *(heads.astype(jnp.float32), weights, slot, visible),
        every_block if candidates is None else candidates,
        *(start, keys.page_table, *data_and_scale(keys.pool)),
        block_size=block_size,
    )
