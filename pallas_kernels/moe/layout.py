"""How the GPU kernels divide the experts' work, whichever back end they are written for.

A program takes a tile of (token, expert) pairs, all of one expert, and a run of that expert's rows.
Many pairs are sorted into tiles first. With few, each program finds its own, which saves the sort's
launches.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.backend import Backend, largest_divisor
from pallas_kernels.formats import BLOCK
from pallas_kernels.launches import LoopWork
from pallas_kernels.moe.sort import Tiles, combine, sort_into_tiles
from pallas_kernels.shapes import HiddenF32, TopK, TopKIds
from pallas_kernels.tile_configs import cores_of
from pallas_kernels.tuning import next_power_of_2

FEW_PAIRS = 256
NARROW = 640
"""Up to this expert width, the down projection holds its whole input and loops over its rows."""

_PROGRAMS_A_CORE, _FEW_STRIPS = 4, 3
_BYTES_PER_WEIGHT = 1 / 2 + 1 / BLOCK


class Pairs(NamedTuple):
    """The (token, expert) pairs of a step."""

    tiles: Tiles | None  # None if they are not sorted.
    programs: int  # Tiles, or without sorting the pairs that may start one.
    rows: int  # Of the results.
    busy: int  # Programs that have work, if the routing is even.
    tokens_per_tile: float
    held: int  # The most pairs in a tile. A matrix instruction may take more, as copies of these.

    @classmethod
    def of(cls, topk_ids: TopKIds, experts: int, tile_tokens: int) -> "Pairs":
        count = topk_ids.size
        busy = max(min(count, experts), count // tile_tokens)
        if count <= FEW_PAIRS:
            held = min(next_power_of_2(len(topk_ids)), tile_tokens)
            return cls(None, count, count, busy, count / busy, held)
        tiles = sort_into_tiles(topk_ids, experts, tile_tokens)
        return cls(tiles, len(tiles.expert), len(tiles.token), busy, count / busy, tile_tokens)

    def operands(self, topk_ids: TopKIds) -> tuple[Int32[Array, " _"], ...]:
        """The tiles in use, their experts and their tokens; or only each pair's expert."""
        if self.tiles is None:
            return (topk_ids.reshape(-1),)
        return self.tiles.used[None], self.tiles.expert, self.tiles.token

    def strips_per_program(self, strips: int, backend: Backend) -> int:
        """For the narrow down projection: a few, to share its input, and more on a full GPU."""
        per_core = max(strips * self.busy // cores_of(backend), 1)
        return min(max(per_core // _PROGRAMS_A_CORE, min(per_core, _FEW_STRIPS)), strips)

    def work(self, weights: float) -> LoopWork:
        return LoopWork(weights, _BYTES_PER_WEIGHT, 2 * self.tokens_per_tile)

    def combine(self, outputs: Float[Array, "rows hidden"], topk: TopK) -> HiddenF32:
        topk_ids, topk_weights = topk
        if self.tiles:
            return combine(outputs, self.tiles, topk_weights)
        outputs = jnp.where(topk_ids[..., None] >= 0, outputs.reshape(*topk_ids.shape, -1), 0)
        # Written out, so that XLA fuses it with what follows.
        terms = (outputs[:, i] * topk_weights[:, i, None] for i in range(topk_ids.shape[1]))
        return jnp.asarray(sum(terms))


def dividing(size: int, most: int) -> int:
    """The largest run of whole blocks that divides `size`, and is no longer than `most`."""
    return largest_divisor(size, most, BLOCK)


def powers_of_two(size: int) -> list[tuple[int, int]]:
    """Cut a run into tiles that Triton takes, largest first: the start and the size of each."""
    sizes = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [(sum(sizes[:index]), own) for index, own in enumerate(sizes)]
