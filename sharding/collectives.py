"""What the devices exchange inside a step. On one device, each of these does nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from sharding.parallel_config import DATA, TENSOR, Layout


def sum_shards(layout: Layout, partial: Array) -> Array:
    """Over the devices of a rank."""
    return lax.psum(partial, TENSOR) if layout.tensor > 1 else partial


def whole_vocabulary(layout: Layout, logits: Array) -> Float32[Array, "rows vocab"]:
    return lax.all_gather(logits, TENSOR, axis=1, tiled=True) if layout.tensor > 1 else logits


def look_up(layout: Layout, table: Any, ids: Int32[Array, " tokens *more"], logical: str) -> Any:
    """Rows of a table, or of a tree of them, whose first axis is `logical`.

    The device that holds a row gives it and the others give zeros, so the sum is exact.
    """
    if not (axes := layout.mesh_axes(logical)):
        return jax.tree.map(lambda rows: rows[ids], table)
    if DATA in axes:
        ids = _gather_ranks(layout, ids)

    def rows_of(shard: Array) -> Array:
        own = _own(ids, axes, len(shard))
        rows = jnp.where(own[..., None] >= 0, shard[jnp.maximum(own, 0)], 0)
        return sum_shards(layout, _scatter_ranks(layout, rows) if DATA in axes else rows)

    return jax.tree.map(rows_of, table)


def dispatch(
    layout: Layout,
    experts: Callable[[Array, Array, Array], Array],
    local_experts: int,
    x: Float[Array, "tokens hidden"],
    chosen: Int32[Array, "tokens active"],
    gates: Float32[Array, "tokens active"],
) -> Float32[Array, "tokens hidden"]:
    """This device's part of the routed experts' sum; `sum_shards` completes it.

    Every device sees every rank's tokens, so however they are routed, none is dropped.
    """
    x, chosen, gates = (_gather_ranks(layout, array) for array in (x, chosen, gates))
    if axes := layout.mesh_axes("experts"):
        chosen = _own(chosen, axes, local_experts)
    return _scatter_ranks(layout, experts(x, chosen, gates))


def _own(ids: Array, axes: tuple[str, ...], count: int) -> Array:
    """Each id's place among this device's `count`, or -1."""
    local = ids - lax.axis_index(axes) * count
    return jnp.where((local >= 0) & (local < count), local, -1)


def _gather_ranks(layout: Layout, rows: Array) -> Array:
    return lax.all_gather(rows, DATA, tiled=True) if layout.data > 1 else rows


def _scatter_ranks(layout: Layout, rows: Array) -> Array:
    return lax.psum_scatter(rows, DATA, tiled=True) if layout.data > 1 else rows
