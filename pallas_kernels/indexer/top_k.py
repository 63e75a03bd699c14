"""The k best scores of each row as a Pallas kernel, with no sort.

A program holds a chunk of scores in registers, finds its kth best a bit at a time, and packs those
that reach it. The chunks' winners then meet in the same way, until one chunk is left.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.indexer.types import Scores, Winners
from pallas_kernels.pallas_triton.configs import tile_for
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, read, write
from pallas_kernels.pallas_triton.launch import launch


def top_k(scores: Scores, k: int, backend: Backend) -> Winners:
    """What `lax.top_k` picks, but in the order of their columns."""
    rows, columns = len(scores), None
    while columns is None or scores.shape[1] > k:
        count = scores.shape[1]
        tile = tile_for(backend, "top_k", rows, (count, k), jnp.float32)
        size = min(max(tile.inner, pl.next_power_of_2(2 * k)), pl.next_power_of_2(count))
        chunks = pl.cdiv(count, size)
        kernel, operands = functools.partial(_kernel, size, k), (scores, columns)
        out = [jax.ShapeDtypeStruct((rows, chunks * k), t) for t in (jnp.float32, jnp.int32)]
        scores, columns = launch("top_k", kernel, operands, out, (chunks, rows), backend, tile=tile)
    return scores, columns


def _kernel(size: int, k: int, scores: Any, columns: Any, outs: Any) -> None:
    chunk, row = pl.program_id(0), pl.program_id(1)
    lanes = block_range(chunk, size, scores.shape[1])
    values = read(scores, row, lanes, other=-jnp.inf)
    bits = lax.bitcast_convert_type(values, jnp.int32)
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # These order as the floats do.

    def refine(step: Array, cut: Array) -> Array:
        trial = cut + (1 << (31 - step))  # The first step wraps around, to zero.
        return jnp.where((keys >= trial).sum() >= k, trial, cut)

    cut = lax.fori_loop(0, 32, refine, jnp.int32(-(2**31)))
    above, tied = keys > cut, keys == cut
    kept = above | (tied & (jnp.cumsum(tied.astype(jnp.int32)) <= k - above.sum()))
    places = MaskedIndex.gather(chunk * k + jnp.cumsum(kept.astype(jnp.int32)) - 1, kept)
    write(outs[0], row, places, value=values)
    write(outs[1], row, places, value=lanes.ids if columns is None else read(columns, row, lanes))
