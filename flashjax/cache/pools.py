"""Pages and window snapshots that outlive their request, found again by the hash of a prefix."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from flashjax.cache.allocator import Allocator


class PagePool:
    """Pages shared by reference count. A published page that nobody holds is kept until its room
    is needed, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._empty = Allocator(capacity)
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self._empty.available + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest published run of these keys."""
        return [self._page_of[key] for key in itertools.takewhile(self._page_of.__contains__, keys)]

    def has_room(self, count: int, shared: list[int]) -> bool:
        return count + sum(page in self._idle for page in shared) <= self.available

    def take(self, count: int, shared: list[int] | None = None) -> list[int] | None:
        """Hold the `shared` pages and `count` new ones, or nothing if there is no room."""
        shared = shared or []
        if not self.has_room(count, shared):
            return None
        for page in shared:
            self._idle.pop(page, None)
        while self._empty.available < count:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
            self._empty.release([page])
        pages = shared + self._empty.take(count)
        self._holders.update(pages)
        return pages

    def cache_page(self, page: int, key: bytes) -> None:
        if key not in self._page_of:  # Otherwise another request computed the same page first.
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A page is useless without those before it, so it goes first.
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._empty.release([page])


class Snapshot(NamedTuple):
    """Every window of a sequence, as it stood at a page border."""

    entry: int  # In the arrays on the device.
    decoder_start: int  # The decoder's windows hold nothing from before this position.


class SnapshotPool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_key: OrderedDict[bytes, Snapshot] = OrderedDict()

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def use(self, key: bytes) -> Snapshot:
        self._by_key.move_to_end(key)
        return self._by_key[key]

    def add(self, key: bytes, decoder_start: int) -> Snapshot:
        """Make room for a new one, in place of the least recently used."""
        full = len(self._by_key) == self._capacity
        entry = self._by_key.popitem(last=False)[1].entry if full else len(self._by_key)
        self._by_key[key] = Snapshot(entry, decoder_start)
        return self._by_key[key]
