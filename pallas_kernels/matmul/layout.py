"""How the GPU kernels divide an FP8 matmul's work, whichever back end they are written for.

A few tokens would leave most of the GPU idle, so they use split-K. The partial sums are left for
the next kernel to add: atomics would add them in an order that varies.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.formats import MaybeQuantized, QuantizedArray
from pallas_kernels.launches import LoopWork
from pallas_kernels.matmul import xla
from pallas_kernels.split_k import SplitKPartials
from pallas_kernels.tile_configs import choose_split_k
from pallas_kernels.tuning import Tile, ceil_div

type _Fp8Matmuls = Callable[
    [SplitKPartials, Sequence[QuantizedArray], Backend, DTypeLike], list[SplitKPartials]
]


def run_matmuls(
    fp8_matmuls: _Fp8Matmuls,
    x: SplitKPartials,
    weights: Sequence[MaybeQuantized],
    backend: Backend,
    dtype: DTypeLike,
) -> list[SplitKPartials]:
    packed = [weight for weight in weights if isinstance(weight, QuantizedArray)]
    if len(packed) < len(weights):  # XLA's matmul is as good for a weight that is not quantised.
        return xla.matmuls(x, weights, backend, dtype)
    return fp8_matmuls(x.reshape(x.shape[0], -1).if_small(), packed, backend, dtype)


class MatmulLayout(NamedTuple):
    """A program takes a tile of tokens, a strip of one weight's rows, and a part of the columns."""

    grid: tuple[int, int, int]  # In that order: neighbours share weights, and hit the GPU's cache.
    strips: list[int]  # Of each weight.
    per_part: int  # Iterations of a program's loop.
    outs: list[jax.ShapeDtypeStruct]
    work: LoopWork

    @classmethod
    def of(
        cls,
        x: SplitKPartials,
        weights: Sequence[QuantizedArray],
        tile: Tile,
        backend: Backend,
        dtype: DTypeLike,
        most_parts: int | None = None,
    ) -> "MatmulLayout":
        (tokens, width), inner = x.shape, weights[0].data.shape[1]
        groups, heights = width // inner, [len(weight.data) for weight in weights]
        strips = [groups * ceil_div(height // groups, tile.rows) for height in heights]
        token_tiles, steps = ceil_div(tokens, tile.tokens), ceil_div(inner, tile.inner)
        _, per_part = choose_split_k(backend, tile, token_tiles * sum(strips), steps)
        per_part = max(per_part, ceil_div(steps, most_parts or steps))
        parts = ceil_div(steps, per_part)
        out_type = dtype if parts == 1 else jnp.float32
        outs = [jax.ShapeDtypeStruct((parts, tokens, height), out_type) for height in heights]
        work = LoopWork(sum(heights) * inner / (sum(strips) * steps), 1, 2 * tokens / token_tiles)
        return cls((token_tiles, sum(strips), parts), strips, per_part, outs, work)
