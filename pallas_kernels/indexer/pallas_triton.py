"""The indexer's scores as Pallas kernels that read the paged keys in place.

A program takes a block of columns. In a full scan it also takes a tile of rows, and dequantises the
keys once for all the rows of one sequence. With candidates, each row has keys of its own.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import MXFP4
from pallas_kernels.indexer.top_k import top_k
from pallas_kernels.indexer.types import Column, PagedKeys, Queries, Scores
from pallas_kernels.pallas_triton.configs import tile_for
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import MIN_DOT_SIZE, dot_rows, read_rows
from pallas_kernels.tuning import Tile

__all__ = ["TOP_K_SORTS", "score", "top_k"]

TOP_K_SORTS = False  # This `top_k` returns its winners in column order, not by score.


def score(
    queries: Queries, keys: PagedKeys, start: Column, span: int, block_size: int, backend: Backend
) -> Scores:
    """Scores of the columns from `start` on; -inf where the row cannot see the group."""
    rows, heads, width = queries.heads.shape
    tile = tile_for(backend, "indexer", rows, (heads, width), queries.heads.dtype)
    scans, page_rows = queries.candidates is None, jax.tree.leaves(keys.pool)[0].shape[1]
    tile = tile._replace(tokens=math.gcd(rows, tile.tokens) if scans else 1)
    name = "indexer_scan" if scans else "indexer_candidates"
    body = _scan_kernel if scans else functools.partial(_candidates_kernel, block_size)
    kernel = functools.partial(body, tile, page_rows)
    flat = keys._replace(pool=jax.tree.map(lambda a: a.reshape(-1, a.shape[2]), keys.pool))
    out = jax.ShapeDtypeStruct((rows, span), jnp.float32)
    grid = pl.cdiv(span, tile.rows), rows // tile.tokens
    return launch(name, kernel, (start[None], queries, flat), out, grid, backend, tile=tile)


def _scan_kernel(tile: Tile, page_rows: int, start: Any, queries: Any, keys: Any, out: Any) -> None:
    columns = block_range(pl.program_id(0), tile.rows, out.shape[1])
    rows = block_range(pl.program_id(1), tile.tokens, out.shape[0])
    group, last = read(start, 0) + columns.ids, (pl.program_id(1) + 1) * tile.tokens
    slots, visible = read(queries.slot, rows), read(queries.visible, rows)

    def score_sequence(begin: Array) -> Array:
        slot = read(queries.slot, begin)
        end = jnp.where((rows.ids > begin) & (slots != slot), rows.ids, last).min()
        reach = jnp.where((rows.ids >= begin) & (rows.ids < end), visible, 0).max()

        @pl.when(group.min() < reach)
        def _() -> None:
            block = _read_keys(keys, page_rows, slot, group, group < reach, queries.heads)

            @pl.loop(begin, end)
            def _(row: Array) -> None:
                scores = _score_row(block, queries, row, group < read(queries.visible, row))
                write(out, row, columns, value=scores)

        @pl.when(group.min() >= reach)
        def _() -> None:
            @pl.loop(begin, end)
            def _(row: Array) -> None:
                write(out, row, columns, value=jnp.full(tile.rows, -jnp.inf))

        return end

    lax.while_loop(lambda begin: begin < last, score_sequence, last - tile.tokens)


def _candidates_kernel(
    block_size: int, tile: Tile, page_rows: int, start: Any, queries: Any, keys: Any, out: Any
) -> None:
    row, columns = pl.program_id(1), block_range(pl.program_id(0), tile.rows, out.shape[1])
    column = read(start, 0) + columns.ids
    entry = quotient(column, block_size)
    listed = entry < queries.candidates.shape[1]
    group = (read(queries.candidates, row, MaskedIndex(entry, listed)) - entry) * block_size
    group += column
    seen = listed & (group < read(queries.visible, row))
    block = _read_keys(keys, page_rows, read(queries.slot, row), group, seen, queries.heads)
    write(out, row, columns, value=_score_row(block, queries, row, seen))


def _read_keys(
    keys: Any, page_rows: int, slot: Array, group: Array, seen: Bool[Array, " columns"], heads: Any
) -> Float[Array, "columns width"]:
    """A sequence's keys, in the type of the query heads."""
    entry = quotient(group, page_rows)
    ids = (read(keys.page_table, slot, MaskedIndex(entry, seen)) - entry) * page_rows + group
    size = pl.next_power_of_2(heads.shape[2])
    return read_rows(keys.pool, MXFP4, MaskedIndex.gather(ids, seen), size, heads.dtype)


def _score_row(block: Array, queries: Any, row: Array, seen: Array) -> Float32[Array, " columns"]:
    heads = full_range(queries.heads.shape[1], MIN_DOT_SIZE)
    matches = dot_rows(block, read(queries.heads, row, heads, full_range(queries.heads.shape[2])))
    scores = (jnp.maximum(matches, 0.0) * read(queries.weights, row, heads)[None]).sum(1)
    return jnp.where(seen, scores, -jnp.inf)
