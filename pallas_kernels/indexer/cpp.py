"""The indexer's scores and top-k in C++. It reads the paged keys in place."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import call, data_and_scale
from pallas_kernels.indexer.types import Column, PagedKeys, Queries, Scores, Winners


def top_k(scores: Scores, k: int, backend: Backend) -> Winners:
    results = [jax.ShapeDtypeStruct((len(scores), k), kind) for kind in (jnp.float32, jnp.int32)]
    best, columns = call("top_k", backend, results, scores)
    return best, columns


def score(
    queries: Queries, keys: PagedKeys, start: Column, span: int, block_size: int, backend: Backend
) -> Scores:
    """Scores of the columns from `start` on; -inf where the row cannot see the group."""
    heads, weights, slot, visible, candidates = queries
    every_block = np.zeros((len(slot), 0), np.int32)
    blocks = every_block if candidates is None else candidates
    by_row = heads.astype(jnp.float32), weights, slot, visible, blocks
    operands = *by_row, start, keys.page_table, *data_and_scale(keys.pool)
    return call("index_scores", backend, (len(slot), span), *operands, block_size=block_size)
