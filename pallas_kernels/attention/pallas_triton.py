"""Sparse attention as a Pallas kernel that reads the quantised KV cache directly.

A program takes some heads of one token. It gathers a tile of rows, dequantises it in registers and
folds it into an online softmax. At decode the rows are split between programs too, as in
flash-decoding, and a second kernel merges their partial results.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from pallas_kernels.attention.types import AttentionInput, Groups, Window
from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import FP4_16, FP8_ROWS, RowFormat
from pallas_kernels.pallas_triton.configs import choose_split_k, tile_for
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import apply_rope, dot_rows, read_partials, read_rows
from pallas_kernels.shapes import Heads
from pallas_kernels.tuning import Tile

_LOWEST = -1e30  # The initial running maximum; unlike -inf, differences from it are finite.


class _Softmax(NamedTuple):
    """The online softmax state of some heads. The sums are relative to the running maximum."""

    peak: Float32[Array, " heads"]
    weight: Float32[Array, " heads"]
    values: Float32[Array, "heads width"]


class _Source(NamedTuple):
    """A table of KV rows and each token's ids into it, which count from `first_id`."""

    table: Any
    format: RowFormat
    ids: Any
    first_id: int = 0

    def rows(self, token: Array, places: MaskedIndex) -> MaskedIndex:
        row = read(self.ids, token, places, other=-1) - self.first_id
        return MaskedIndex.gather(row, (row >= 0) & (row < _height(self.table)))


def _sources(window: Window, groups: Groups | None) -> list[_Source]:
    sources = [_Source(window.rings, FP8_ROWS, window.ids)]
    if window.own is not None:
        sources.append(_Source(window.own, FP8_ROWS, window.ids, _height(window.rings)))
    return sources + ([_Source(groups.pool, FP4_16, groups.ids)] if groups else [])


def _height(table: Any) -> int:
    return jax.tree.leaves(table)[0].shape[0]


def attend(inputs: AttentionInput, backend: Backend) -> Heads:
    queries, rope, sink, window, groups = inputs
    tokens, heads, width = queries.shape
    window, groups = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), (window, groups))
    counts = [source.ids.shape[1] for source in _sources(window, groups)]
    tile = tile_for(backend, "attention", tokens, (heads, width, *counts), queries.dtype)
    head_tiles, steps = pl.cdiv(heads, tile.inner), sum(pl.cdiv(n, tile.rows) for n in counts)
    parts, per_part = choose_split_k(backend, tile, head_tiles * tokens, steps)
    final = jax.ShapeDtypeStruct(queries.shape, queries.dtype)
    shapes = [(tokens, heads, parts)] * 2 + [(tokens, heads, parts, width)]
    out = final if parts == 1 else _Softmax._make(jax.ShapeDtypeStruct(s, "f4") for s in shapes)
    kernel, grid = functools.partial(_kernel, tile, per_part), (head_tiles, tokens, parts)
    flat = AttentionInput(queries.if_small(), rope, sink, window, groups)
    result = launch("attention", kernel, [flat], out, grid, backend, tile=tile)
    if parts == 1:
        return result
    tile = tile_for(backend, "attention_merge", tokens, (heads, width, parts), queries.dtype)
    operands = result, rope, sink
    return launch("attention_merge", _merge, operands, final, (heads, tokens), backend, tile=tile)


def _kernel(tile: Tile, per_part: int, inputs: AttentionInput, out: Any) -> None:
    queries, rope, sink, window, groups = inputs
    token, part, dtype = pl.program_id(1), pl.program_id(2), queries.dtype
    heads, width = block_range(pl.program_id(0), tile.inner, queries.shape[1]), queries.shape[2]
    columns = full_range(width)
    size = len(columns.ids)
    query = read_partials(queries, token, heads, columns).astype(jnp.float32)
    query = apply_rope(query, rope, token, width).astype(dtype)

    def fold(source: _Source, step: Array, so_far: _Softmax) -> _Softmax:
        rows = source.rows(token, block_range(step, tile.rows, source.ids.shape[1]))
        seen = jnp.asarray(rows.inside)
        keys = read_rows(source.table, source.format, rows, size, dtype)
        scores = jnp.where(seen[None], dot_rows(query, keys) * width**-0.5, -jnp.inf)
        peak = jnp.maximum(so_far.peak, scores.max(1))
        kept, weights = jnp.exp(so_far.peak - peak), jnp.exp(scores - peak[:, None])
        values = so_far.values * kept[:, None] + dot_rows(weights.astype(dtype), keys.T)
        return _Softmax(peak, so_far.weight * kept + weights.sum(1), values)

    zeros = jnp.zeros(tile.inner, jnp.float32)
    softmax = _Softmax(zeros + _LOWEST, zeros, jnp.zeros((tile.inner, size), jnp.float32))
    first = part * per_part
    for source in _sources(window, groups):
        # Loop over this part's steps only, and skip the empty ones at either end.
        places = full_range(count := source.ids.shape[1])
        seen, step = jnp.asarray(source.rows(token, places).inside), quotient(places.ids, tile.rows)
        seen &= (step >= first) & (step < first + per_part)
        bounds = jnp.where(seen, step, count).min(), jnp.where(seen, step + 1, 0).max()
        softmax = lax.fori_loop(*bounds, functools.partial(fold, source), softmax)
        first -= pl.cdiv(count, tile.rows)

    if isinstance(out, _Softmax):
        write(out.peak, token, heads, part, value=softmax.peak)
        write(out.weight, token, heads, part, value=softmax.weight)
        write(out.values, token, heads, part, columns, value=softmax.values)
    else:
        _finish(softmax, rope, sink, token, heads, out)


def _merge(parts: Any, rope: Any, sink: Any, out: Any) -> None:
    token, head = pl.program_id(1), block_range(pl.program_id(0), 1, out.shape[1])
    part = full_range(parts.peak.shape[2])
    peaks = read(parts.peak, token, head, part, other=_LOWEST)
    kept = jnp.exp(peaks - peaks.max(1)[:, None])
    weight = (read(parts.weight, token, head, part) * kept).sum(1)
    values = read(parts.values, token, head, part, full_range(out.shape[2]))
    values = (values * kept[:, :, None]).sum(1)
    _finish(_Softmax(peaks.max(1), weight, values), rope, sink, token, head, out)


def _finish(softmax: _Softmax, rope: Any, sink: Any, token: Array, heads: Any, out: Any) -> None:
    """Add the attention sink to the denominator, normalise, and apply inverse RoPE."""
    logit, width = read(sink, heads), out.shape[2]
    peak = jnp.maximum(softmax.peak, logit)
    kept = jnp.exp(softmax.peak - peak)
    values = softmax.values * (kept / (softmax.weight * kept + jnp.exp(logit - peak)))[:, None]
    columns = full_range(width)
    write(out, token, heads, columns, value=apply_rope(values, rope, token, width, inverse=True))
