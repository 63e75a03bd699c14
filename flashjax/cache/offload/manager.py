"""Pages and windows that outlive the device's cache, in host memory and then in a folder.

They are copied out when a window is saved or a request leaves, and not when they are evicted. So
an eviction waits for nothing, and a crash loses only what is running.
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
_PATIENCE = 30  # Seconds that anyone waits for a disk that gives no sign of life.


class OffloadRequest(NamedTuple):
    """What to read from the device, and where to put it."""

    pages: list[int]  # Places in the sequence.
    window: bool
    result: Future[HostKV]


class _Load(NamedTuple):
    states: dict[str, HostKV]
    job: Future[None]


class Offload:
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
        self, owner: object, keys: Sequence[bytes], held: int, snapshots: Container[bytes]
    ) -> HostKV | None:
        """The pages that follow the `held` ones, and a window if it is later than any snapshot.

        None means that they are being read from the folder: ask again.
        """
        load, is_late = self._loads.get(owner), self._disk_is_stuck()
        if load and not load.job.done() and not is_late:
            return None
        found: dict[str, HostKV | None] = {}

        def look_up(name: str) -> bool:
            state = self._in_memory(name) or (load.states.get(name) if load else None)
            if state or (self.folder and not is_late and name in self.folder):
                found[name] = state
            return name in found

        end = held
        while end < len(keys) and look_up(_page_name(keys[end])):
            end += 1
        for key in reversed(keys[:end]):
            if key in snapshots or look_up(key.hex() + self._window_suffix):
                break
        states = {name: state for name, state in found.items() if state}
        if missing := [name for name in found if name not in states]:
            job = self._reader.submit(functools.partial(self._read, missing, states))
            self._loads[owner] = _Load(states, job)
            self._deadlines.append((job, time.monotonic() + _PATIENCE))
            return None
        pages = [page for state in states.values() for page in state.pages]
        return HostKV(pages, next((s.window for s in states.values() if s.window), None))

    def claim(self, owner: object, state: HostKV, window: bytes | None) -> None:
        """What `find` gave is in use, and so is this key's window, wherever that came from."""
        self._loads.pop(owner, None)
        self.on_restore(state.size)
        if window:
            self._store([window.hex() + self._window_suffix], {})

    def keep(self, keys: Sequence[bytes], with_window: bool) -> OffloadRequest | None:
        """Keep these pages and the window at their end. Says which of them are not here yet."""
        names = list(map(_page_name, keys))
        names += [keys[-1].hex() + self._window_suffix] if with_window else []
        new = [place for place, name in enumerate(names) if not self._has(name)]
        if not new:
            self._store(names, {})
            return None
        result: Future[HostKV] = Future()
        with self._copied:
            self._copying.update(names[place] for place in new)
        result.add_done_callback(functools.partial(self._receive, names, new))
        pages = [place for place in new if place < len(keys)]
        return OffloadRequest(pages, window=new[-1] == len(keys), result=result)

    def wait(self, seconds: float) -> None:
        """For an engine that has nothing to do until a read ends."""
        reading = [job for job, _ in self._deadlines if not job.done()]
        concurrent.futures.wait(reading, seconds, concurrent.futures.FIRST_COMPLETED)

    def flush(self) -> None:
        """Wait until everything that has been kept is in its place."""
        with self._copied:
            self._copied.wait_for(lambda: not self._copying, _PATIENCE)
        if self.folder:
            self._writer.wait()

    def close(self) -> None:
        self.flush()
        if self.folder:
            self._reader.stop()
            self._writer.stop()
        for tier in self.host, self._unwritten:
            tier.make_room(tier.capacity)

    def _disk_is_stuck(self) -> bool:
        """Until it comes back, nobody waits for it."""
        while self._deadlines and self._deadlines[0][0].done():
            self._deadlines.popleft()
        return bool(self._deadlines) and time.monotonic() > self._deadlines[0][1]

    def _in_memory(self, name: str) -> HostKV | None:
        return self.host.get(name) or self._unwritten.get(name)

    def _has(self, name: str) -> bool:
        """In the order in which a name passes through them, so that none is missed on its way."""
        places = self._copying, self.host, self._unwritten, self.folder or ()
        return any(name in place for place in places)

    def _read(self, names: list[str], states: dict[str, HostKV]) -> None:
        assert self.folder is not None
        for name in names:  # Past a damaged file too, so that one request mends them all.
            if state := self.folder.read(name):
                states[name] = state
                self.host.add(name, state.size, state)

    def _receive(self, names: list[str], new: list[int], result: Future[HostKV]) -> None:
        if not result.cancelled() and result.exception() is None:
            pages, window = result.result()
            # Copies, or one page would keep all that were read with it.
            states = [*(HostKV([page.copy()]) for page in pages), HostKV(window=window)]
            self._store(names, {names[p]: state for p, state in zip(new, states, strict=False)})
        with self._copied:
            self._copying.difference_update(names[place] for place in new)
            self._copied.notify_all()

    def _store(self, names: list[str], new: dict[str, HostKV]) -> None:
        """Last name first, since a page is useless without those before it and so must go first."""
        for name in names:  # So that the new ones do not push these out.
            self.host.touch(name)
        for name in reversed(names):
            if state := new.get(name):
                self.host.add(name, state.size, state)
                if self._unwritten.add(name, state.size, state) and self.folder:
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
            if state := self._in_memory(name):
                if not is_there:
                    folder.write(name, state)
                self._unwritten.remove(name)


def _page_name(key: bytes) -> str:
    return f"{key.hex()}.page"


@functools.cache
def _warn_of_a_slow_disk() -> None:
    logger.warning("the disk of kv_offloading_dir cannot keep up, so some of the cache is left out")
