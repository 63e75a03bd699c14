"""The experts' MXFP4 matmul as two Pallas kernels: gate and up with the SwiGLU, then down.

The weights are the left operand, which is the taller side of a matrix instruction. A size that is
no power of two, such as 288, is cut into several tiles, so that no weight is padding.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import BLOCK, CODES_PER_WORD, MXFP4, QuantizedArray
from pallas_kernels.moe.layout import NARROW, Pairs, dividing, powers_of_two
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.pallas_triton import mxfp4_pairs, ptx
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import (
    MMA_ROWS,
    dequantize_tile,
    dot_rows,
    interleave_rows,
    read_partials,
    separate_rows,
    steps_of,
)
from pallas_kernels.shapes import Hidden, HiddenF32, TopK
from pallas_kernels.split_k import SplitKPartials, clamped_swiglu
from pallas_kernels.tile_configs import choose_split_k, shared_bytes_of, tile_for
from pallas_kernels.tuning import Tile

_BLOCK_BITS = BLOCK.bit_length() - 1
_ROOM_FOR_INPUT = 0.6  # Of shared memory, in the narrow down projection. Weights need the rest.


class _Settings(NamedTuple):
    tile: Tile  # Its rows and columns divide the weight's, and may be no powers of two.
    top_k: int
    held: int  # As in `Pairs`.
    in_pairs: bool  # Decode with `mxfp4_pairs`, whose order the columns of the inputs need.
    backend: Backend
    per_part: int = 0  # Iterations of the loop in each program.


class _Work(NamedTuple):
    """The expert and the token rows that one kernel program computes."""

    exists: Bool[Array, ""]
    expert: Int32[Array, ""]
    tokens: MaskedIndex
    pairs: MaskedIndex  # Their rows in the SwiGLU.
    results: MaskedIndex  # The same rows, padded to the columns of a matrix instruction.


def mxfp4_experts(
    x: Hidden, topk: TopK, weights: ExpertWeights, limit: float, backend: Backend
) -> HiddenF32:
    (topk_ids, _), (experts, width, _), hidden = topk, weights.gate.data.shape, x.shape[1]
    key = pl.cdiv(topk_ids.size, experts), (experts, width, hidden, topk_ids.size), x.dtype
    tile = tile_for(backend, "experts_swiglu", *key)
    pairs = Pairs.of(topk_ids, experts, tile.tokens)
    gate, up, down = jax.tree.map(lambda a: a.reshape(-1, a.shape[2]), weights)
    in_pairs = ptx.applies(x.dtype, backend)
    settings = _Settings(tile, topk_ids.shape[1], pairs.held, in_pairs, backend)

    def run(name: str, kernel: Any, own: _Settings, grid: tuple[int, int], *operands: Any) -> Any:
        *inputs, out, weights = operands
        kernel = functools.partial(kernel, own)
        inputs = [pairs.operands(topk_ids), *inputs]
        full_grid, work = (grid[0], pairs.programs, grid[1]), pairs.work(weights)
        return launch(name, kernel, inputs, out, full_grid, backend, tile=own.tile, work=work)

    tile = tile._replace(rows=dividing(width, tile.rows), inner=dividing(hidden, tile.inner))
    # A warp takes 16 rows of an instruction's tile, which has gate rows and as many up rows.
    tile = tile._replace(warps=min(tile.warps, max((tile.rows & -tile.rows) // MMA_ROWS, 1)))
    strips, steps = width // tile.rows, hidden // tile.inner
    parts, per_part = 1, steps
    if width <= NARROW and not pairs.tiles:  # Only then can the next kernel add parts cheaply.
        parts, per_part = choose_split_k(backend, tile, strips * pairs.busy, steps)
    final, partial = (jax.ShapeDtypeStruct((parts, pairs.rows, width), t) for t in (x.dtype, "f4"))
    x = mxfp4_pairs.reorder(x) if in_pairs and pairs.tiles else x
    gated, *second = run(
        "experts_swiglu",
        functools.partial(_swiglu_kernel, limit, width),
        settings._replace(tile=tile, per_part=per_part),
        (strips, parts),
        x,
        (gate, up),
        [final] if parts == 1 else [partial] * 2,
        2 * tile.rows * tile.inner,
    )

    inner = SplitKPartials(gated, x.dtype, second[0] if second else None, limit)
    out = jax.ShapeDtypeStruct((pairs.rows, hidden), x.dtype)
    held_bytes = tile.tokens * width * x.dtype.itemsize
    is_narrow = width <= NARROW and held_bytes <= _ROOM_FOR_INPUT * shared_bytes_of(backend)
    name = "experts_narrow_down" if is_narrow else "experts_down"
    tile = tile_for(backend, name, *key)._replace(tokens=tile.tokens)
    tile = tile._replace(rows=min(tile.rows, hidden & -hidden))
    strips = hidden // tile.rows
    if is_narrow:
        kernel, tile = _narrow_down_kernel, tile._replace(inner=width)
        per_part = pairs.strips_per_program(strips, backend)
        programs = pl.cdiv(strips, per_part)
    else:
        kernel, tile = _down_kernel, tile._replace(inner=dividing(width, tile.inner))
        programs, per_part = strips, width // tile.inner
    settings = settings._replace(tile=tile, per_part=per_part)
    operands = inner, down, out, tile.rows * tile.inner
    return pairs.combine(run("experts_down", kernel, settings, (programs, 1), *operands), topk)


def _swiglu_kernel(
    limit: float, width: int, settings: _Settings, plan: Any, x: Any, stacks: Any, outs: Any
) -> None:
    """Write the SwiGLU or its split-K partials, with columns in the order that down needs."""
    tile, work, part = settings.tile, _work_of(plan, settings), pl.program_id(2)
    size, first = tile.rows & -tile.rows, pl.program_id(0) * tile.rows
    strips = [first + start + jnp.arange(size) for start in range(0, tile.rows, size)]
    sources = map(mxfp4_pairs.source_column, strips) if settings.in_pairs else strips
    rows = [MaskedIndex(work.expert * width + each) for each in sources]

    def tiles_of(own: MaskedIndex, first: Array, columns: int) -> list[QuantizedArray]:
        """For the PTX, gate and up are one tile, so that 32 rows of each fill an instruction."""
        both = [_read_weights(stack, own, first, columns) for stack in stacks]
        return [jax.tree.map(interleave_rows, *both)] if settings.in_pairs else both

    def accumulate(step: Array, sums: list[list[Array]]) -> list[list[Array]]:
        for start, columns in powers_of_two(tile.inner):
            run = step * tile.inner + start, columns
            inputs = read(x, work.tokens, _run(*run))
            # With few pairs, a launch to reorder them would cost more than this does.
            inputs = mxfp4_pairs.reorder(inputs) if settings.in_pairs and len(plan) == 1 else inputs
            for own, totals in zip(rows, sums, strict=True):
                for index, stored in enumerate(tiles_of(own, *run)):
                    totals[index] += _product(stored, inputs, settings)
        return sums

    @pl.when(work.exists)
    def _() -> None:
        bounds = steps_of(part, settings.per_part, x.shape[1] // tile.inner)
        heights = [2 * size] if settings.in_pairs else [size, size]
        zeros = [[jnp.zeros((n, tile.tokens), jnp.float32) for n in heights] for _ in strips]
        for columns, totals in zip(strips, lax.fori_loop(*bounds, accumulate, zeros), strict=True):
            gate, up = (
                separate_rows(_rescaled(totals[0], settings)) if settings.in_pairs else totals
            )
            results = (clamped_swiglu(gate, up, limit),) if len(outs) == 1 else (gate, up)
            for out, result in zip(outs, results, strict=True):
                write(out, part, work.results, MaskedIndex(columns), value=result.T)


def _down_kernel(settings: _Settings, plan: Any, x: Any, stack: Any, out: Any) -> None:
    tile, work, hidden = settings.tile, _work_of(plan, settings), out.shape[1]
    rows = block_range(pl.program_id(0), tile.rows, hidden)

    def accumulate(step: Array, total: Array) -> Array:
        for start, columns in powers_of_two(tile.inner):
            run = step * tile.inner + start, columns
            stored = _read_weights(stack, rows.plus(work.expert * hidden), *run)
            total += _product(stored, read_partials(x, work.pairs, _run(*run)), settings)
        return total

    @pl.when(work.exists)
    def _() -> None:
        zeros = jnp.zeros((tile.rows, tile.tokens), jnp.float32)
        total = lax.fori_loop(0, settings.per_part, accumulate, zeros)
        write(out, work.results, rows, value=_rescaled(total, settings).T)


def _narrow_down_kernel(settings: _Settings, plan: Any, x: Any, stack: Any, out: Any) -> None:
    """A loop over a few hundred columns would be too short to hide its reads, so take rows."""
    tile, work, hidden = settings.tile, _work_of(plan, settings), out.shape[1]
    runs = powers_of_two(tile.inner)
    bounds = steps_of(pl.program_id(0), settings.per_part, hidden // tile.rows)

    @pl.when(work.exists)
    def _() -> None:
        inputs = [_rescaled(read_partials(x, work.pairs, _run(*run)), settings) for run in runs]

        @pl.loop(*bounds)
        def _(strip: Array) -> None:
            rows = block_range(strip, tile.rows, hidden)
            stored = (_read_weights(stack, rows.plus(work.expert * hidden), *run) for run in runs)
            first, *others = (
                _product(*both, settings) for both in zip(stored, inputs, strict=True)
            )
            write(out, work.results, rows, value=sum(others, first).T)


def _run(first: int | Array, size: int) -> MaskedIndex:
    return MaskedIndex(first + jnp.arange(size, dtype=jnp.int32))


def _read_weights(stack: Any, rows: MaskedIndex, first: int | Array, size: int) -> QuantizedArray:
    """`size` columns from `first`, which is the start of a block."""
    block = first >> _BLOCK_BITS
    words = _run(block * (BLOCK // CODES_PER_WORD), size // CODES_PER_WORD)
    scales = read(stack.scale, rows, _run(block, size // BLOCK))
    return QuantizedArray(read(stack.data, rows, words), scales)


def _product(
    stored: QuantizedArray, x: Float[Array, "tokens columns"], settings: _Settings
) -> Float32[Array, "rows tokens"]:
    x = jnp.broadcast_to(x, (settings.tile.tokens // len(x), *x.shape)).reshape(-1, x.shape[1])
    if settings.in_pairs:
        return dot_rows(mxfp4_pairs.decode(stored, settings.backend), x)
    return dot_rows(dequantize_tile(stored, MXFP4, x.dtype, settings.backend), x)


def _rescaled(x: Float[Array, "*shape"], settings: _Settings) -> Float[Array, "*shape"]:
    return x * mxfp4_pairs.RESCALE if settings.in_pairs else x


def _work_of(plan: Any, settings: _Settings) -> _Work:
    index = pl.program_id(1)
    if len(plan) == 1:
        return _found_work(plan[0], index, settings)
    used, expert, token = plan
    rows = block_range(index, settings.held, token.shape[0])
    tokens = MaskedIndex(read(token, rows))
    return _Work(index < read(used, 0), read(expert, index), tokens, rows, rows)


def _found_work(topk_ids: Any, index: Array, settings: _Settings) -> _Work:
    """Find a tile without sorting: every `held`th pair of an expert starts one."""
    expert, pairs = read(topk_ids, index), full_range(topk_ids.shape[0])
    same = read(topk_ids, pairs, other=-1) == expert
    before = (same & (pairs.ids < index)).sum()
    place = jnp.cumsum(same.astype(jnp.int32)) - 1 - before
    place = jnp.where(same & (place < settings.held), place, -1)
    own, padded = (
        jnp.where(place[None] == jnp.arange(size)[:, None], pairs.ids[None], -1).max(1)
        for size in (settings.held, settings.tile.tokens)
    )
    exists = (expert >= 0) & (before & (settings.held - 1) == 0)
    tokens = MaskedIndex.gather(quotient(own, settings.top_k), own >= 0)
    return _Work(exists, expert, tokens, *(MaskedIndex.gather(a, a >= 0) for a in (own, padded)))
