"""The device's side of a prefix hit: window snapshots, and the page table's rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from flashjax.cache.layout import Cache, CacheLayout, zeros
from flashjax.engine.residency import TableRow, WindowCopy


class Snapshots:
    def __init__(self, layout: CacheLayout) -> None:
        self._windows = zeros(layout.abstract_snapshots())

    def apply(self, cache: Cache, work: Sequence[WindowCopy | TableRow]) -> Cache:
        for item in work:
            if isinstance(item, TableRow):
                row = np.zeros(cache.page_table.shape[-1], np.int32)
                row[: len(item.pages)] = item.pages
                cache = cache._replace(
                    page_table=_set_row(cache.page_table, np.int32(item.slot), row)
                )
            elif item.saves:
                self._windows = _save(self._windows, cache.windows, np.array(item[:3], np.int32))
            else:
                rings = _restore(cache.windows, self._windows, np.array(item[:3], np.int32))
                cache = cache._replace(windows=rings)
        return cache


@functools.partial(jax.jit, donate_argnums=0)
def _set_row(table: Int32[Array, "ranks slots pages"], slot: Array, row: Array) -> Array:
    return table.at[0, slot].set(row)


def _ring_rows(ring: Array, saved: Array, border: Array) -> Int32[Array, " window"]:
    return (border + jnp.arange(-saved.shape[2], 0)) % ring.shape[2]


@functools.partial(jax.jit, donate_argnums=0)
def _save(snapshots: Any, rings: Any, copy: Int32[Array, " 3"]) -> Any:
    slot, border, entry = copy
    return jax.tree.map(
        lambda saved, ring: saved.at[0, entry].set(ring[0, slot][_ring_rows(ring, saved, border)]),
        snapshots,
        rings,
    )


@functools.partial(jax.jit, donate_argnums=0)
def _restore(rings: Any, snapshots: Any, copy: Int32[Array, " 3"]) -> Any:
    slot, border, entry = copy
    return jax.tree.map(
        lambda ring, saved: ring.at[0, slot, _ring_rows(ring, saved, border)].set(saved[0, entry]),
        rings,
        snapshots,
    )
