"""The FP8 matmul as a Pallas kernel. One launch takes several weights that share their input.

A few tokens would leave most of the GPU idle, so it then uses split-K. The partial sums are left
for the next kernel to add: atomics would add them in an order that varies.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.formats import BLOCK, MaybeQuantized, QuantizedArray
from pallas_kernels.matmul import xla
from pallas_kernels.pallas_triton.configs import choose_split_k, tile_for
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import matmul_loop, read_partials, steps_of
from pallas_kernels.split_k import SplitKPartials
from pallas_kernels.tuning import Tile


def matmuls(
    x: SplitKPartials, weights: Sequence[MaybeQuantized], backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    packed = [weight for weight in weights if isinstance(weight, QuantizedArray)]
    if len(packed) < len(weights):  # XLA's matmul is as good for a weight that is not quantised.
        return xla.matmuls(x, weights, backend, dtype)
    x = x.reshape(x.shape[0], -1).if_small()
    (tokens, width), inner = x.shape, packed[0].data.shape[1]
    groups, heights = width // inner, [len(weight.data) for weight in packed]
    config_name = "fp8" if len(x.parts) == 1 else "fp8_of_parts"
    tile = tile_for(backend, config_name, tokens, (sum(heights), inner), x.dtype)
    tile = tile._replace(inner=min(tile.inner, max(pl.next_power_of_2(inner), BLOCK)))
    strips = [groups * pl.cdiv(height // groups, tile.rows) for height in heights]
    token_tiles, steps = pl.cdiv(tokens, tile.tokens), pl.cdiv(inner, tile.inner)
    parts, per_part = choose_split_k(backend, tile, token_tiles * sum(strips), steps)
    grid = token_tiles, sum(strips), parts  # Neighbours share weights, so they hit the GPU's cache.
    # As the left operand of NVIDIA's wide instructions, bytes would be loaded only 8 at a time.
    tokens_left = tile.tokens >= 64 and not backend.on_amd
    kernel = functools.partial(_kernel, tile, strips, per_part, tokens_left)
    out_type = dtype if parts == 1 else jnp.float32
    out = [jax.ShapeDtypeStruct((parts, tokens, height), out_type) for height in heights]
    results = launch("fp8_product", kernel, (x, packed), out, grid, backend, tile=tile)
    return [SplitKPartials(result, dtype) for result in results]


def _kernel(
    tile: Tile, strips: list[int], per_part: int, tokens_left: bool, x: Any, weights: Any, outs: Any
) -> None:
    tokens = block_range(pl.program_id(0), tile.tokens, x.shape[0])
    program, part = pl.program_id(1), pl.program_id(2)

    def run(weight: Any, out: Any, strip: jax.Array) -> None:
        height, inner = weight.data.shape
        group_rows = height // (x.shape[1] // inner)
        in_group = pl.cdiv(group_rows, tile.rows)
        group = quotient(strip, in_group) if group_rows < height else 0
        rows = block_range(strip - group * in_group, tile.rows, group_rows).plus(group * group_rows)
        bounds = steps_of(part, per_part, pl.cdiv(inner, tile.inner))

        def read_x(columns: MaskedIndex) -> jax.Array:
            return read_partials(x, tokens, columns.plus(group * inner))

        (total,) = matmul_loop([weight], rows, read_x, bounds, tile, tokens_left)
        write(out, part, tokens, rows, value=total)

    ranges = itertools.pairwise(itertools.accumulate(strips, initial=0))
    for weight, out, (first, end) in zip(weights, outs, ranges, strict=True):
        own = len(weights) == 1 or (program >= first) & (program < end)
        pl.when(own)(functools.partial(run, weight, out, program - first))
