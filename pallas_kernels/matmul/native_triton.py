"""The FP8 matmul as a native Triton kernel. One launch takes two weights that share their input.

Where the backend rounds, the input goes to MXFP8 and the matrix unit takes the weights as they are.
"""

import functools
from collections.abc import Sequence

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK, QuantizedArray
from pallas_kernels.matmul.layout import MatmulLayout, run_matmuls
from pallas_kernels.native_triton import inputs, tile_ops
from pallas_kernels.native_triton.launch import launch
from pallas_kernels.split_k import MOST_PARTS, SplitKPartials
from pallas_kernels.tile_configs import tile_for
from pallas_kernels.tuning import next_power_of_2

_QUANTIZE_AHEAD_FROM = 64  # Tokens. With fewer, a launch costs more than each program's doing it.


def _fp8_matmuls(
    x: SplitKPartials, weights: Sequence[QuantizedArray], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    twos = (weights[start : start + 2] for start in range(0, len(weights), 2))
    return [result for two in twos for result in _one_launch(x, two, backend, dtype)]


matmuls = functools.partial(run_matmuls, _fp8_matmuls)


def _one_launch(
    x: SplitKPartials, weights: Sequence[QuantizedArray], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    (tokens, width), inner = x.shape, weights[0].data.shape[1]
    groups, heights = width // inner, [len(weight.data) for weight in weights]
    rounds = backend.rounds_to_mxfp8("matmul", x.dtype, inner)
    name = "fp8_of_parts" if len(x.parts) > 1 and x.up is None else "fp8"
    name += "_scaled" if rounds else "_triton"
    tile = tile_for(backend, name, tokens, (sum(heights), inner, len(x.parts)), x.dtype)
    least = inputs.LEAST_SCALED_INNER if rounds else BLOCK
    most = tile.inner if x.up is None or len(x.parts) == 1 else inputs.LEAST_SCALED_INNER
    tile = tile._replace(inner=max(min(most, next_power_of_2(inner)), least))
    layout = MatmulLayout.of(x, weights, tile, backend, dtype, MOST_PARTS)

    rows, form = inputs.prepare(x, rounds, tokens >= _QUANTIZE_AHEAD_FROM, backend)
    # Triton has no optional results, so a lone weight comes with a second that has no programs.
    outs = [*layout.outs, jax.ShapeDtypeStruct((1,), layout.outs[0].dtype)][:2]
    results = launch(
        "fp8_product",
        _kernel,
        (rows, tuple(weights[0]), tuple(weights[-1])),
        outs,
        layout.grid,
        backend,
        tile,
        layout.work,
        tokens=tokens,
        limit=float(x.limit),
        per_part=layout.per_part,
        HEIGHTS=(heights[0], heights[-1]),
        GROUPS=groups,
        END=inner,
        TOKENS=tile.tokens,
        HELD=1 if tokens == 1 else tile.tokens,
        ROWS=tile.rows,
        INNER=tile.inner,
        FORM=form,
    )
    return [SplitKPartials(result, dtype) for result in results[: len(weights)]]


@triton.jit
def _kernel(
    x, first, second, first_out, second_out, tokens, limit, per_part,
    HEIGHTS: tl.constexpr, GROUPS: tl.constexpr, END: tl.constexpr, TOKENS: tl.constexpr,
    HELD: tl.constexpr, ROWS: tl.constexpr, INNER: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    first_strips = GROUPS * tl.cdiv(HEIGHTS[0] // GROUPS, ROWS)
    is_first, part = tl.program_id(1) < first_strips, tl.program_id(2)
    strip = tl.where(is_first, tl.program_id(1), tl.program_id(1) - first_strips)
    height = tl.where(is_first, HEIGHTS[0], HEIGHTS[1])
    # Triton forgets the alignment of what it chooses between.
    data = tl.multiple_of(tl.where(is_first, first[0], second[0]), 16)
    scales = tl.multiple_of(tl.where(is_first, first[1], second[1]), 16)
    out = tl.multiple_of(tl.where(is_first, first_out, second_out), 16)
    ALIGNED: tl.constexpr = tile_ops.alignment(HEIGHTS[0] // GROUPS | HEIGHTS[1] // GROUPS)
    group_rows = tl.multiple_of(height // GROUPS, ALIGNED)

    group = strip // tl.cdiv(group_rows, ROWS)
    in_group = strip % tl.cdiv(group_rows, ROWS) * ROWS + tl.arange(0, ROWS)
    # Reading the last row or token again costs less than a mask.
    rows = group * group_rows + tl.minimum(in_group, group_rows - 1)
    data += rows * END
    scales += rows // tile_ops.BLOCK * tl.cdiv(END, tile_ops.BLOCK)
    held = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, HELD), tokens - 1)
    starts, part_size = (held.to(tl.int64) * GROUPS + group) * END, tokens * GROUPS * END

    total = tile_ops.zeros(TOKENS, ROWS, FORM)
    for step in range(part * per_part, tl.minimum((part + 1) * per_part, tl.cdiv(END, INNER))):
        own = tile_ops.load_input(x, starts, part_size, limit, step * INNER, INNER, END, FORM)
        weights = tile_ops.load_weights(data, scales, step * INNER, INNER, END, "e4m3")
        total = tile_ops.add_product(total, weights, own, "e4m3", FORM)

    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    out += ((part * tokens + token).to(tl.int64) * GROUPS + group) * group_rows + in_group[None, :]
    inside = (token < tokens) & (in_group < group_rows)[None, :]
    tl.store(out, tile_ops.by_token(total, FORM), inside)
