"""The experts' MXFP4 matmul as two native Triton kernels, with `dot_scaled`.

Where the backend rounds, the inputs go to MXFP8 and the matrix unit decodes and scales the weights.
The work is divided as in the Pallas kernels, except that a tile may end in masked rows or columns:
a B200's block-scaled instruction takes 128 of each.
"""

import dataclasses
from typing import Any

import jax
import triton
import triton.language as tl

from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK
from pallas_kernels.moe.layout import NARROW, Pairs
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.native_triton import inputs, tile_ops
from pallas_kernels.native_triton.launch import launch
from pallas_kernels.shapes import Hidden, HiddenF32, TopK
from pallas_kernels.split_k import SplitKPartials
from pallas_kernels.tile_configs import choose_split_k, tile_for
from pallas_kernels.tuning import Tile, ceil_div, next_power_of_2


def mxfp4_experts(
    x: Hidden, topk: TopK, weights: ExpertWeights, limit: float, backend: Backend
) -> HiddenF32:
    (topk_ids, _), (experts, width, _), hidden = topk, weights.gate.data.shape, x.shape[1]
    rounds = backend.rounds_to_mxfp8("experts", x.dtype, hidden)
    least = inputs.LEAST_SCALED_INNER if rounds else BLOCK
    key = ceil_div(topk_ids.size, experts), (experts, width, hidden, topk_ids.size), x.dtype
    suffix = "_scaled" if rounds else "_triton"
    tile = tile_for(backend, "experts_swiglu" + suffix, *key)
    pairs = Pairs.of(topk_ids, experts, tile.tokens)

    # Repeating rows costs as much as it saves, unless there is only one.
    held = 1 if len(topk_ids) == 1 and not pairs.tiles else tile.tokens

    def run(
        name: str, kernel: Any, tile: Tile, grid: Any, operands: Any, outs: Any, **own: Any
    ) -> Any:
        operands, grid = (pairs.operands(topk_ids), *operands), (grid[0], pairs.programs, grid[1])
        work, lanes = pairs.work(own.pop("weights")), next_power_of_2(pairs.rows)
        own |= {"HIDDEN": hidden, "WIDTH": width, "TOKENS": tile.tokens, "ROWS": tile.rows}
        own |= {"HELD": held, "TOP_K": topk_ids.shape[1], "LANES": 0 if pairs.tiles else lanes}
        own |= {"count": pairs.rows, "limit": float(limit), "all_registers": True}
        return launch(name, kernel, operands, outs, grid, backend, tile, work, **own)

    inner = _step(hidden, tile.inner, least)
    strips, steps = ceil_div(width, tile.rows), ceil_div(hidden, inner)
    parts, per_part = 1, steps
    if width <= NARROW and not pairs.tiles:  # Only then can the next kernel add parts cheaply.
        parts, per_part = choose_split_k(backend, tile, strips * pairs.busy, steps)
    rows, form = inputs.prepare(SplitKPartials.of(x), rounds, pairs.tiles is not None, backend)
    outs: list[Any] = [((parts, pairs.rows, width), "float32")] * 2
    if parts == 1 and rounds:
        outs = [((1, pairs.rows, size), "uint8") for size in (width, width // BLOCK)]
    elif parts == 1:  # Triton has no optional results.
        outs = [((1, pairs.rows, width), x.dtype), ((1,), "int32")]
    gated = run(
        "experts_swiglu",
        _swiglu_kernel,
        tile,
        (strips, parts),
        (rows, tuple(weights.gate), tuple(weights.up)),
        [jax.ShapeDtypeStruct(*out) for out in outs],
        weights=2 * width * hidden / (strips * steps),
        per_part=per_part,
        INNER=inner,
        FORM=form,
    )

    form = dataclasses.replace(form, parts=parts, is_quantized=rounds and parts == 1)
    operands = tuple(gated[: 1 + (rounds or parts > 1)]), tuple(weights.down)
    name = "experts_narrow_down" if width <= NARROW else "experts_down"
    tile = tile_for(backend, name + suffix, *key)._replace(tokens=tile.tokens)
    strips = ceil_div(hidden, tile.rows)
    if width <= NARROW:
        programs = ceil_div(strips, pairs.strips_per_program(strips, backend))
        head = max(1 << width.bit_length() - 1, least)
        tail = max(next_power_of_2(width - head), least) if width > head else 0
        kernel, steps, own = _narrow_down_kernel, 1, {"HEAD": head, "TAIL": tail}
    else:
        inner = _step(width, tile.inner, least)
        programs, steps = strips, ceil_div(width, inner)
        kernel, own = _down_kernel, {"INNER": inner}
    out = jax.ShapeDtypeStruct((pairs.rows, hidden), x.dtype)
    each = hidden * width / (strips * steps)
    (outputs,) = run(
        "experts_down", kernel, tile, (programs, 1), operands, [out], weights=each, FORM=form, **own
    )
    return pairs.combine(outputs, topk)


def _step(size: int, most: int, least: int) -> int:
    """The columns in an iteration: a power of two, which divides `size` if one is large enough."""
    return max(min(size & -size, most), least)


@triton.jit
def _swiglu_kernel(
    plan, x, gate, up, first_out, second_out, count, limit, per_part,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    INNER: tl.constexpr, HELD: tl.constexpr, TOP_K: tl.constexpr, LANES: tl.constexpr,
    FORM: tl.constexpr,
):  # fmt: skip
    """Write the SwiGLU, quantised or not, or its split-K partials. Gate and up share one tile."""
    exists, expert, tokens, _, results = _find_work(plan, count, TOKENS, HELD, TOP_K, LANES)
    if exists:
        lanes, part = tl.arange(0, 2 * ROWS), tl.program_id(2)
        strip, rows, is_gate = tl.program_id(0), lanes // 2, lanes % 2 == 0
        gate_data, gate_scales = _row_pointers(gate, expert, strip, rows, ROWS, WIDTH, HIDDEN)
        up_data, up_scales = _row_pointers(up, expert, strip, rows, ROWS, WIDTH, HIDDEN)
        # Triton forgets the alignment of pointers that it chooses between.
        data = tl.multiple_of(tl.where(is_gate, gate_data, up_data), 16)
        scales = tl.multiple_of(
            tl.where(is_gate, gate_scales, up_scales), tile_ops.alignment(HIDDEN // tile_ops.BLOCK)
        )
        total = tile_ops.zeros(TOKENS, 2 * ROWS, FORM)
        for step in range(
            part * per_part, tl.minimum((part + 1) * per_part, tl.cdiv(HIDDEN, INNER))
        ):
            own = tile_ops.load_input(
                x, tokens * HIDDEN, 0, limit, step * INNER, INNER, HIDDEN, FORM
            )
            weights = tile_ops.load_weights(data, scales, step * INNER, INNER, HIDDEN, "e2m1")
            total = tile_ops.add_product(total, weights, own, "e2m1", FORM)

        first, second = tl.split(tl.reshape(tile_ops.by_token(total, FORM), (TOKENS, ROWS, 2)))
        out_rows, used = part * count + results, results >= 0
        if second_out.dtype.element_ty != tl.float32:
            first = tile_ops.clamped_swiglu(first, second, limit).to(FORM.dtype)
            if FORM.rounds:
                codes, codes_scales = tile_ops.quantize(first, 1e-4)
                first = codes.to(tl.uint8, bitcast=True)
                _store(second_out, out_rows, used, strip, codes_scales, WIDTH // tile_ops.BLOCK)
        else:
            _store(second_out, out_rows, used, strip, second, WIDTH)
        _store(first_out, out_rows, used, strip, first, WIDTH)


@triton.jit
def _down_kernel(
    plan, x, down, out, count, limit,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    INNER: tl.constexpr, HELD: tl.constexpr, TOP_K: tl.constexpr, LANES: tl.constexpr,
    FORM: tl.constexpr,
):  # fmt: skip
    exists, expert, _, pairs, results = _find_work(plan, count, TOKENS, HELD, TOP_K, LANES)
    if exists:
        strip, rows = tl.program_id(0), tl.arange(0, ROWS)
        data, scales = _row_pointers(down, expert, strip, rows, ROWS, HIDDEN, WIDTH)
        total = tile_ops.zeros(TOKENS, ROWS, FORM)
        for step in range(tl.cdiv(WIDTH, INNER)):
            own = tile_ops.load_input(x, pairs * WIDTH, 0, limit, step * INNER, INNER, WIDTH, FORM)
            weights = tile_ops.load_weights(data, scales, step * INNER, INNER, WIDTH, "e2m1")
            total = tile_ops.add_product(total, weights, own, "e2m1", FORM)
        _store(out, results, results >= 0, strip, tile_ops.by_token(total, FORM), HIDDEN)


@triton.jit
def _narrow_down_kernel(
    plan, x, down, out, count, limit,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    HEAD: tl.constexpr, TAIL: tl.constexpr, HELD: tl.constexpr, TOP_K: tl.constexpr,
    LANES: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """Hold the whole input, as HEAD and TAIL columns, and loop over the weight's rows."""
    exists, expert, _, pairs, results = _find_work(plan, count, TOKENS, HELD, TOP_K, LANES)
    if exists:
        head = tile_ops.load_input(x, pairs * WIDTH, count * WIDTH, limit, 0, HEAD, WIDTH, FORM)
        if TAIL:
            tail = tile_ops.load_input(
                x, pairs * WIDTH, count * WIDTH, limit, HEAD, TAIL, WIDTH, FORM
            )
        for strip in range(tl.program_id(0), tl.cdiv(HIDDEN, ROWS), tl.num_programs(0)):
            data, scales = _row_pointers(
                down, expert, strip, tl.arange(0, ROWS), ROWS, HIDDEN, WIDTH
            )
            weights = tile_ops.load_weights(data, scales, 0, HEAD, WIDTH, "e2m1")
            total = tile_ops.add_product(
                tile_ops.zeros(TOKENS, ROWS, FORM), weights, head, "e2m1", FORM
            )
            if TAIL:
                rest = tile_ops.load_weights(data, scales, HEAD, TAIL, WIDTH, "e2m1")
                total = tile_ops.add_product(total, rest, tail, "e2m1", FORM)
            _store(out, results, results >= 0, strip, tile_ops.by_token(total, FORM), HIDDEN)


@triton.jit
def _find_work(
    plan, count, TOKENS: tl.constexpr, HELD: tl.constexpr, TOP_K: tl.constexpr, LANES: tl.constexpr
):
    """Whether this program has a tile; its expert, tokens and pairs; and the pairs padded."""
    index = tl.program_id(1)
    if LANES == 0:
        pairs = index * TOKENS + tl.arange(0, TOKENS)
        exists, expert, results = index < tl.load(plan[0]), tl.load(plan[1] + index), pairs
        tokens = tl.load(plan[2] + pairs)
    else:  # Every HELD-th pair of an expert starts a tile, and an empty lane reads pair 0.
        expert, every = tl.load(plan[0] + index), tl.arange(0, LANES)
        same = (tl.load(plan[0] + every, every < count, other=-1) == expert).to(tl.int32)
        before = tl.sum(tl.where(every < index, same, 0))
        place = tl.cumsum(same) - 1 - before
        place = tl.where((same == 1) & (place < HELD), place, -1)[None, :]
        pairs = tl.max(tl.where(place == tl.arange(0, HELD)[:, None], every[None, :], 0), 1)
        results = tl.max(tl.where(place == tl.arange(0, TOKENS)[:, None], every[None, :], -1), 1)
        exists, tokens = (expert >= 0) & (before % HELD == 0), pairs // TOP_K
    return exists, expert, tokens, pairs, results


@triton.jit
def _row_pointers(
    stack, expert, strip, rows, ROWS: tl.constexpr, HEIGHT: tl.constexpr, INNER: tl.constexpr
):
    """To the first byte of the rows' codes, and of their scales. A stack may be over 2 GiB."""
    first = expert.to(tl.int64) * HEIGHT + strip * ROWS
    if HEIGHT % ROWS != 0:  # Reading the last row again costs less than a mask.
        rows = tl.minimum(rows, HEIGHT - 1 - strip * ROWS)
    data = stack[0].to(tl.pointer_type(tl.uint8)) + first * (INNER // 2)
    scales = stack[1] + first * (INNER // tile_ops.BLOCK)
    return data + rows * (INNER // 2), scales + rows * (INNER // tile_ops.BLOCK)


@triton.jit
def _store(out, rows, used, strip, values, END: tl.constexpr):
    """Write block `strip` of the columns of some rows."""
    SIZE: tl.constexpr = values.shape[1]
    columns, mask = tl.arange(0, SIZE)[None, :], used[:, None]
    if END % SIZE != 0:
        mask &= columns < END - strip * SIZE
    tl.store(out + rows.to(tl.int64)[:, None] * END + columns + strip * SIZE, values, mask)
