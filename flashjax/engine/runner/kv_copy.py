"""Copying a sequence's KV cache between the device and the host, for offloading and KV transfer.

Each device of a rank holds the rank's whole KV cache, so the bytes are the same on every mesh.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32, UInt8

from flashjax.cache.layout import Cache, CacheLayout, rows_before
from flashjax.cache.serialization import HostKV, Window
from flashjax.engine.runner.padding import bucket_for, for_one_rank
from flashjax.engine.runner.window_snapshots import Snapshots
from flashjax.engine.step import CacheOp, CopyFromHost, CopyToHost
from sharding.mesh import DeviceMesh, Replicated, per_rank

_SIZES = (4, 64)  # Pages in one copy.
_NOWHERE = 2**31 - 1  # What is written to this page or slot is dropped.
_MOST_LEFT_ON_DEVICE = 4  # Copies of one read. A whole context's would not fit beside a step.
_COPIER = ThreadPoolExecutor(1, "kv-copy")

type TakeFuture = Callable[[int], Future[HostKV] | None]  # By operation id, if this host has one.
type Rings = tuple[Any, Any]  # The open groups, and the windows.


class KVCopier:
    def __init__(self, layout: CacheLayout, mesh: DeviceMesh, take_future: TakeFuture) -> None:
        self._layout, self._mesh, self._page_bytes = layout, mesh, layout.bytes_per_page
        self._take_future, self._snapshots = take_future, Snapshots(layout, mesh)

    def apply(self, cache: Cache, op: CacheOp) -> Cache:
        if isinstance(op, CopyToHost):
            self.read(cache, op)
            return cache
        if isinstance(op, CopyFromHost):
            return self.write(cache, op)
        return self._snapshots.apply(cache, op)

    def read(self, cache: Cache, read: CopyToHost) -> None:
        """Starts the copies. Another thread waits for them, and sets the result."""
        mesh, rank, parts, rows = self._mesh, read.rank, [], None
        for pages in itertools.batched(read.pages, _SIZES[-1]):
            ids = for_one_rank(_padded(pages), rank, mesh.data)
            parts.append(mesh.start_fetching(_read_pages(mesh, cache.pages, ids), rank))
            if (old := len(parts) - 1 - _MOST_LEFT_ON_DEVICE) >= 0:
                parts[old] = np.asarray(parts[old])
        if read.window_end is not None:
            place = for_one_rank([read.slot, read.window_end], rank, mesh.data)
            rings = cache.open_groups, cache.windows
            rows = mesh.start_fetching(_read_window(mesh, rings, place, layout=self._layout), rank)
        if read.op_id is not None and (result := self._take_future(read.op_id)):
            _COPIER.submit(_deliver, read, result, parts, rows)

    def write(self, cache: Cache, write: CopyFromHost) -> Cache:
        mesh, (pages, window) = self._mesh, write.kv
        for start in range(0, len(pages), _SIZES[-1]):
            some = slice(start, start + _SIZES[-1])
            ids = _padded(write.pages[some])
            data = np.zeros((len(ids), self._page_bytes), np.uint8)
            data[: len(pages[some])] = pages[some]
            targets = for_one_rank(ids, write.rank, mesh.data)
            cache = cache._replace(pages=_write_pages(mesh, cache.pages, targets, Replicated(data)))
        if window:
            place = for_one_rank([write.slot, window.end], write.rank, mesh.data)
            rings = cache.open_groups, cache.windows
            groups, windows = _write_window(
                mesh, rings, place, Replicated(window.rows), layout=self._layout
            )
            cache = cache._replace(open_groups=groups, windows=windows)
        return cache


def warmup_copies(layout: CacheLayout) -> list[CacheOp]:
    """Copies that change nothing, and so compile every kind."""
    page = np.zeros(layout.bytes_per_page, np.uint8)
    window = Window(0, 0, np.zeros(layout.bytes_per_window, np.uint8))
    reads = [CopyToHost(0, 0, [0] * size, 0, 0, None) for size in _SIZES]
    writes = [CopyFromHost(0, _NOWHERE, [_NOWHERE] * n, HostKV([page] * n, window)) for n in _SIZES]
    return [*reads, *writes]


def _padded(pages: Sequence[int]) -> list[int]:
    return [*pages, *[_NOWHERE] * (bucket_for(len(pages), _SIZES) - len(pages))]


def _deliver(read: CopyToHost, result: Future[HostKV], parts: list[Any], rows: Any) -> None:
    if not result.set_running_or_notify_cancel():
        return
    try:
        pages = [page for part in parts for page in np.asarray(part)][: len(read.pages)]
        end = read.window_end
        window = None if end is None else Window(end, read.decoder_start, np.asarray(rows)[0])
    except Exception as error:
        result.set_exception(error)
    else:
        result.set_result(HostKV(pages, window))


def _as_bytes(arrays: list[Array]) -> UInt8[Array, "count bytes"]:
    rows = [lax.bitcast_convert_type(array, jnp.uint8).reshape(len(array), -1) for array in arrays]
    return jnp.concatenate(rows, 1)


def _from_bytes(data: UInt8[Array, "count bytes"], like: list[Any]) -> Iterator[Array]:
    start = 0
    for array in like:
        size = array.dtype.itemsize
        end = start + math.prod(array.shape[1:]) * size
        part = data[:, start:end].reshape(*array.shape, *([size] if size > 1 else []))
        yield lax.bitcast_convert_type(part, array.dtype)
        start = end


@per_rank()
def _read_pages(pools: Any, ids: Int32[Array, " count"]) -> UInt8[Array, "count bytes"]:
    if not pools:
        return jnp.zeros((len(ids), 0), jnp.uint8)
    return _as_bytes([pool[0, ids] for pool in jax.tree.leaves(pools)])


@per_rank(donate_argnums=0)
def _write_pages(pools: Any, ids: Int32[Array, " count"], data: Replicated) -> Any:
    leaves, structure = jax.tree.flatten(pools)
    new = _from_bytes(data.value, [pool[0, ids] for pool in leaves])
    written = (p.at[0, ids].set(rows) for p, rows in zip(leaves, new, strict=True))
    return jax.tree.unflatten(structure, written)


def _places(rings: Rings, place: Int32[Array, " 2"], layout: CacheLayout) -> list[Any]:
    """For each ring, the index of its rows before a position."""
    slot, end = place
    pairs = zip(jax.tree.leaves(rings), jax.tree.leaves(layout.abstract_window()), strict=True)
    return [(0, slot, rows_before(ring, end, kept.shape[0])) for ring, kept in pairs]


@per_rank()
def _read_window(
    rings: Rings, place: Int32[Array, " 2"], layout: CacheLayout
) -> UInt8[Array, "1 bytes"]:
    pairs = zip(jax.tree.leaves(rings), _places(rings, place, layout), strict=True)
    return _as_bytes([ring[index][None] for ring, index in pairs])


@per_rank(donate_argnums=0)
def _write_window(
    rings: Rings, place: Int32[Array, " 2"], data: Replicated, layout: CacheLayout
) -> Rings:
    leaves, structure = jax.tree.flatten(rings)
    pairs = list(zip(leaves, _places(rings, place, layout), strict=True))
    new = _from_bytes(data.value[None], [ring[index][None] for ring, index in pairs])
    written = (ring.at[index].set(rows[0]) for (ring, index), rows in zip(pairs, new, strict=True))
    return jax.tree.unflatten(structure, written)
