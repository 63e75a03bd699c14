"""The indexer's scores as Pallas kernels that read the paged keys in place.

A program dequantises a block of keys, and scores it for every row of its tile that can use it.
`layout.py` says which of the three kernels runs.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import MXFP4, QuantizedArray
from pallas_kernels.indexer.layout import CANDIDATES, MIXED, SCAN, ScoreLayout, run_scoring
from pallas_kernels.indexer.pallas_top_k import radix_select, run_maxima
from pallas_kernels.indexer.types import Column, PagedKeys, Queries, Scores
from pallas_kernels.pallas_triton import mxfp4_pairs, ptx
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import (
    MIN_DOT_SIZE,
    MMA_ROWS,
    dequantize_tile,
    dot_rows,
    read_stored,
    separate_rows,
    take_turns,
)

__all__ = ["radix_select", "run_maxima", "score"]


class _Settings(NamedTuple):
    layout: ScoreLayout
    block_size: int
    in_pairs: bool
    backend: Backend


def score(
    queries: Queries, keys: PagedKeys, start: Column, span: int, block_size: int, backend: Backend
) -> Scores:
    """Scores of the columns from `start` on. Those from a row's `visible` on may hold anything."""
    heads = queries.heads
    in_pairs = isinstance(keys.pool, QuantizedArray) and ptx.applies(heads.dtype, backend)
    if in_pairs:
        reordered = mxfp4_pairs.reorder(heads.reshape(len(heads), -1)).reshape(heads.shape)
        queries = queries._replace(heads=reordered * mxfp4_pairs.RESCALE)

    def run(layout: ScoreLayout, start: Array, queries: Queries, keys: PagedKeys) -> Scores:
        name, tile, grid, out, work, *_ = layout
        if name == SCAN:
            heads, weights = (_even_heads(each) for each in queries[:2])
            queries = queries._replace(heads=_in_head_pairs(heads, tile.tokens), weights=weights)
        body = {SCAN: _scan, MIXED: _mixed, CANDIDATES: _candidates}[name]
        kernel = functools.partial(body, _Settings(layout, block_size, in_pairs, backend))
        return launch(name, kernel, (start, queries, keys), out, grid, backend, tile, work=work)

    return run_scoring(run, queries, keys, start, span, backend, pl.cdiv(heads.shape[1], 2))


def _scan(settings: _Settings, start: Any, queries: Any, keys: Any, out: Any) -> None:
    """The rows are one sequence's. A thread holds two heads of a row, and needs no other's sums."""
    tile, count, (tiles, steps, _, width) = settings.layout.tile, out.shape[0], queries.heads.shape
    slot, reach = read(queries.slot, 0), read(queries.visible, full_range(count)).max()
    program, lanes = pl.program_id(0), full_range(2 * tile.tokens)

    blocks = _blocks(settings, reach - read(start, 0))
    cuts = jnp.minimum(lax.div(settings.layout.busy + blocks - 1, jnp.maximum(blocks, 1)), tiles)

    def score_block(turn: Array) -> None:
        columns = block_range(lax.div(turn, cuts), tile.rows, out.shape[1])
        cut = lax.rem(turn, cuts)
        group = read(start, 0) + columns.ids
        decoded = _read_keys(settings, keys, slot, group, group < reach, queries)

        @pl.loop(lax.div(cut * tiles, cuts), lax.div((cut + 1) * tiles, cuts))
        def _(index: Array) -> None:
            rows = block_range(index, tile.tokens, count)

            def add_heads(step: Array, total: Array) -> Array:
                query = read(queries.heads, index, step, lanes, full_range(width))
                matches = separate_rows(jnp.maximum(dot_rows(query, decoded), 0.0))
                for head, own in enumerate(matches):
                    weight = read(queries.weights, rows, 2 * step + head)[:, None]
                    total = ptx.multiply_add(own, weight, total, settings.backend)
                return total

            total = lax.fori_loop(
                0, steps, add_heads, jnp.zeros((tile.tokens, tile.rows), jnp.float32)
            )
            write(out, rows, columns, value=total)

    take_turns(program, settings.layout.grid[0], blocks * cuts, score_block)


def _even_heads(x: Float[Array, "rows heads *width"]) -> Array:
    return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), *[(0, 0)] * (x.ndim - 2)])


def _in_head_pairs(x: Float[Array, "rows heads width"], tokens: int) -> Array:
    """[tiles, pairs of heads, 2 * tokens, width], with rows as `interleave_rows` has them."""
    rows, heads, width = x.shape
    x = x.reshape(rows // tokens, -1, MMA_ROWS, heads // 2, 2, width).transpose(0, 3, 1, 4, 2, 5)
    return x.reshape(rows // tokens, heads // 2, 2 * tokens, width)


def _mixed(settings: _Settings, start: Any, queries: Any, keys: Any, out: Any) -> None:
    program, size = pl.program_id(0), settings.layout.tile.tokens
    rows, last = block_range(pl.program_id(1), size, out.shape[0]), (pl.program_id(1) + 1) * size
    slots, visible = read(queries.slot, rows), read(queries.visible, rows)

    def score_sequence(begin: Array) -> Array:
        slot = read(queries.slot, begin)
        end = jnp.where((rows.ids > begin) & (slots != slot), rows.ids, last).min()
        reach = jnp.where((rows.ids >= begin) & (rows.ids < end), visible, 0).max()

        def score_block(index: Array) -> None:
            columns = block_range(index, settings.layout.tile.rows, out.shape[1])
            group = read(start, 0) + columns.ids
            block = _read_keys(settings, keys, slot, group, group < reach, queries)

            @pl.loop(begin, end)
            def _(row: Array) -> None:
                write(out, row, columns, value=_score_row(block, queries, row))

        take_turns(
            program, settings.layout.grid[0], _blocks(settings, reach - read(start, 0)), score_block
        )
        return end

    lax.while_loop(lambda begin: begin < last, score_sequence, last - size)


def _candidates(settings: _Settings, start: Any, queries: Any, keys: Any, out: Any) -> None:
    program, row, block_size = pl.program_id(0), pl.program_id(1), settings.block_size
    slot, visible, first = read(queries.slot, row), read(queries.visible, row), read(start, 0)

    def score_block(index: Array) -> None:
        columns = block_range(index, settings.layout.tile.rows, out.shape[1])
        entry = quotient(first + columns.ids, block_size)
        listed = entry < queries.candidates.shape[1]
        group = (read(queries.candidates, row, MaskedIndex(entry, listed)) - entry) * block_size
        group += first + columns.ids
        seen = listed & (group < visible)
        scores = _score_row(_read_keys(settings, keys, slot, group, seen, queries), queries, row)
        write(out, row, columns, value=jnp.where(seen, scores, -jnp.inf))

    take_turns(program, settings.layout.grid[0], _blocks(settings, visible - first), score_block)


def _blocks(settings: _Settings, count: Array) -> Array:
    """The blocks of keys in the first `count` columns."""
    size, span = settings.layout.tile.rows, settings.layout.out.shape[1]
    return quotient(jnp.clip(count, 0, span) + size - 1, size)


def _read_keys(
    settings: _Settings,
    keys: Any,
    slot: Array,
    group: Array,
    seen: Bool[Array, " columns"],
    queries: Any,
) -> Float[Array, "columns width"]:
    """A sequence's keys, in the type of the query heads."""
    page_rows = settings.layout.page_rows
    entry = quotient(group, page_rows)
    page = read(keys.page_table, slot, MaskedIndex(entry, seen))
    rows = MaskedIndex.gather((page - entry) * page_rows + group, seen)
    stored = read_stored(keys.pool, MXFP4, rows, pl.next_power_of_2(queries.heads.shape[-1]))
    if settings.in_pairs:
        assert isinstance(stored, QuantizedArray)
        return mxfp4_pairs.decode(stored, settings.backend)
    return dequantize_tile(stored, MXFP4, queries.heads.dtype, settings.backend)


def _score_row(block: Array, queries: Any, row: Array) -> Float32[Array, " columns"]:
    heads = full_range(queries.heads.shape[1], MIN_DOT_SIZE)
    matches = dot_rows(block, read(queries.heads, row, heads, full_range(queries.heads.shape[2])))
    return (jnp.maximum(matches, 0.0) * read(queries.weights, row, heads)[None]).sum(1)
