"""The hyper-connection between two sublayers as a Pallas kernel, in one pass over the residual.

Its mixes need the matmul of the residual with `fn`, whose 2 MB one program would take too long to
read. That matmul is a kernel of its own, which does not have to wait for the sublayer.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperConnectionOutput
from pallas_kernels.launches import LoopWork
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import MIN_DOT_SIZE, dot_rows, steps_of
from pallas_kernels.tile_configs import choose_split_k, tile_for
from pallas_kernels.tuning import Tile


def hyper_connection(inputs: HyperConnectionInput, backend: Backend) -> HyperConnectionOutput:
    residual, output, weights, _, _, valid = inputs
    (tokens, copies, hidden), dtype = residual.shape, residual.dtype
    tile = tile_for(backend, "hyper_products", tokens, weights.fn.shape, dtype)
    programs = pl.cdiv(tokens, tile.tokens)
    parts, per_part = choose_split_k(backend, tile, programs, pl.cdiv(copies * hidden, tile.inner))
    kernel, grid = functools.partial(_projection_kernel, tile, per_part), (programs, parts)
    operands = residual.reshape(tokens, -1), weights.fn
    sums = jax.ShapeDtypeStruct((tokens, parts, len(weights.fn) + 1), jnp.float32)
    # In both kernels, an item is an element of the residual.
    work = LoopWork(tile.tokens * tile.inner, dtype.itemsize, 2 * len(weights.fn), (per_part,))
    projections = launch("hyper_products", kernel, operands, sums, grid, backend, tile, work=work)

    tile = tile_for(backend, "seam", tokens, (copies, hidden), dtype)
    kernel = functools.partial(_mix_kernel, min(tile.inner, pl.next_power_of_2(hidden)))
    # The mixing kernel, which `tiles.json` calls "seam", gets the projections in place of `fn`.
    inputs = inputs._replace(weights=weights._replace(fn=projections), valid=valid.astype("int32"))
    results = [(residual.shape, dtype), ((tokens, copies), jnp.float32), (output.shape, dtype)]
    out = HyperConnectionOutput._make(jax.ShapeDtypeStruct(*result) for result in results)
    rounds = max(inputs.settings.sinkhorn_iters - 1, 1)
    work = LoopWork(copies * hidden / rounds, (2 + 2 / copies) * dtype.itemsize, 0, (rounds,))
    return launch("seam", kernel, [inputs], out, (tokens,), backend, tile, work=work)


def _projection_kernel(tile: Tile, per_part: int, residual: Any, fn: Any, out: Any) -> None:
    """Split-K partial sums of `residual @ fn.T`, and in the last column its sum of squares."""
    (count, width), part = fn.shape, pl.program_id(1)
    tokens = block_range(pl.program_id(0), tile.tokens, residual.shape[0])
    mixes = full_range(count, MIN_DOT_SIZE)

    def accumulate(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, (projections, squares) = block_range(step, tile.inner, width), sums
        x, rest = read(residual, tokens, columns), read(fn, mixes, columns)
        if x.dtype == jnp.float32:
            projections += dot_rows(x, rest)
        # Three pieces in bfloat16 hold every bit of a float32, and get matrix instructions.
        for _ in range(0 if x.dtype == jnp.float32 else 3):
            top_bits = lax.bitcast_convert_type(rest, jnp.int32) & -(2**16)
            piece = lax.bitcast_convert_type(top_bits, jnp.float32)
            projections, rest = projections + dot_rows(x, piece.astype(x.dtype)), rest - piece
        wide = x.astype(jnp.float32)
        return projections, squares + (wide * wide).sum(1)

    projections = jnp.zeros((tile.tokens, len(mixes.ids)), jnp.float32)
    squares = jnp.zeros(tile.tokens, jnp.float32)
    bounds = steps_of(part, per_part, pl.cdiv(width, tile.inner))
    projections, squares = lax.fori_loop(*bounds, accumulate, (projections, squares))
    write(out, tokens, part, mixes, value=projections)
    write(out, tokens, part, count, value=squares)


def _mixes(inputs: HyperConnectionInput, token: Array) -> tuple[Array, Array, Array]:
    """As `reference.mixes`, but padded with zeros to a power of two."""
    (projections, base, scale), settings = inputs.weights, inputs.settings
    (_, copies, hidden), eps = inputs.residual.shape, settings.eps
    parts, lanes = full_range(projections.shape[1]), pl.next_power_of_2(copies)
    squares = read(projections, token, parts, projections.shape[2] - 1).sum()
    inverse_rms = lax.rsqrt(squares / (copies * hidden) + settings.norm_eps)

    def logits(kind: int, columns: MaskedIndex) -> Array:
        raw = read(projections, token, parts, columns.plus(kind * copies)).sum(0) * inverse_rms
        return raw * read(scale, kind) + read(base, columns.plus(kind * copies))

    pre, post = (lax.logistic(logits(kind, full_range(copies))) for kind in range(2))
    source, target = (lax.broadcasted_iota(jnp.int32, (lanes, lanes), axis) for axis in range(2))
    real = (source < copies) & (target < copies)
    entries = MaskedIndex((source * copies + target).reshape(-1), real.reshape(-1))
    comb = logits(2, entries).reshape(lanes, lanes)
    comb = jnp.where(target < copies, comb, -jnp.inf)
    comb = jnp.exp(comb - comb.max(1)[:, None])

    def normalize(matrix: Array, axis: int) -> Array:
        return jnp.where(real, matrix / (matrix.sum(axis, keepdims=True) + eps), 0)

    comb = normalize(jnp.where(real, comb / comb.sum(1)[:, None] + eps, 0), 0)
    rounds = settings.sinkhorn_iters - 1
    pre, post = pre + eps, 2 * post
    return pre, post, lax.fori_loop(0, rounds, lambda _, c: normalize(normalize(c, 1), 0), comb)


def _mix_kernel(size: int, operands: HyperConnectionInput, out: Any) -> None:
    residual, output, _, _, norm, valid = operands
    token, (_, copies, hidden), dtype = pl.program_id(0), residual.shape, residual.dtype
    mixes = _mixes(operands, token)
    write(out.pre, token, full_range(copies), value=mixes[0])

    def entry(vector: Array, index: int) -> Array:
        return jnp.where(jnp.arange(len(vector)) == index, vector, 0).sum()

    each = range(copies)
    pre, post = ([entry(vector, i) for i in each] for vector in mixes[:2])
    comb = [[entry(mixes[2].reshape(-1), i * len(mixes[2]) + j) for j in each] for i in each]
    pieces, inputs = [block_range(i, size, hidden) for i in range(pl.cdiv(hidden, size))], []
    for columns in pieces:
        sources = [read(residual, token, i, columns).astype(jnp.float32) for i in each]
        added = read(output, token, columns).astype(jnp.float32)
        collapsed = jnp.zeros(size, jnp.float32)
        for j in each:
            copy = sum((comb[i][j] * sources[i] for i in each), post[j] * added).astype(dtype)
            write(out.residual, token, j, columns, value=copy)
            collapsed += pre[j] * copy.astype(jnp.float32)
        inputs.append(collapsed.astype(dtype).astype(jnp.float32))
    inverse_rms = lax.rsqrt(jnp.asarray(sum(x * x for x in inputs)).sum() / hidden + norm.eps)
    for columns, x in zip(pieces, inputs, strict=True):
        x = x * inverse_rms * read(norm.weight, columns).astype(jnp.float32)
        write(out.input, token, columns, value=jnp.where(read(valid, token) != 0, x, 0))
