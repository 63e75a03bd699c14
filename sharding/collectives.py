"""A step's collectives: all-reduce, all-gather and reduce-scatter. On one device, no-ops."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from sharding.parallel_config import DATA, TENSOR, ParallelConfig


def all_reduce(parallel: ParallelConfig, partial: Array) -> Array:
    """The tensor-parallel all-reduce: the sum over the devices of one data-parallel rank."""
    return lax.psum(partial, TENSOR) if parallel.tensor > 1 else partial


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
    return _all_gather(parallel, own[None])


def sharded_gather(
    parallel: ParallelConfig, table: Any, ids: Int32[Array, " tokens *more"], logical: str
) -> Any:
    """Rows of a table, or of a tree of them, whose first axis is `logical`.

    The device that holds a row gives it and the others give zeros, so the all-reduce is exact.
    """
    if not (axes := parallel.mesh_axes(logical)):
        return jax.tree.map(lambda rows: rows[ids], table)
    if DATA in axes:
        ids = _all_gather(parallel, ids)

    def rows_of(shard: Array) -> Array:
        own = _local_ids(ids, axes, len(shard))
        rows = jnp.where(own[..., None] >= 0, shard[jnp.maximum(own, 0)], 0)
        return all_reduce(parallel, _reduce_scatter(parallel, rows) if DATA in axes else rows)

    return jax.tree.map(rows_of, table)


def dispatch(
    parallel: ParallelConfig,
    experts: Callable[[Array, Array, Array], Array],
    local_experts: int,
    x: Float[Array, "tokens hidden"],
    topk_ids: Int32[Array, "tokens top_k"],
    topk_weights: Float32[Array, "tokens top_k"],
) -> Float32[Array, "tokens hidden"]:
    """This device's part of the routed experts' sum; `all_reduce` completes it.

    Every device sees every rank's tokens, so however they are routed, none is dropped.
    """
    x, topk_ids, topk_weights = (_all_gather(parallel, a) for a in (x, topk_ids, topk_weights))
    if axes := parallel.mesh_axes("experts"):
        topk_ids = _local_ids(topk_ids, axes, local_experts)
    return _reduce_scatter(parallel, experts(x, topk_ids, topk_weights))


def _local_ids(ids: Array, axes: tuple[str, ...], count: int) -> Array:
    """Each id's index among the `count` that this device holds, or -1."""
    local = ids - lax.axis_index(axes) * count
    return jnp.where((local >= 0) & (local < count), local, -1)


def _all_gather(parallel: ParallelConfig, rows: Array) -> Array:
    return lax.all_gather(rows, DATA, tiled=True) if parallel.data > 1 else rows


def _reduce_scatter(parallel: ParallelConfig, rows: Array) -> Array:
    return lax.psum_scatter(rows, DATA, tiled=True) if parallel.data > 1 else rows
