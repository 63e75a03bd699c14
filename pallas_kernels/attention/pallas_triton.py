"""Sparse attention as a Pallas kernel that reads the quantised KV cache directly.

A program takes some heads of a few adjacent tokens. It gathers a tile of KV rows, dequantises it in
registers and folds it into an online softmax. Window rows that its tokens have in common, as a
block of drafts or a prompt's tokens do, are read once. At decode the rows are split between
programs too, as in flash-decoding, and a second kernel merges their partial results.

The KV rows are the left operand of both matmuls. With the heads there, each warp would hold the
whole accumulator, and spill it.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.attention.row_lists import RowList, Table
from pallas_kernels.attention.types import AttentionInput
from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import FP4_16, FP8_ROWS
from pallas_kernels.launches import LoopWork
from pallas_kernels.pallas_triton.indexing import MaskedIndex, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import (
    MIN_DOT_SIZE,
    apply_rope,
    dequantize_tile,
    dot_rows,
    read_partials,
    read_stored,
)
from pallas_kernels.shapes import Heads
from pallas_kernels.tile_configs import choose_split_k, cores_of, tile_for
from pallas_kernels.tuning import Tile

_LOWEST = -1e30  # The initial running maximum; unlike -inf, differences from it are finite.


class _Softmax(NamedTuple):
    """The online softmax state of some queries. The sums are relative to the running maximum."""

    peak: Float32[Array, " queries"]
    weight: Float32[Array, " queries"]
    values: Float32[Array, "queries width"]


class _Queries(NamedTuple):
    """The queries of one program. A query is one head of one token."""

    rows: MaskedIndex  # Among all the tokens' heads.
    token: Int32[Array, " queries"]
    head: MaskedIndex


def attend(inputs: AttentionInput, backend: Backend) -> Heads:
    queries, rope, sink, window, groups = inputs
    tokens, heads, width = queries.shape
    window, groups = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), (window, groups))
    counts = [each.ids.shape[1] for each in (window, groups) if each]
    tile = tile_for(backend, "sparse_attention", tokens, (heads, width, *counts), queries.dtype)
    tile = _fitted(tile, tokens, heads, backend)
    grid = pl.cdiv(heads, tile.inner // tile.tokens), tokens // tile.tokens
    steps = sum(pl.cdiv(tile.tokens * count, tile.rows) for count in counts)
    parts, per_part = choose_split_k(backend, tile, math.prod(grid), steps)
    final = jax.ShapeDtypeStruct((tokens * heads, width), queries.dtype)
    shapes = [(tokens * heads, parts)] * 2 + [(tokens * heads, parts, width)]
    out = final if parts == 1 else _Softmax._make(jax.ShapeDtypeStruct(s, "f4") for s in shapes)
    flat = AttentionInput(queries.if_small().reshape(-1, width), rope, sink, window, groups)
    kernel = functools.partial(_kernel, tile, per_part, backend)
    # An item is one head's attention to one row, which is about a byte for each of its columns.
    sharing = min(heads, tile.inner // tile.tokens)
    work = LoopWork(tile.rows * sharing, width / sharing, 4 * width, (per_part,))
    result = launch("attention", kernel, [flat], out, (*grid, parts), backend, tile, work=work)
    if parts > 1:
        tile = tile_for(backend, "attention_merge", tokens, (heads, width, parts), queries.dtype)
        operands, grid = (result, rope, sink), (heads, tokens)
        result = launch("attention_merge", _merge, operands, final, grid, backend, tile=tile)
    return result.reshape(queries.shape)


def _fitted(tile: Tile, tokens: int, heads: int, backend: Backend) -> Tile:
    """Choose a program's tokens, and its queries, of which `tile.inner` is the most.

    A token's selected rows are its own, so others join it only in place of padding.
    """
    heads = pl.next_power_of_2(heads)
    room = MIN_DOT_SIZE // heads
    together = max(min(room, tokens // cores_of(backend)), 1)
    together = math.gcd(1 << together.bit_length() - 1, tokens)
    queries = max(min(together * heads, tile.inner), MIN_DOT_SIZE)
    return tile._replace(tokens=together, inner=queries)


def _kernel(tile: Tile, per_part: int, backend: Backend, inputs: AttentionInput, out: Any) -> None:
    """One token's NaN reaches the others as 0 times NaN. They are then done again, one by one."""
    place = [pl.program_id(axis) for axis in range(3)]
    attend = functools.partial(_attend_tokens, tile, per_part, backend, inputs, out, place)
    if tile.tokens == 1:
        attend(None)
        return

    def one_pass(alone: Array) -> Array:
        has_nan = jnp.isnan(attend(alone)).astype(jnp.int32).max()
        return alone + 1 + (alone < 0) * (1 - has_nan) * tile.tokens

    lax.while_loop(lambda alone: alone < tile.tokens, one_pass, jnp.int32(-1))


def _attend_tokens(
    tile: Tile,
    per_part: int,
    backend: Backend,
    inputs: AttentionInput,
    out: Any,
    place: list[Array],
    alone: Int32[Array, ""] | None,
) -> Float32[Array, "queries width"]:
    """Write the results of a program's tokens, or if `alone` is not negative, of that one."""
    queries, rope, sink, window, groups = inputs
    first_token, part, dtype = place[1] * tile.tokens, place[2], queries.dtype
    if alone is not None:  # This adds 0, or addresses would be made ahead of the passes, and spill.
        first_token += jnp.minimum(alone + 1, 0)
    own = _queries(place[0], first_token, tile.tokens, tile.inner // tile.tokens, sink.shape[0])
    columns = full_range(width := queries.shape[1])
    size = len(columns.ids)
    query = read_partials(queries, own.rows, columns).astype(jnp.float32)
    query = apply_rope(query, rope, MaskedIndex(own.token), width).astype(dtype)

    def fold_table(listed: RowList, table: Table, first: Array, softmax: _Softmax) -> _Softmax:
        start, listed = listed.start_of(own.token)[None], listed._replace(alone=alone)

        def read_keys(first_place: Array) -> Array:
            def decode(places: Array) -> Array:
                stored = read_stored(
                    table.stored, table.format, listed.rows_at(places, table), size
                )
                return dequantize_tile(stored, table.format, dtype, backend)

            if table.format is not FP8_ROWS:
                return decode(first_place + jnp.arange(tile.rows))
            # Triton would decode FP8 again in every warp that multiplies it. It cannot move the
            # decoding past this, which joins rows that different threads will need.
            halves = [decode(first_place + 2 * jnp.arange(tile.rows // 2) + odd) for odd in (0, 1)]
            return jnp.stack(halves, -1).swapaxes(1, 2).reshape(tile.rows, size)

        def fold(step: Array, so_far: _Softmax) -> _Softmax:
            places = step * tile.rows + jnp.arange(tile.rows)
            rows, offset = listed.rows_at(places, table), places[:, None] - start
            keys = read_keys(step * tile.rows)
            seen = jnp.asarray(rows.inside)[:, None] & (offset >= 0) & (offset < listed.count)
            scores = jnp.where(seen, dot_rows(keys, query) * width**-0.5, -jnp.inf)
            peak = jnp.maximum(so_far.peak, scores.max(0))
            kept, weights = jnp.exp(so_far.peak - peak), jnp.exp(scores - peak[None])
            values = so_far.values * kept[None] + dot_rows(keys.T, weights.astype(dtype).T)
            return _Softmax(peak, so_far.weight * kept + weights.sum(0), values)

        # Loop over this part's steps only, and skip the empty ones at either end.
        low, high = listed.used_steps(tile.rows, table)
        return lax.fori_loop(
            jnp.maximum(low, first), jnp.minimum(high, first + per_part), fold, softmax
        )

    zeros, first = jnp.zeros(tile.inner, jnp.float32), part * per_part
    softmax = _Softmax(zeros + _LOWEST, zeros, jnp.zeros((size, tile.inner), jnp.float32))
    recent = RowList.overlapping(window.ids, first_token, tile.tokens)
    rings = Table(window.rings, FP8_ROWS)
    softmax = fold_table(recent, rings, first, softmax)
    if window.own is not None:
        softmax = fold_table(recent, Table(window.own, FP8_ROWS, rings.height), first, softmax)
    if groups is not None:
        first -= pl.cdiv(tile.tokens * recent.count, tile.rows)
        selected = RowList.end_to_end(groups.ids, first_token, tile.tokens)
        softmax = fold_table(selected, Table(groups.pool, FP4_16), first, softmax)
    softmax = softmax._replace(values=softmax.values.T)

    if alone is not None:
        wanted = (alone < 0) | (own.token == first_token + alone)
        wanted &= True if own.rows.inside is None else own.rows.inside
        own = own._replace(rows=MaskedIndex.gather(own.rows.ids, wanted))
    if isinstance(out, _Softmax):
        write(out.peak, own.rows, part, value=softmax.peak)
        write(out.weight, own.rows, part, value=softmax.weight)
        write(out.values, own.rows, part, columns, value=softmax.values)
    else:
        _finish(softmax, rope, sink, own, out)
    return softmax.values


def _queries(
    head_block: Array, first_token: Array, tokens: int, head_tile: int, heads: int
) -> _Queries:
    lane = jnp.arange(tokens * head_tile, dtype=jnp.int32)
    token, head = first_token + quotient(lane, head_tile), lane & head_tile - 1
    head += head_block * head_tile
    if heads % head_tile == 0:
        return _Queries(MaskedIndex(token * heads + head), token, MaskedIndex(head))
    rows = MaskedIndex.gather(token * heads + head, head < heads)
    return _Queries(rows, token, MaskedIndex(head, head < heads))


def _merge(parts: Any, rope: Any, sink: Any, out: Any) -> None:
    own = _queries(pl.program_id(0), pl.program_id(1), 1, 1, sink.shape[0])
    part = full_range(parts.peak.shape[1])
    peaks = read(parts.peak, own.rows, part, other=_LOWEST)
    kept = jnp.exp(peaks - peaks.max(1)[:, None])
    weight = (read(parts.weight, own.rows, part) * kept).sum(1)
    values = read(parts.values, own.rows, part, full_range(out.shape[1]))
    values = (values * kept[:, :, None]).sum(1)
    _finish(_Softmax(peaks.max(1), weight, values), rope, sink, own, out)


def _finish(softmax: _Softmax, rope: Any, sink: Any, own: _Queries, out: Any) -> None:
    """Add the attention sink to the denominator, normalise, and apply inverse RoPE."""
    logit, width = read(sink, own.head), out.shape[1]
    peak = jnp.maximum(softmax.peak, logit)
    kept = jnp.exp(softmax.peak - peak)
    values = softmax.values * (kept / (softmax.weight * kept + jnp.exp(logit - peak)))[:, None]
    values = apply_rope(values, rope, MaskedIndex(own.token), width, inverse=True)
    write(out, own.rows, full_range(width), value=values)
