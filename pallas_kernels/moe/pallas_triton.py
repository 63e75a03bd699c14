"""The experts' MXFP4 matmul as two Pallas kernels: gate and up with the SwiGLU, then down.

A program takes a tile of (token, expert) pairs, all of one expert, and a run of that expert's
rows. Many pairs are sorted into tiles first. With few, each program finds its own, which saves the
sort's launches.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int32

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import BLOCK, QuantizedArray
from pallas_kernels.moe.sort import Tiles, combine, sort_into_tiles
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.pallas_triton.configs import choose_split_k, tile_for
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import matmul_loop, read_partials, steps_of
from pallas_kernels.shapes import Hidden, HiddenF32, TopK
from pallas_kernels.split_k import SplitKPartials, clamped_swiglu
from pallas_kernels.tuning import Tile

FEW_PAIRS = 256
_FEW_PARTS = 4


class _Work(NamedTuple):
    """The expert and the token rows that one kernel program computes."""

    exists: Bool[Array, ""]
    expert: Int32[Array, ""]
    tokens: MaskedIndex
    pairs: MaskedIndex  # Their rows in the results.


def mxfp4_experts(
    x: Hidden, topk: TopK, weights: ExpertWeights, limit: float, backend: Backend
) -> HiddenF32:
    topk_ids, topk_weights = topk
    experts, width, _ = weights.gate.data.shape
    (tokens, hidden), top_k = x.shape, topk_ids.shape[1]
    shape = experts, width, hidden, topk_ids.size
    tile = tile_for(backend, "experts", pl.cdiv(topk_ids.size, experts), shape, x.dtype)
    tiles = sort_into_tiles(topk_ids, experts, tile.tokens) if topk_ids.size > FEW_PAIRS else None
    programs, rows = (len(tiles.expert), len(tiles.token)) if tiles else (topk_ids.size,) * 2
    plan: Any = topk_ids.reshape(-1)
    if tiles:
        plan = tiles._replace(used=tiles.used[None], row=None)  # type: ignore[arg-type]

    def run(name: str, inputs: SplitKPartials, *stacks: QuantizedArray) -> list[Array]:
        out, inner, gated = stacks[0].data.shape[1], inputs.shape[1], len(stacks) == 2
        fitted = tile._replace(inner=min(tile.inner, max(pl.next_power_of_2(inner), BLOCK)))
        if len(inputs.parts) > _FEW_PARTS and tile.warps < 8:  # More threads, or they would spill.
            fitted = fitted._replace(rows=2 * tile.rows, warps=2 * tile.warps)
        strips, steps = pl.cdiv(out, fitted.rows), pl.cdiv(inner, fitted.inner)
        busy = strips * min(programs, experts)
        splits = gated and not tiles
        parts, per_part = choose_split_k(backend, tile, busy, steps) if splits else (1, steps)
        final, partial = (jax.ShapeDtypeStruct((parts, rows, out), t) for t in (x.dtype, "float32"))
        kernel = functools.partial(_kernel, fitted, per_part, limit, top_k)
        operands = plan, inputs, jax.tree.map(lambda a: a.reshape(experts * out, -1), stacks)
        outs = [final] if parts == 1 else [partial] * 2
        return launch(name, kernel, operands, outs, (strips, programs, parts), backend, tile=fitted)

    gate, *up = run("experts_swiglu", SplitKPartials.of(x), weights.gate, weights.up)
    inner = SplitKPartials(gate, x.dtype, up[0] if up else None, limit)
    ((outputs,),) = run("experts_down", inner, weights.down)
    if tiles:
        return combine(outputs, tiles, topk_weights)
    outputs = jnp.where(topk_ids[..., None] >= 0, outputs.reshape(tokens, top_k, hidden), 0)
    # Written out, so that XLA fuses it with what follows.
    return jnp.asarray(sum(outputs[:, i] * topk_weights[:, i, None] for i in range(top_k)))


def _sorted_work(tiles: Any, index: Array, size: int) -> _Work:
    rows = block_range(index, size, tiles.token.shape[0])
    exists = index < read(tiles.used, 0)
    return _Work(exists, read(tiles.expert, index), MaskedIndex(read(tiles.token, rows)), rows)


def _found_work(topk_ids: Any, index: Array, size: int, top_k: int) -> _Work:
    """Find a tile without sorting: every `size`th pair of an expert starts one."""
    expert, pairs = read(topk_ids, index), full_range(topk_ids.shape[0])
    same = read(topk_ids, pairs, other=-1) == expert
    before = (same & (pairs.ids < index)).sum()
    place = jnp.where(same, jnp.cumsum(same.astype(jnp.int32)) - 1 - before, -1)
    found = jnp.where(place[None] == jnp.arange(size)[:, None], pairs.ids[None], -1).max(1)
    exists = (expert >= 0) & (before & (size - 1) == 0)
    tokens = MaskedIndex.gather(quotient(found, top_k), found >= 0)
    return _Work(exists, expert, tokens, MaskedIndex.gather(found, found >= 0))


def _kernel(
    tile: Tile, per_part: int, limit: float, top_k: int, plan: Any, x: Any, stacks: Any, outs: Any
) -> None:
    """With gate and up, write their SwiGLU or their split-K partials. With down, project that."""
    strip, index, part = map(pl.program_id, range(3))
    if isinstance(plan, Tiles):
        work = _sorted_work(plan, index, tile.tokens)
    else:
        work = _found_work(plan, index, tile.tokens, top_k)

    @pl.when(work.exists)
    def _() -> None:
        height, sources = outs[0].shape[2], work.tokens if len(stacks) == 2 else work.pairs
        rows = block_range(strip, tile.rows, height)
        stack_rows = rows.plus(work.expert * height)
        bounds = steps_of(part, per_part, pl.cdiv(x.shape[1], tile.inner))
        read_x = functools.partial(read_partials, x, sources)
        sums = matmul_loop(stacks, stack_rows, read_x, bounds, tile)
        if len(outs) < len(sums):
            sums = [clamped_swiglu(sums[0], sums[1], limit)]
        for out, total in zip(outs, sums, strict=True):
            write(out, part, work.pairs, rows, value=total)
