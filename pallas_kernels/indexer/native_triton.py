"""The indexer's scores and top-k as native Triton kernels.

A block-scaled matrix unit takes the packed keys as they are. The queries are MXFP4 values, so they
go to MXFP8 for it with no rounding. On other GPUs the keys are decoded once for a sequence's rows.
"""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK, FP8_ROWS, QuantizedArray
from pallas_kernels.indexer.layout import SCAN, ScoreLayout, run_scoring
from pallas_kernels.indexer.top_k import Pass
from pallas_kernels.indexer.types import Column, Counts, PagedKeys, Queries, Scores
from pallas_kernels.native_triton import inputs, tile_ops
from pallas_kernels.native_triton.launch import launch
from pallas_kernels.tuning import next_power_of_2

_LEAST_HEADS = 16  # The narrowest matmul.


def score(
    queries: Queries, keys: PagedKeys, start: Column, span: int, block_size: int, backend: Backend
) -> Scores:
    """Scores of the columns from `start` on. Those from a row's `visible` on may hold anything."""
    _, heads, width = queries.heads.shape
    is_packed = isinstance(keys.pool, QuantizedArray)
    is_scaled = is_packed and queries.heads.dtype == jnp.bfloat16 and backend.has_block_scaling

    def run(layout: ScoreLayout, start: Array, queries: Queries, keys: PagedKeys) -> Scores:
        name, tile, grid, out, work, page_rows, busy = layout
        pool: Any = tuple(keys.pool) if is_packed else (keys.pool,)
        listed = () if queries.candidates is None else (queries.candidates,)
        rows = tuple(FP8_ROWS.quantize(queries.heads)) if is_scaled else (queries.heads,)
        by_row = queries.weights, queries.slot, queries.visible, *listed
        (scores,) = launch(
            name,
            _score_kernel,
            (start, rows, by_row, pool, keys.page_table),
            [out],
            grid,
            backend,
            tile,
            work,
            SPAN=span,
            TOKENS=len(queries.slot) // grid[1],
            AT_ONCE=tile.tokens if name == SCAN else 1,
            IS_SCAN=name == SCAN,
            BUSY=busy,
            KEYS=tile.rows,
            HEADS=heads,
            LANES=max(next_power_of_2(heads), _LEAST_HEADS),
            WIDTH=width,
            SIZE=max(next_power_of_2(width), inputs.LEAST_SCALED_INNER if is_scaled else BLOCK),
            PAGES=keys.page_table.shape[1],
            PAGE_ROWS=page_rows,
            LISTED=listed[0].shape[1] if listed else 0,
            BLOCK_SIZE=block_size,
        )
        return scores

    return run_scoring(run, queries, keys, start, span, backend, scan_steps=1)


def run_maxima(own: Pass, scores: Scores, counts: Counts, backend: Backend) -> Scores:
    sizes: Any = {"WIDTH": scores.shape[1], "RUN": own.run, "LANES": next_power_of_2(own.run)}
    arguments: Any = (scores, counts), [own.out], own.grid, backend, own.tile, own.work
    return launch("run_maxima", _maxima_kernel, *arguments, RUNS=own.tile.rows, **sizes)[0]


def radix_select(
    own: Pass, scores: Scores, counts: Counts, runs: Int32[Array, "rows k"] | None, backend: Backend
) -> Int32[Array, "rows k"]:
    sizes = {"WIDTH": scores.shape[1], "K": own.out.shape[1], "RUN": own.run}
    operands = scores, (counts,) if runs is None else (counts, runs)
    arguments: Any = operands, [own.out], own.grid, backend, own.tile, own.work
    return launch("top_k", _select_kernel, *arguments, SIZE=own.tile.inner, **sizes)[0]


@triton.jit
def _score_kernel(
    start, heads, by_row, pool, page_table, out,
    SPAN: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr,
    LANES: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, PAGES: tl.constexpr,
    PAGE_ROWS: tl.constexpr, LISTED: tl.constexpr, BLOCK_SIZE: tl.constexpr, AT_ONCE: tl.constexpr,
    IS_SCAN: tl.constexpr, BUSY: tl.constexpr,
):  # fmt: skip
    """For each sequence in a tile of rows, programs take turns at the blocks of its keys."""
    begin, first = tl.program_id(1) * TOKENS, tl.load(start)
    rows, last = begin + tl.arange(0, triton.next_power_of_2(TOKENS)), begin + TOKENS
    slots, visible = tl.load(by_row[1] + rows, rows < last), tl.load(by_row[2] + rows, rows < last)
    while begin < last:
        slot = tl.load(by_row[1] + begin)
        end = tl.min(tl.where((rows > begin) & (slots != slot), rows, last))
        if IS_SCAN:  # Any other slot is padding.
            end = last
        reach = tl.max(tl.where((rows >= begin) & (rows < end), visible, 0))
        blocks, cuts = tl.cdiv(tl.minimum(reach - first, SPAN), KEYS), 1
        if IS_SCAN:
            cuts = tl.minimum(tl.cdiv(BUSY, tl.maximum(blocks, 1)), TOKENS // AT_ONCE)
        for turn in range(tl.program_id(0), blocks * cuts, tl.num_programs(0)):
            corner, own = turn // cuts * KEYS, begin + turn % cuts * AT_ONCE
            columns = corner + tl.arange(0, KEYS)
            group = first + columns
            if LISTED:
                entry = group // BLOCK_SIZE
                block = tl.load(by_row[3] + begin * LISTED + entry, entry < LISTED, other=0)
                group = tl.where(entry < LISTED, block * BLOCK_SIZE + group % BLOCK_SIZE, reach)
            # A key that is not seen is read as the first one, which costs less than a mask.
            read = tl.where(group < reach, group, 0)
            page = tl.load(page_table + slot * PAGES + read // PAGE_ROWS).to(tl.int64)
            keys = _read_keys(pool, page * PAGE_ROWS + read % PAGE_ROWS, heads, WIDTH, SIZE)
            for row in range(own, begin + 1 if TOKENS == 1 else end, cuts * AT_ONCE):
                scores = _score_rows(
                    keys, heads, by_row[0], row, AT_ONCE, HEADS, LANES, WIDTH, SIZE
                )
                if LISTED:
                    scores = tl.where(group[None, :] < reach, scores, float("-inf"))
                places = (row + tl.arange(0, AT_ONCE))[:, None] * SPAN + columns[None, :]
                tl.store(
                    out + places, scores, None if SPAN % KEYS == 0 else columns[None, :] < SPAN
                )
        begin = end


@triton.jit
def _read_keys(pool, ids, heads, WIDTH: tl.constexpr, SIZE: tl.constexpr):
    """As they are stored if the queries are quantised too, and otherwise in the queries' type."""
    if len(pool) == 1:
        keys = (tile_ops.load(pool[0] + ids * WIDTH, 0, SIZE, WIDTH),)
    else:
        data = pool[0].to(tl.pointer_type(tl.uint8)) + ids * (WIDTH // 2)
        scales = pool[1] + ids * (WIDTH // tile_ops.BLOCK)
        keys = tile_ops.load_weights(data, scales, 0, SIZE, WIDTH, "e2m1")
        if len(heads) == 1:
            keys = (
                tile_ops.dequantize(keys[0], keys[1], "e2m1", False).to(heads[0].dtype.element_ty),
            )
    return keys


@triton.jit
def _score_rows(
    keys, heads, weights, row, ROWS: tl.constexpr, HEADS: tl.constexpr, LANES: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """[ROWS, keys]. With the keys on the left, a thread holds many heads of one score."""
    lanes = tl.arange(0, ROWS * LANES)
    own = lanes if HEADS == LANES else lanes // LANES * HEADS + tl.minimum(lanes % LANES, HEADS - 1)
    own += row * HEADS
    query = tile_ops.load(heads[0] + own * WIDTH, 0, SIZE, WIDTH)
    if len(heads) == 2:
        BLOCKS: tl.constexpr = WIDTH // tile_ops.BLOCK
        scales = tile_ops.load(heads[1] + own * BLOCKS, 0, SIZE // tile_ops.BLOCK, BLOCKS)
        query = query.to(tl.float8e4nv, bitcast=True)
        dots = tl.dot_scaled(keys[0], keys[1], "e2m1", query.T, scales, "e4m3", fast_math=True)
    else:
        dots = tl.dot(keys[0], query.T, input_precision="ieee")
    weight = tl.where(lanes % LANES < HEADS, tl.load(weights + own), 0.0)
    # On AMD the maximum of floats takes two instructions.
    relu = tl.maximum(dots.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)
    terms = relu * weight[None, :]
    return tl.sum(tl.reshape(terms, (keys[0].shape[0], ROWS, LANES)), 2).T


@triton.jit
def _maxima_kernel(
    scores,
    counts,
    out,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
    RUNS: tl.constexpr,
):
    row, lanes = tl.program_id(1), tl.arange(0, LANES)[None, :]
    count, OUT = tl.load(counts + row), tl.cdiv(WIDTH, RUN)
    for first in range(tl.program_id(0) * RUNS, tl.cdiv(count, RUN), tl.num_programs(0) * RUNS):
        runs = first + tl.arange(0, RUNS)
        column = runs[:, None] * RUN + lanes
        values = tl.load(scores + row * WIDTH + column, column < WIDTH)
        values = tl.where((column < count) & (lanes < RUN), values, float("-inf"))
        tl.store(out + row * OUT + runs, tl.max(values, 1), runs < OUT)


@triton.jit
def _select_kernel(
    scores, extent, out, WIDTH: tl.constexpr, K: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr
):
    """Find the kth best a byte at a time, by counting the values of that byte."""
    row, places = tl.program_id(1), tl.arange(0, SIZE)
    count, column = tl.load(extent[0] + row), places
    if count <= K:
        every = tl.arange(0, triton.next_power_of_2(K))
        tl.store(out + row * K + every, every, every < K)
    else:
        if len(extent) == 2:
            run = tl.load(extent[1] + row * K + places // RUN, places // RUN < K, other=WIDTH)
            column = run * RUN + places % RUN
        bits = tl.load(scores + row * WIDTH + column, column < WIDTH).to(tl.int32, bitcast=True)
        # These order as the floats do, and -0 ties with 0. What is past the count comes last.
        sign = bits >> 31  # Choosing by it with `where` crashes the compiler for AMD.
        keys = ((bits ^ (sign | -0x80000000)) - sign).to(tl.uint32, bitcast=True)
        keys = tl.where(column < count, keys, 0)
        kth, wanted, values = tl.zeros((), tl.uint32), tl.full((), K, tl.int32), tl.arange(0, 256)
        for byte in tl.static_range(3, -1, -1):
            rest = (keys ^ kth) >> 8 * byte
            sizes = tl.histogram((keys >> 8 * byte & 255).to(tl.int32), 256, rest < 256)
            enough = tl.cumsum(sizes, reverse=True) >= wanted
            kth |= tl.max(tl.where(enough, values, 0)).to(tl.uint32) << 8 * byte
            wanted -= tl.sum(tl.where(enough, 0, sizes))
        # One sum counts both: those above the kth in its high half, and its equals in the low.
        flags = tl.where(keys > kth, 1 << 16, (keys == kth).to(tl.int32))
        before = tl.cumsum(flags) - flags
        kept = (keys > kth) | ((keys == kth) & (before & 0xFFFF < wanted))
        tl.store(out + row * K + (before >> 16) + tl.minimum(before & 0xFFFF, wanted), column, kept)
