"""The FP8 matmul as a Pallas kernel. One launch takes several weights that share their input."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import BLOCK, FP8_ROWS, QuantizedArray
from pallas_kernels.matmul.layout import MatmulLayout, run_matmuls
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import (
    dequantize_tile,
    dot_rows,
    read_partials,
    read_stored,
    steps_of,
)
from pallas_kernels.split_k import SplitKPartials
from pallas_kernels.tile_configs import tile_for
from pallas_kernels.tuning import Tile


def _fp8_matmuls(
    x: SplitKPartials, weights: Sequence[QuantizedArray], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    rows, inner = sum(len(weight.data) for weight in weights), weights[0].data.shape[1]
    name = "fp8" if len(x.parts) == 1 else "fp8_of_parts"
    tile = tile_for(backend, name, x.shape[0], (rows, inner), x.dtype)
    tile = tile._replace(inner=min(tile.inner, max(pl.next_power_of_2(inner), BLOCK)))
    grid, strips, per_part, outs, work = MatmulLayout.of(x, weights, tile, backend, dtype)
    kernel = functools.partial(_kernel, tile, strips, per_part, backend)
    results = launch("fp8_product", kernel, (x, weights), outs, grid, backend, tile=tile, work=work)
    return [SplitKPartials(result, dtype) for result in results]


matmuls = functools.partial(run_matmuls, _fp8_matmuls)


def _kernel(
    tile: Tile, strips: list[int], per_part: int, backend: Backend, x: Any, weights: Any, outs: Any
) -> None:
    tokens = block_range(pl.program_id(0), tile.tokens, x.shape[0])
    program, part = pl.program_id(1), pl.program_id(2)
    # The weights are the left operand, which is the taller side of an instruction. But as that
    # operand of NVIDIA's wide instructions, bytes would be loaded only 8 at a time.
    tokens_left = tile.tokens >= 64 and not backend.on_amd

    def run(weight: Any, out: Any, strip: jax.Array) -> None:
        height, inner = weight.data.shape
        group_rows = height // (x.shape[1] // inner)
        in_group = pl.cdiv(group_rows, tile.rows)
        group = quotient(strip, in_group) if group_rows < height else 0
        rows = block_range(strip - group * in_group, tile.rows, group_rows).plus(group * group_rows)
        bounds = steps_of(part, per_part, pl.cdiv(inner, tile.inner))
        scale_rows = MaskedIndex(quotient(rows.ids, BLOCK), rows.inside)

        def accumulate(step: jax.Array, total: jax.Array) -> jax.Array:
            columns = block_range(step, tile.inner, inner).plus(group * inner)
            inputs = read_partials(x, tokens, columns)
            stored = read_stored(weight, FP8_ROWS, rows, tile.inner, step, scale_rows)
            values = dequantize_tile(stored, FP8_ROWS, inputs.dtype, backend)
            return total + (dot_rows(inputs, values) if tokens_left else dot_rows(values, inputs))

        shape = (tile.tokens, tile.rows) if tokens_left else (tile.rows, tile.tokens)
        total = lax.fori_loop(*bounds, accumulate, jnp.zeros(shape, jnp.float32))
        write(out, part, tokens, rows, value=total if tokens_left else total.T)

    ranges = itertools.pairwise(itertools.accumulate(strips, initial=0))
    for weight, out, (first, end) in zip(weights, outs, ranges, strict=True):
        own = len(weights) == 1 or (program >= first) & (program < end)
        pl.when(own)(functools.partial(run, weight, out, program - first))
