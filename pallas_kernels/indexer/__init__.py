"""The indexer's top-k groups for each token, in time linear in its context and bounded scratch.

A tile of rows walks over the keys a span at a time, and merges each span's scores into the best
so far. Earlier columns come first in every merge, so ties go to the lowest index.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.backend import Backend, largest_divisor
from pallas_kernels.indexer.types import NEVER_VISIBLE, PagedKeys, Queries, Scores, groups_at

TILE_ROWS = 256
FIRST_SPAN, FIRST_GPU_SPAN = 1024, 16_384  # Keys. A GPU scores that many just as quickly.
SPAN_GROWTH = 16  # Longer contexts take longer spans, so that the walk stays short.
MAX_SCORES = 2**23  # The most scores that are held at once.


class Selector(NamedTuple):
    """How many groups and candidate blocks a layer selects."""

    groups: int
    block_size: int  # Groups in a candidate block.
    blocks: int = 0  # Candidate blocks to choose for later layers.


class Selection(NamedTuple):
    groups: Int32[Array, "rows groups"]  # Best first, then -1.
    candidates: Int32[Array, "rows blocks"] | None  # As in `Queries`.


class _Best(NamedTuple):
    """The running top-k of each row."""

    scores: Float32[Array, "rows k"]
    ids: Int32[Array, "rows k"]

    @classmethod
    def empty(cls, rows: int, k: int) -> "_Best":
        return cls(jnp.full((rows, k), -jnp.inf, jnp.float32), jnp.zeros((rows, k), jnp.int32))

    def merge(self, scores: Scores, first_id: Array, backend: Backend) -> "_Best":
        k, both = self.ids.shape[1], jnp.concatenate([self.scores, scores], 1)
        scores, index = backend.implementation("indexer").top_k(both, k, backend)
        kept = jnp.take_along_axis(self.ids, index, 1, mode="clip")
        return _Best(scores, jnp.where(index < k, kept, first_id + index - k))


def select(queries: Queries, keys: PagedKeys, selector: Selector, backend: Backend) -> Selection:
    rows = len(queries.slot)
    tile_rows = largest_divisor(rows, TILE_ROWS)
    select_tile = functools.partial(_select_tile, keys, selector, backend)
    if tile_rows == rows:
        return select_tile(queries)
    tiles = jax.tree.map(lambda a: a.reshape(-1, tile_rows, *a.shape[1:]), queries)
    return jax.tree.map(lambda a: a.reshape(rows, -1), lax.map(select_tile, tiles))


def _select_tile(
    keys: PagedKeys, selector: Selector, backend: Backend, queries: Queries
) -> Selection:
    kernels = backend.implementation("indexer")
    rows, block_size = len(queries.slot), selector.block_size
    most_columns = keys.page_table.shape[1] * jax.tree.leaves(keys.pool)[0].shape[1]
    if queries.candidates is not None:
        most_columns = min(most_columns, queries.candidates.shape[1] * block_size)
    columns = jnp.minimum(queries.visible.max(), most_columns)

    def walk(span: int, reach: int) -> Selection:
        """Select among at most `reach` columns."""
        ranks_blocks = selector.blocks and reach > selector.blocks * block_size

        def visit(step: Array, best: tuple[_Best, _Best | None]) -> tuple[_Best, _Best | None]:
            groups, blocks = best
            scores = kernels.score(queries, keys, step * span, span, block_size, backend)
            scores = jnp.where(scores == 0, 0.0, scores)  # top_k ranks +0 above -0.
            if blocks is not None:
                first = step * (span // block_size)
                by_block = _block_scores(scores, first, queries, block_size)
                blocks = blocks.merge(by_block, first, backend)
            return groups.merge(scores, step * span, backend), blocks

        start = _Best.empty(rows, selector.groups)
        best = start, _Best.empty(rows, selector.blocks) if ranks_blocks else None
        if reach <= span:
            groups, blocks = visit(jnp.int32(0), best)
        else:
            groups, blocks = lax.fori_loop(0, (columns + span - 1) // span, visit, best)
        if not kernels.TOP_K_SORTS:
            scores, order = lax.top_k(groups.scores, selector.groups)
            groups = _Best(scores, jnp.take_along_axis(groups.ids, order, 1))
        group_ids = groups_at(groups.ids, queries.candidates, block_size)
        candidates = None
        if blocks is not None:
            unseen = NEVER_VISIBLE // block_size
            candidates = jnp.sort(jnp.where(blocks.scores > -jnp.inf, blocks.ids, unseen))
        elif selector.blocks:  # There is room for every block.
            candidates = jnp.tile(jnp.arange(selector.blocks, dtype=jnp.int32), (rows, 1))
        return Selection(jnp.where(groups.scores > -jnp.inf, group_ids, -1), candidates)

    first = FIRST_SPAN if backend.on_cpu or backend.is_reference("indexer") else FIRST_GPU_SPAN
    spans = [math.lcm(first, block_size)]
    while (longer := spans[-1] * SPAN_GROWTH) < most_columns and rows * longer <= MAX_SCORES:
        spans.append(longer)
    reaches = [*spans[1:], most_columns]
    walks = [functools.partial(walk, *pair) for pair in zip(spans, reaches, strict=True)]
    return lax.switch(sum(columns > span for span in spans[1:]), walks)


def _block_scores(scores: Scores, first_block: Array, queries: Queries, block_size: int) -> Scores:
    """A block scores as its best group, except that the one with the newest group always wins."""
    best = scores.reshape(len(scores), -1, block_size).max(-1)
    newest = (queries.visible[:, None] - 1) // block_size
    return jnp.where(first_block + jnp.arange(best.shape[1]) == newest, jnp.inf, best)
