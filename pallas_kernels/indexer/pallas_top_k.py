"""The two Pallas kernels of the indexer's top-k: the maxima of runs, and a radix select.

Pallas has no atomics on shared memory to count digits with. So a thread transposes 32 scores into
words that each hold one bit of all 32, and one population count then counts a digit for them all.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float32, Int32, UInt32

from pallas_kernels.backend import Backend, quotient
from pallas_kernels.indexer.top_k import Pass
from pallas_kernels.indexer.types import Counts, Scores
from pallas_kernels.pallas_triton.indexing import MaskedIndex, block_range, full_range, read, write
from pallas_kernels.pallas_triton.launch import launch
from pallas_kernels.pallas_triton.tile_ops import take_turns

type _Bits = UInt32[Array, " lanes"]  # A bit for each of a lane's 32 scores.

_LANE, _BYTE, _VECTOR = 32, 8, 4


def run_maxima(own: Pass, scores: Scores, counts: Counts, backend: Backend) -> Scores:
    kernel, operands = functools.partial(_maxima_kernel, own, backend), (scores, counts)
    return launch(
        "run_maxima", kernel, operands, own.out, own.grid, backend, own.tile, work=own.work
    )


@functools.partial(jax.jit, static_argnums=(0, 4))  # Many layers and spans have the same.
def radix_select(
    own: Pass, scores: Scores, counts: Counts, runs: Int32[Array, "rows k"] | None, backend: Backend
) -> Int32[Array, "rows k"]:
    kernel, operands = functools.partial(_select_kernel, own, backend), (scores, counts, runs)
    return launch("top_k", kernel, operands, own.out, own.grid, backend, own.tile, work=own.work)


def _maxima_kernel(own: Pass, backend: Backend, scores: Any, counts: Any, out: Any) -> None:
    program, row, programs, size = pl.program_id(0), pl.program_id(1), own.grid[0], own.tile.rows
    count, piece = read(counts, row), math.gcd(own.run, _VECTOR)
    steps = quotient(count + size * own.run - 1, size * own.run)

    def take_maxima(step: Array) -> None:
        runs = block_range(step, size, out.shape[1])
        # A vector at a time, so that a thread holds a whole run.
        column = runs.ids[:, None] * own.run + jnp.arange(piece)[None]
        pieces = (column + start for start in range(0, own.run, piece))
        fits = scores.shape[1] % (size * own.run) == 0
        masked = (MaskedIndex(each, None if fits else each < scores.shape[1]) for each in pieces)
        best = functools.reduce(jnp.maximum, (read(scores, row, each) for each in masked)).max(1)
        write(out, row, runs, value=best)

    take_turns(program, programs, steps, take_maxima)

    # That took no account of the count, which may cut the last run short.
    @pl.when((lax.rem(steps - 1, programs) == program) & (lax.rem(count, own.run) > 0))
    def _() -> None:
        last = quotient(count, own.run)
        column = last * own.run + full_range(own.run).ids
        best = read(scores, row, MaskedIndex(column, column < count), other=-jnp.inf).max()
        _barrier(backend)
        write(out, row, last, value=best)


def _select_kernel(
    own: Pass, backend: Backend, scores: Any, counts: Any, runs: Any, out: Any
) -> None:
    row, k, size = pl.program_id(1), out.shape[1], _LANE if runs is None else own.run
    count, entry = read(counts, row), jnp.arange(own.tile.inner // size)

    @pl.when(count <= k)
    def _() -> None:
        write(out, row, full_range(k), value=full_range(k).ids)

    @pl.when(count > k)
    def _() -> None:
        starts = entry * size
        if runs is not None:
            listed = MaskedIndex(entry, entry < k if len(entry) > k else None)
            starts = read(runs, row, listed, other=scores.shape[1]) * size
        column = starts[:, None] + jnp.arange(size)[None]
        # A mask that is the same for a whole run lets it be read as vectors.
        last = column if scores.shape[1] % size else jnp.broadcast_to(starts[:, None], column.shape)
        values = read(scores, row, MaskedIndex(column, last < count)).reshape(-1, _LANE)
        kept = _best(values, _first_bits(count - starts, size), k)
        rank, first = _before(kept), jnp.arange(len(kept)) * _LANE
        scatter = MaskedIndex.gather if backend.on_cpu else MaskedIndex

        # As one store, this would take all its addresses through shared memory, and spill.
        def write_winner(index: Array, rank: Array) -> Array:
            bit = lax.bitcast_convert_type(kept, jnp.int32) >> index & 1
            write(out, row, scatter(rank, bit != 0), value=first + index)
            return rank + bit

        lax.fori_loop(0, _LANE, write_winner, rank)
        if runs is not None:  # Only the winners need their columns.
            _barrier(backend)
            place = read(out, row, full_range(k))
            column = read(runs, row, MaskedIndex(quotient(place, size))) * size + (place & size - 1)
            _barrier(backend)
            write(out, row, full_range(k), value=column)


def _barrier(backend: Backend) -> None:
    """Order the program's reads and writes of global memory."""
    if not backend.on_cpu:
        triton.debug_barrier()


def _first_bits(counts: Int32[Array, " runs"], size: int) -> _Bits:
    """Set for the first `counts` elements of each run of `size`."""
    counts = jnp.clip(counts, 0, size).astype(jnp.uint32).reshape(-1, _LANE // size)
    ones = jnp.where(counts == 0, 0, jnp.uint32(2**_LANE - 1) >> (_LANE - counts & _LANE - 1))
    return (ones << size * lax.broadcasted_iota(jnp.uint32, counts.shape, 1)).sum(1)


def _best(scores: Float32[Array, "lanes 32"], valid: _Bits, k: int) -> _Bits:
    """The best k of the valid scores, of which there are at least k."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    # These order as the floats do when they are read as unsigned, and -0 ties with 0.
    keys = jnp.where(bits < 0, -bits, bits | jnp.int32(-(2**31)))
    words = lax.bitcast_convert_type(keys, jnp.uint32)
    # Column i of each has that byte of keys i, i + 8, i + 16 and i + 24.
    by_byte = _transpose_fields(words.reshape(len(words), -1, _BYTE).swapaxes(1, 2), _BYTE)

    def take_byte(step: Array, state: tuple[_Bits, _Bits, Array]) -> tuple[_Bits, _Bits, Array]:
        above, tied, wanted = state
        own = by_byte[0]
        for index, other in enumerate(by_byte[1:], 1):
            own = jnp.where(step == len(by_byte) - 1 - index, other, own)
        for plane in reversed(_transpose_fields(own, 1)):
            higher = tied & plane
            count = _count(higher).sum()
            too_few = (count - wanted >> 31).astype(jnp.uint32)  # All ones, or zero.
            above, tied = above | higher & too_few, higher ^ tied & too_few
            wanted -= count & too_few.astype(jnp.int32)
        return above, tied, wanted

    start = jnp.zeros_like(valid), valid, jnp.int32(k)
    above, tied, wanted = lax.fori_loop(0, len(by_byte), take_byte, start)
    # Of the scores that equal the kth, the first `wanted` are kept.
    spare, mask = wanted - _before(tied), jnp.zeros_like(tied)
    for size in 16, 8, 4, 2, 1, 1:
        longer = mask << size | 2**size - 1
        mask = jnp.where(_count(tied & longer) <= spare, longer, mask)
    return above | tied & mask


def _transpose_fields(words: UInt32[Array, "*lanes n"], bits: int) -> list[UInt32[Array, "*lanes"]]:
    """Among each n fields of `bits` bits, field i of result j is field j of word i."""
    count, parts = words.shape[-1], [words]
    for stage in range(count.bit_length() - 1):
        shift = bits << stage
        low = np.uint32((2**_LANE - 1) // (2**shift + 1))  # 0x55555555, 0x33333333 and so on.
        pairs = [jnp.unstack(part.reshape(*part.shape[:-1], -1, 2), axis=-1) for part in parts]
        swapped = [(even, odd, (even >> shift ^ odd) & low) for even, odd in pairs]
        parts = [even ^ change << shift for even, _, change in swapped]
        parts += [odd ^ change for _, odd, change in swapped]
    return [part.squeeze(-1) for part in parts]


def _count(words: UInt32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    return lax.population_count(lax.bitcast_convert_type(words, jnp.int32))


def _before(words: _Bits) -> Int32[Array, " lanes"]:
    """The number of bits that are set in earlier lanes."""
    return jnp.cumsum(_count(words)) - _count(words)
