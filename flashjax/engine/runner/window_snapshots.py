"""The device's side of a prefix cache hit: window snapshots, and rows of the page table."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int32

from flashjax.cache.layout import Cache, CacheLayout, rows_before
from flashjax.engine.runner.padding import for_one_rank
from flashjax.engine.step import CopySnapshot, SetPageTable
from sharding.mesh import DeviceMesh, Replicated, per_rank


class Snapshots:
    def __init__(self, layout: CacheLayout, mesh: DeviceMesh) -> None:
        self._windows, self._mesh = mesh.zeros(layout.abstract_snapshots()), mesh

    def apply(self, cache: Cache, op: CopySnapshot | SetPageTable) -> Cache:
        mesh = self._mesh
        if isinstance(op, SetPageTable):
            row = np.zeros(cache.page_table.shape[-1], np.int32)
            row[: len(op.pages)] = op.pages
            slot = for_one_rank([op.slot], op.rank, mesh.data)
            table = _set_row(mesh, cache.page_table, slot, Replicated(row))
            return cache._replace(page_table=table)
        copy = for_one_rank([op.slot, op.boundary, op.entry], op.rank, mesh.data)
        if not op.saves:
            return cache._replace(windows=_restore(mesh, cache.windows, self._windows, copy))
        self._windows = _save(mesh, self._windows, cache.windows, copy)
        return cache


@per_rank(donate_argnums=0)
def _set_row(table: Int32[Array, "ranks slots pages"], slot: Array, row: Replicated) -> Array:
    return table.at[0, slot[0]].set(row.value)


@per_rank(donate_argnums=0)
def _save(snapshots: Any, rings: Any, copy: Int32[Array, " 3"]) -> Any:
    slot, boundary, entry = copy

    def save(saved: Array, ring: Array) -> Array:
        return saved.at[0, entry].set(ring[0, slot][rows_before(ring, boundary, saved.shape[2])])

    return jax.tree.map(save, snapshots, rings)


@per_rank(donate_argnums=0)
def _restore(rings: Any, snapshots: Any, copy: Int32[Array, " 3"]) -> Any:
    slot, boundary, entry = copy

    def restore(ring: Array, saved: Array) -> Array:
        return ring.at[0, slot, rows_before(ring, boundary, saved.shape[2])].set(saved[0, entry])

    return jax.tree.map(restore, rings, snapshots)
