"""KV cache offloading: pages and windows are kept in host memory, and then on disk.

They are copied out when a window is saved or a request leaves, and not when they are evicted. So an
eviction waits for nothing, and a crash loses only what is running.
"""

import concurrent.futures
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from flashjax.cache.offload.disk_thread import DiskThread
from flashjax.cache.offload.stores import DiskStore, LRUCache
from flashjax.cache.serialization import HostKV
from flashjax.utils.log import logger

_MOST_UNWRITTEN = 2**31  # Bytes. A disk that is further behind than this misses some.
_PATIENCE = 30  # Seconds that anyone waits for a disk that makes no progress.


class OffloadRequest(NamedTuple):
    """What to read from the device, and where to put it."""

    pages: list[int]  # Indices into the sequence's pages.
    window: bool
    result: Future[HostKV]


class _Load(NamedTuple):
    kvs: dict[str, HostKV]
    job: Future[None]


class Offload:
    """Owns the host and disk tiers, and the threads that read and write the disk.

    The KV cache manager calls it under the engine's lock. Each copy from the device is stored by
    the thread that completes its future.
    """

    def __init__(self, host_bytes: int, folder: DiskStore | None, window_layers: int) -> None:
        self.host: LRUCache[HostKV] = LRUCache(host_bytes)
        self.folder, self._window_suffix = folder, f".window{window_layers}"
        self._unwritten: LRUCache[HostKV] = LRUCache(_MOST_UNWRITTEN if folder else 0)
        self._loads: weakref.WeakKeyDictionary[object, _Load] = weakref.WeakKeyDictionary()
        if folder:
            self._reader = DiskThread("kv-in", self, _PATIENCE)
            self._writer = DiskThread("kv-out", self, _PATIENCE)
        self._deadlines: deque[tuple[Future[None], float]] = deque()  # Of reads, oldest first.
        self._copying: set[str] = set()
        self._copied = threading.Condition()
        self.on_restore: Callable[[int], None] = lambda size: None

    def find(
        self, owner: object, hashes: Sequence[bytes], held: int, snapshots: Container[bytes]
    ) -> HostKV | None:
        """The pages that follow the `held` ones, and a window if it is later than any snapshot.

        None means that they are being read from disk: ask again later.
        """
        load, is_late = self._loads.get(owner), self._disk_is_stuck()
        if load and not load.job.done() and not is_late:
            return None
        found: dict[str, HostKV | None] = {}

        def look_up(name: str) -> bool:
            kv = self._in_memory(name) or (load.kvs.get(name) if load else None)
            if kv or (self.folder and not is_late and name in self.folder):
                found[name] = kv
            return name in found

        end = held
        while end < len(hashes) and look_up(_page_name(hashes[end])):
            end += 1
        for page_hash in reversed(hashes[:end]):
            if page_hash in snapshots or look_up(page_hash.hex() + self._window_suffix):
                break
        kvs = {name: kv for name, kv in found.items() if kv}
        if missing := [name for name in found if name not in kvs]:
            job = self._reader.submit(functools.partial(self._read, missing, kvs))
            self._loads[owner] = _Load(kvs, job)
            self._deadlines.append((job, time.monotonic() + _PATIENCE))
            return None
        pages = [page for kv in kvs.values() for page in kv.pages]
        return HostKV(pages, next((s.window for s in kvs.values() if s.window), None))

    def claim(self, owner: object, kv: HostKV, window: bytes | None) -> None:
        """Mark what `find` returned as used, and also the window with this hash, from any tier."""
        self._loads.pop(owner, None)
        self.on_restore(kv.size)
        if window:
            self._store([window.hex() + self._window_suffix], {})

    def keep(self, hashes: Sequence[bytes], with_window: bool) -> OffloadRequest | None:
        """Offload these pages and the window at their end. Returns what still has to be copied."""
        names = list(map(_page_name, hashes))
        names += [hashes[-1].hex() + self._window_suffix] if with_window else []
        new = [index for index, name in enumerate(names) if not self._has(name)]
        if not new:
            self._store(names, {})
            return None
        result: Future[HostKV] = Future()
        with self._copied:
            self._copying.update(names[index] for index in new)
        result.add_done_callback(functools.partial(self._receive, names, new))
        pages = [index for index in new if index < len(hashes)]
        return OffloadRequest(pages, window=new[-1] == len(hashes), result=result)

    def wait(self, seconds: float) -> None:
        """Wait until a disk read ends. The engine calls this when it has nothing else to do."""
        reading = [job for job, _ in self._deadlines if not job.done()]
        concurrent.futures.wait(reading, seconds, concurrent.futures.FIRST_COMPLETED)

    def flush(self) -> None:
        """Wait until everything that has been offloaded has reached its tier."""
        with self._copied:
            self._copied.wait_for(lambda: not self._copying, _PATIENCE)
        if self.folder:
            self._writer.wait()

    def forget(self, with_disk: bool) -> None:
        """Empty host memory. `with_disk` also stops using the folder, and leaves its files."""
        self.flush()
        self._loads.clear()
        if with_disk and self.folder:
            logger.info("kv_offloading_dir is no longer in use, as the weights have been updated")
            self.close()
            self.folder, self._unwritten = None, LRUCache(0)
        self.host.make_room(self.host.capacity)

    def close(self) -> None:
        self.flush()
        if self.folder:
            self._reader.stop()
            self._writer.stop()
        for tier in self.host, self._unwritten:
            tier.make_room(tier.capacity)

    def _disk_is_stuck(self) -> bool:
        """Whether a read is overdue. Until it ends, no request waits for the disk."""
        while self._deadlines and self._deadlines[0][0].done():
            self._deadlines.popleft()
        return bool(self._deadlines) and time.monotonic() > self._deadlines[0][1]

    def _in_memory(self, name: str) -> HostKV | None:
        return self.host.get(name) or self._unwritten.get(name)

    def _has(self, name: str) -> bool:
        """Tiers are checked in the order that an entry moves in, so none is missed in transit."""
        tiers = self._copying, self.host, self._unwritten, self.folder or ()
        return any(name in tier for tier in tiers)

    def _read(self, names: list[str], kvs: dict[str, HostKV]) -> None:
        for name in names:  # Past a corrupt file too, so that one request fixes them all.
            # A read that was stuck may end after the weights have changed.
            if (folder := self.folder) and (kv := folder.read(name)) and self.folder:
                kvs[name] = kv
                self.host.add(name, kv.size, kv)

    def _receive(self, names: list[str], new: list[int], result: Future[HostKV]) -> None:
        if not result.cancelled() and result.exception() is None:
            pages, window = result.result()
            # Copied, or one page would keep alive all that were read with it.
            kvs = [*(HostKV([page.copy()]) for page in pages), HostKV(window=window)]
            self._store(names, {names[p]: kv for p, kv in zip(new, kvs, strict=False)})
        with self._copied:
            self._copying.difference_update(names[index] for index in new)
            self._copied.notify_all()

    def _store(self, names: list[str], new: dict[str, HostKV]) -> None:
        """Store the last name first: a page is useless without earlier ones, so it ages first."""
        for name in names:  # So that the new ones do not push these out.
            self.host.touch(name)
        for name in reversed(names):
            if kv := new.get(name):
                self.host.add(name, kv.size, kv)
                if self._unwritten.add(name, kv.size, kv) and self.folder:
                    _warn_of_a_slow_disk()
            else:
                self.host.touch(name)
        if self.folder:
            self._writer.submit(functools.partial(self._write, self.folder, names))

    def _write(self, folder: DiskStore, names: list[str]) -> None:
        for name in names:
            folder.spare(name)
        for name in reversed(names):
            self._writer.show_progress()
            is_there = folder.touch(name)
            if kv := self._in_memory(name):
                if not is_there:
                    folder.write(name, kv)
                self._unwritten.remove(name)


def _page_name(page_hash: bytes) -> str:
    return f"{page_hash.hex()}.page"


@functools.cache
def _warn_of_a_slow_disk() -> None:
    logger.warning("the disk of kv_offloading_dir cannot keep up, so some KV cache is not saved")
