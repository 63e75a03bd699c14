"""A step's collectives: all-reduce, all-gather and reduce-scatter. On one device, no-ops."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from sharding.context_parallel import by_device
from sharding.parallel_config import DATA, TENSOR, ParallelConfig


def all_reduce(parallel: ParallelConfig, partial: Array) -> Array:
    """The tensor-parallel all-reduce: the sum over the devices of one data-parallel rank.

    It sends and adds in the type that it is given.
    """
    return lax.psum(partial, TENSOR) if parallel.tensor > 1 else partial


def sum_for_own_tokens(parallel: ParallelConfig, partial: Array) -> Array:
    """`all_reduce`; or if the tokens are split, a reduce-scatter of the devices' parts."""
    if parallel.parts("tokens") == 1:
        return all_reduce(parallel, partial)
    return lax.psum_scatter(partial, TENSOR, tiled=True)


def vocab_start(parallel: ParallelConfig, shard_size: int) -> Array | int:
    """The first token of this device's part of the vocabulary."""
    return lax.axis_index(TENSOR) * shard_size if parallel.tensor > 1 else 0


def exchange(parallel: ParallelConfig, *arrays: Array) -> list[Array]:
    """What each device of a rank has, along a new first axis, in one all-gather.

    The arrays have one shape, and types of 32 bits.
    """
    if parallel.tensor == 1:
        return [array[None] for array in arrays]
    words = jnp.stack([lax.bitcast_convert_type(array, jnp.int32) for array in arrays])
    pairs = zip(lax.all_gather(words, TENSOR, axis=1), arrays, strict=True)
    return [lax.bitcast_convert_type(every, own.dtype) for every, own in pairs]


def own_rank(parallel: ParallelConfig, every: Array) -> Array:
    """This rank's entry in an array that has one for each."""
    return every[lax.axis_index(DATA) if parallel.data > 1 else 0]


def every_rank(parallel: ParallelConfig, own: Array) -> Array:
    """The inverse of `own_rank`."""
    return all_ranks(parallel, own[None])


def all_ranks(parallel: ParallelConfig, rows: Array) -> Array:
    """Every rank's rows, end to end."""
    return lax.all_gather(rows, DATA, tiled=True) if parallel.data > 1 else rows


def sum_for_own_rank(parallel: ParallelConfig, partial: Array) -> Array:
    """The sum over the ranks, of this rank's part of what `all_ranks` gives."""
    return lax.psum_scatter(partial, DATA, tiled=True) if parallel.data > 1 else partial


def sharded_gather(
    parallel: ParallelConfig, table: Any, ids: Int32[Array, " tokens *more"], axes: tuple[str, ...]
) -> Any:
    """Rows of a table, or of a tree of them, whose first axis is sharded over these mesh axes.

    It takes the ids of all the step's tokens, and gives the rows of this device's. The device that
    holds a row gives it and the others give zeros, so the sum is exact.
    """
    if not axes:
        return jax.tree.map(lambda rows: rows[ids], table)
    ids = by_device(parallel, ids)
    if DATA in axes:
        ids = all_ranks(parallel, ids)

    def rows_of(shard: Array) -> Array:
        own = local_ids(ids, axes, len(shard))
        is_held = own.reshape(*own.shape, *[1] * (shard.ndim - 1)) >= 0
        rows = jnp.where(is_held, shard[jnp.maximum(own, 0)], 0)
        rows = sum_for_own_rank(parallel, rows) if DATA in axes else rows
        return sum_for_own_tokens(parallel, rows)

    return jax.tree.map(rows_of, table)


def local_ids(ids: Array, axes: tuple[str, ...], count: int) -> Array:
    """Each id's index among the `count` that this device holds, or -1."""
    local = ids - lax.axis_index(axes) * count
    return jnp.where((local >= 0) & (local < count), local, -1)
