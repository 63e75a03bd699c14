"""The indexer's scores as Pallas kernels that read the paged keys where they lie.

A program takes a block of columns. In a full scan it also takes a tile of rows, and expands the
keys once for all the rows of one sequence. With candidates, each row has keys of its own.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import launch
from pallas_kernels.formats import BLOCK, CODES_PER_WORD, E2M1_SHORTFALL, Packed
from pallas_kernels.indexer.common import PagedKeys, Queries
from pallas_kernels.registers import dot_rows, expand_mxfp4

_COLUMNS = 128
_FLOAT32_COLUMNS = 16  # Products without matrix instructions hold far more in registers.
_TILE_ROWS = 16
_MIN_DOT_SIZE = 16


def score(
    queries: Queries,
    keys: PagedKeys,
    start: Int32[Array, ""],
    span: int,
    block_size: int,
    interpret: bool,
) -> Float32[Array, "rows span"]:
    """Scores of the columns from `start` on; -inf where the row cannot see the group."""
    rows, heads, width = queries.heads.shape
    weights = queries.weights
    if isinstance(keys.pool, Packed):
        weights *= E2M1_SHORTFALL
    # Triton's tiles are powers of two. The zeros add nothing to a score.
    more_heads, more_width = (max(pl.next_power_of_2(n), _MIN_DOT_SIZE) - n for n in (heads, width))
    queries = queries._replace(
        heads=jnp.pad(queries.heads, ((0, 0), (0, more_heads), (0, more_width))),
        weights=jnp.pad(weights, ((0, 0), (0, more_heads))),
    )
    columns = math.gcd(span, _FLOAT32_COLUMNS if queries.heads.dtype == jnp.float32 else _COLUMNS)
    if queries.candidates is None:
        kernel, name, tile_rows = _scan_kernel, "indexer_scan", math.gcd(rows, _TILE_ROWS)
    else:
        kernel = functools.partial(_candidates_kernel, block_size=block_size)
        name, tile_rows = "indexer_candidates", 1
    return launch(
        kernel,
        *(start[None], queries, keys),
        out=jax.ShapeDtypeStruct((rows, span), jnp.float32),
        out_block=pl.BlockSpec((tile_rows, columns), lambda part, tile: (tile, part)),
        grid=(span // columns, rows // tile_rows),
        num_warps=4,
        num_stages=1,
        name=name,
        interpret=interpret,
    )


def _scan_kernel(start: Any, queries: Any, keys: Any, out: Any) -> None:
    tile_rows, columns = out.shape
    first_row, first_group = pl.program_id(1) * tile_rows, start[0] + pl.program_id(0) * columns
    group = first_group + jnp.arange(columns)
    tile, index = pl.ds(first_row, tile_rows), jnp.arange(tile_rows)
    slots, visible = queries.slot[tile], queries.visible[tile]

    def score_sequence(begin: Array) -> Array:
        slot = queries.slot[first_row + begin]
        end = jnp.where((index > begin) & (slots != slot), index, tile_rows).min()
        reach = jnp.where((index >= begin) & (index < end), visible, 0).max()

        @pl.when(first_group < reach)
        def _() -> None:
            block = _load_keys(keys, slot, jnp.where(group < reach, group, 0), queries.heads)

            @pl.loop(begin, end)
            def _(i: Array) -> None:
                seen = group < queries.visible[first_row + i]
                out[i, :] = jnp.where(seen, _score_row(block, queries, first_row + i), -jnp.inf)

        @pl.when(first_group >= reach)
        def _() -> None:
            @pl.loop(begin, end)
            def _(i: Array) -> None:
                out[i, :] = jnp.full(columns, -jnp.inf, out.dtype)

        return end

    lax.while_loop(lambda begin: begin < tile_rows, score_sequence, jnp.int32(0))


def _candidates_kernel(start: Any, queries: Any, keys: Any, out: Any, *, block_size: int) -> None:
    row, columns, blocks = pl.program_id(1), out.shape[1], queries.candidates.shape[1]
    column = start[0] + pl.program_id(0) * columns + jnp.arange(columns)
    entry, within = _divide(column, block_size)
    group = queries.candidates[row, jnp.minimum(entry, blocks - 1)] * block_size + within
    seen = (entry < blocks) & (group < queries.visible[row])
    block = _load_keys(keys, queries.slot[row], jnp.where(seen, group, 0), queries.heads)
    out[0, :] = jnp.where(seen, _score_row(block, queries, row), -jnp.inf)


def _load_keys(keys: Any, slot: Array, group: Array, heads: Any) -> Float[Array, "columns width"]:
    """A sequence's keys, at the width and in the type of the padded query heads."""
    pool, width = keys.pool, heads.shape[2]
    entry, row = _divide(group, jax.tree.leaves(pool)[0].shape[1])
    page = keys.page_table[slot, entry]

    def load(array: Any, size: int) -> Array:
        if size == array.shape[2]:
            return array[page, row, :]
        # The last element stands in for those past the end, which meet zeros in the query.
        element = jnp.minimum(jnp.arange(size), array.shape[2] - 1)
        return array[page[:, None], row[:, None], element[None, :]]

    if not isinstance(pool, Packed):
        return load(pool, width).astype(heads.dtype)
    words, scale = load(pool.data, width // CODES_PER_WORD), load(pool.scale, width // BLOCK)
    return expand_mxfp4(words, scale, heads.dtype)


def _score_row(block: Array, queries: Any, row: Array) -> Float32[Array, " columns"]:
    matches = dot_rows(block, queries.heads[row])
    return (jnp.maximum(matches, 0.0) * queries.weights[row][None, :]).sum(1)


def _divide(x: Array, size: int) -> tuple[Array, Array]:
    """`divmod` without its corrections for negative numbers."""
    return lax.div(x, jnp.int32(size)), lax.rem(x, jnp.int32(size))
