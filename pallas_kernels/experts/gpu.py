"""The expert product as two Pallas kernels: gate and up with the SwiGLU, then down.

A program takes one tile of tokens, all bound for one expert, and a run of that expert's rows.
The weights are the left operand, so that the few tokens of a decode step still get the wide
matrix instructions, and they are dequantised in registers.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import launch
from pallas_kernels.experts.common import ExpertWeights, clamped_swiglu, combine, sort_into_tiles
from pallas_kernels.formats import BLOCK, CODES_PER_WORD, E2M1_SHORTFALL, Packed
from pallas_kernels.registers import dot_rows, expand_mxfp4


class Tiling(NamedTuple):
    tokens: int
    out: int
    inner: int
    num_warps: int
    num_stages: int


DECODE = Tiling(tokens=16, out=64, inner=128, num_warps=4, num_stages=3)
PREFILL = Tiling(tokens=64, out=128, inner=64, num_warps=8, num_stages=3)
FLOAT32 = Tiling(tokens=16, out=64, inner=32, num_warps=4, num_stages=1)  # No matrix instructions.


def packed_experts(
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens active"],
    gates: Float32[Array, "tokens active"],
    weights: ExpertWeights,
    limit: float,
    interpret: bool,
) -> Float32[Array, "tokens hidden"]:
    experts = len(weights.gate.data)
    tiling = DECODE if chosen.size <= experts * DECODE.tokens else PREFILL
    if x.dtype == jnp.float32:
        tiling = FLOAT32
    tiles = sort_into_tiles(chosen, experts, tiling.tokens)

    def run(name: str, inputs: Array, token: Array | None, *stacks: Packed) -> Array:
        out, inner = stacks[0].data.shape[1], inputs.shape[1]
        # Widths are multiples of 32, so a smaller tile always fits and no load needs a mask.
        fitted = tiling._replace(out=math.gcd(out, tiling.out), inner=math.gcd(inner, tiling.inner))
        return launch(
            functools.partial(_kernel, tiling=fitted, limit=limit),
            *(tiles.used[None], tiles.expert, token, inputs, stacks),
            out=jax.ShapeDtypeStruct((len(tiles.token), out), x.dtype),
            out_block=pl.BlockSpec((fitted.tokens, fitted.out), lambda part, tile: (tile, part)),
            grid=(out // fitted.out, len(tiles.expert)),
            num_warps=fitted.num_warps,
            num_stages=fitted.num_stages,
            name=name,
            interpret=interpret,
        )

    inner = run("experts_swiglu", x, tiles.token, weights.gate, weights.up)
    return combine(run("experts_down", inner, None, weights.down), tiles, gates)


def _kernel(
    used: Any,
    experts: Any,
    token: Any,
    x: Any,
    stacks: tuple[Any, ...],
    out: Any,
    *,
    tiling: Tiling,
    limit: float,
) -> None:
    """Two stacks give their SwiGLU and one its product. Without `token`, x is in tiles already."""
    weight_rows = pl.ds(pl.program_id(0) * tiling.out, tiling.out)
    tile = pl.program_id(1)

    @pl.when(tile < used[0])
    def _() -> None:
        expert = experts[tile]
        rows = pl.ds(tile * tiling.tokens, tiling.tokens)
        x_rows = rows if token is None else token[rows]

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            def stretch(elements_each: int) -> Any:
                size = tiling.inner // elements_each
                return pl.ds(step * size, size)

            inputs = x[x_rows, stretch(1)]
            totals = []
            for stack, total in zip(stacks, sums, strict=True):
                words = stack.data[expert, weight_rows, stretch(CODES_PER_WORD)]
                scale = stack.scale[expert, weight_rows, stretch(BLOCK)]
                totals.append(total + dot_rows(expand_mxfp4(words, scale, x.dtype), inputs))
            return totals

        zeros = [jnp.zeros((tiling.out, tiling.tokens), jnp.float32) for _ in stacks]
        sums = lax.fori_loop(0, x.shape[1] // tiling.inner, accumulate, zeros)
        sums = [total * E2M1_SHORTFALL for total in sums]
        result = clamped_swiglu(sums[0], sums[1], limit) if len(sums) == 2 else sums[0]
        out[...] = result.astype(out.dtype).T
