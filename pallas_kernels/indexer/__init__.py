"""The indexer's top-k groups for each token, in time linear in its context and bounded scratch.

A tile of rows walks over the keys a span at a time, and merges each span's scores into the best
so far. Earlier columns come first in every merge, so ties go to the lowest index.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from pallas_kernels.backend import Backend, largest_divisor, quotient
from pallas_kernels.indexer import top_k as gpu_top_k
from pallas_kernels.indexer.layout import SCAN_ROWS, SCAN_SPAN
from pallas_kernels.indexer.types import (
    NEVER_VISIBLE,
    Counts,
    PagedKeys,
    Queries,
    Scores,
    groups_at,
)
from pallas_kernels.tuning import ceil_div

TILE_ROWS = 256
FIRST_SPAN = 1024  # Keys.
SPAN_GROWTH = 16  # Longer contexts take longer spans, so that the walk stays short.
MAX_SCORES = 2**23  # The most scores that are held at once.
# A GPU's kernels stop at the end of the context, so past its first span one long span serves all.
FIRST_GPU_SPAN, MAX_GPU_SCORES = 4096, 2**26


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

    def merge(self, span: "_Span", backend: Backend) -> "_Best":
        k, both = self.ids.shape[1], jnp.concatenate([self.scores, span.scores], 1)
        scores, index = backend.implementation("indexer").top_k(both, k, backend)
        kept = jnp.take_along_axis(self.ids, index, 1, mode="clip")
        return _Best(scores, jnp.where(index < k, kept, span.first_id + index - k))

    def merge_on_gpu(self, span: "_Span", is_only_span: bool, backend: Backend) -> "_Best":
        """The best stay in the order of their ids, and the span's scores are not copied."""
        rows, k = self.ids.shape
        scores, columns = gpu_top_k.top_k(span.scores, span.counts, k, span.scored, backend)
        own = _Best(scores, span.first_id + columns)
        if is_only_span:
            return own
        scores, ids = (jnp.concatenate(both, 1) for both in zip(self, own, strict=True))
        scores, index = gpu_top_k.top_k(scores, jnp.full(rows, 2 * k), k, span.scored, backend)
        return _Best(scores, jnp.take_along_axis(ids, index, 1, mode="clip"))


class _Span(NamedTuple):
    """The scores of some groups, or of some blocks of them."""

    scores: Scores
    counts: Counts  # A GPU's kernels leave the scores after these unwritten.
    first_id: Array
    scored: int  # The groups that it covers.


def select(queries: Queries, keys: PagedKeys, selector: Selector, backend: Backend) -> Selection:
    rows = len(queries.slot)
    tile_rows = largest_divisor(rows, TILE_ROWS, 1 if rows % SCAN_ROWS else SCAN_ROWS)
    select_tile = functools.partial(_select_tile, keys, selector, backend)
    # A step's decoding rows are dealt among the devices, and must not cost each of them its scan.
    may_scan = queries.candidates is None and tile_rows % SCAN_ROWS == 0 and _on_gpu(backend)
    if may_scan and tile_rows > SCAN_ROWS:
        select_tile = functools.partial(_prompt_apart, select_tile, selector)
    if tile_rows == rows:
        return select_tile(queries)
    tiles = jax.tree.map(lambda a: a.reshape(-1, tile_rows, *a.shape[1:]), queries)
    return jax.tree.map(lambda a: a.reshape(rows, -1), lax.map(select_tile, tiles))


def _on_gpu(backend: Backend) -> bool:
    return backend.has_gpu_kernels and not backend.is_reference("indexer")


def _prompt_apart(
    select_tile: Callable[[Queries], Selection], selector: Selector, queries: Queries
) -> Selection:
    """If one long sequence has most of the rows, select for it and then for the others.

    The scan takes only one sequence's rows. A row that sees nothing costs next to nothing.
    """
    rows, slot, sees = len(queries.slot), queries.slot, queries.visible > 0
    prompt = slot[((slot[:, None] == slot) & sees).sum(1).argmax()]
    is_prompt = (slot == prompt) & sees
    is_long = (is_prompt & (queries.visible > SCAN_SPAN)).any()
    is_second = ~is_prompt & sees & is_long & (2 * is_prompt.sum() > rows)
    first_slots = jnp.where(is_second.any(), prompt, slot)

    def one_pass(index: Array, so_far: Selection) -> Selection:
        own = is_second == (index == 1)
        visible = jnp.where(own, queries.visible, 0)
        new = select_tile(
            queries._replace(slot=jnp.where(index == 0, first_slots, slot), visible=visible)
        )
        return jax.tree.map(lambda a, b: jnp.where(own[:, None], a, b), new, so_far)

    blocks = jnp.zeros((rows, selector.blocks), jnp.int32) if selector.blocks else None
    nothing = Selection(jnp.zeros((rows, selector.groups), jnp.int32), blocks)
    return lax.fori_loop(0, 1 + is_second.any(), one_pass, nothing)


def _select_tile(
    keys: PagedKeys, selector: Selector, backend: Backend, queries: Queries
) -> Selection:
    kernels = backend.implementation("indexer")
    rows, block_size = len(queries.slot), selector.block_size
    most_columns = keys.page_table.shape[1] * jax.tree.leaves(keys.pool)[0].shape[1]
    if queries.candidates is not None:
        most_columns = min(most_columns, queries.candidates.shape[1] * block_size)
    columns = jnp.minimum(queries.visible.max(), most_columns)
    on_gpu = _on_gpu(backend)

    def walk(span: int, reach: int) -> Selection:
        """Select among at most `reach` columns."""
        ranks_blocks = selector.blocks and reach > selector.blocks * block_size

        def merge(best: _Best, own: _Span) -> _Best:
            if on_gpu:
                return best.merge_on_gpu(own, reach <= span, backend)
            return best.merge(own, backend)

        def visit(step: Array, best: tuple[_Best, _Best | None]) -> tuple[_Best, _Best | None]:
            groups, blocks = best
            scores = kernels.score(queries, keys, step * span, span, block_size, backend)
            if not on_gpu:
                scores = jnp.where(scores == 0, 0.0, scores)  # top_k ranks +0 above -0.
            own = _Span(scores, jnp.clip(queries.visible - step * span, 0, span), step * span, span)
            if blocks is not None:
                blocks = merge(blocks, _block_scores(own, queries, block_size, on_gpu, backend))
            return merge(groups, own), blocks

        start = _Best.empty(rows, selector.groups)
        best = start, _Best.empty(rows, selector.blocks) if ranks_blocks else None
        if reach <= span:
            groups, blocks = visit(jnp.int32(0), best)
        else:
            groups, blocks = lax.fori_loop(0, (columns + span - 1) // span, visit, best)
        if on_gpu:
            scores = jnp.where(groups.scores == 0, 0.0, groups.scores)
            scores, order = lax.top_k(scores, selector.groups)
            groups = _Best(scores, jnp.take_along_axis(groups.ids, order, 1))
        group_ids = groups_at(groups.ids, queries.candidates, block_size)
        candidates = None
        if blocks is not None:
            unseen = NEVER_VISIBLE // block_size
            candidates = jnp.sort(jnp.where(blocks.scores > -jnp.inf, blocks.ids, unseen))
        elif selector.blocks:  # There is room for every block.
            candidates = jnp.tile(jnp.arange(selector.blocks, dtype=jnp.int32), (rows, 1))
        return Selection(jnp.where(groups.scores > -jnp.inf, group_ids, -1), candidates)

    spans, reaches = (_gpu_spans if on_gpu else _spans)(rows, most_columns, block_size)
    walks = [functools.partial(walk, *pair) for pair in zip(spans, reaches, strict=True)]
    return lax.switch(sum(columns > reach for reach in reaches[:-1]), walks)


def _spans(rows: int, columns: int, block_size: int) -> tuple[list[int], list[int]]:
    """The span of each walk, and the most columns that it is used for."""
    spans = [math.lcm(FIRST_SPAN, block_size)]
    while (longer := spans[-1] * SPAN_GROWTH) < columns and rows * longer <= MAX_SCORES:
        spans.append(longer)
    return spans, [*spans[1:], columns]


def _gpu_spans(rows: int, columns: int, block_size: int) -> tuple[list[int], list[int]]:
    first = math.lcm(FIRST_GPU_SPAN, block_size)
    if columns <= first:
        return [columns + -columns % block_size], [columns]
    longest = first * max(min(MAX_GPU_SCORES // (rows * first), ceil_div(columns, first)), 1)
    return [first, longest], [first, columns]


def _block_scores(
    span: _Span, queries: Queries, block_size: int, on_gpu: bool, backend: Backend
) -> _Span:
    """A block scores as its best group, except that the one with the newest group always wins."""
    if on_gpu:
        best = gpu_top_k.run_maxima(span.scores, span.counts, block_size, span.scored, backend)
    else:
        best = span.scores.reshape(len(span.scores), -1, block_size).max(-1)
    first, newest = span.first_id // block_size, (queries.visible[:, None] - 1) // block_size
    best = jnp.where(first + jnp.arange(best.shape[1]) == newest, jnp.inf, best)
    return _Span(best, quotient(span.counts + block_size - 1, block_size), first, span.scored)
