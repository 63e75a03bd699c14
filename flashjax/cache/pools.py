"""The prefix cache: pages and window snapshots that outlive their request, by prefix hash."""

import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from flashjax.cache.allocator import Allocator


class PagePool:
    """One rank's pages, with reference counts: vLLM's block pool. The KV cache manager calls it.

    A cached page that no request holds is kept until it is evicted, least recently used first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._empty = Allocator(capacity)
        self._ref_counts: defaultdict[int, int] = defaultdict(int)
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self._empty.available + len(self._idle)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix of these hashes."""
        return [self._page_of[h] for h in itertools.takewhile(self._page_of.__contains__, hashes)]

    def has_room(self, count: int, shared: list[int], released: Iterable[int] = ()) -> bool:
        """`released` are references that would be given up first. Only those needed are read."""
        if (lacking := count + sum(page in self._idle for page in shared) - self.available) <= 0:
            return True
        kept, given_up = set(shared), Counter[int]()
        for page in released:
            given_up[page] += 1
            lacking -= given_up[page] == self._ref_counts[page] and page not in kept
            if not lacking:
                return True
        return False

    def take(self, count: int, shared: list[int] | None = None) -> list[int] | None:
        """Hold the `shared` pages and `count` new ones, or nothing if there is no room."""
        shared = shared or []
        if not self.has_room(count, shared):
            return None
        for page in shared:
            self._idle.pop(page, None)
        while self._empty.available < count:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
            self._empty.release([page])
        pages = shared + self._empty.take(count)
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def cache_page(self, page: int, page_hash: bytes) -> None:
        if page_hash not in self._page_of:  # Otherwise another request computed it first.
            self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A page is useless without those before it, so it goes first.
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._empty.release([page])


class Snapshot(NamedTuple):
    """Every window of a sequence, as it stood at a page boundary."""

    entry: int  # Its index in the snapshot arrays on the device.
    decoder_start: int  # The decoder's windows hold nothing from before this position.


class SnapshotPool:
    """One rank's window snapshots, by page hash. The KV cache manager calls it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_hash: OrderedDict[bytes, Snapshot] = OrderedDict()

    def __contains__(self, page_hash: object) -> bool:
        return page_hash in self._by_hash

    def use(self, page_hash: bytes) -> Snapshot:
        self._by_hash.move_to_end(page_hash)
        return self._by_hash[page_hash]

    def add(self, page_hash: bytes, decoder_start: int) -> Snapshot:
        """Allocate an entry. If the pool is full, the least recently used one is evicted."""
        full = len(self._by_hash) == self._capacity
        entry = self._by_hash.popitem(last=False)[1].entry if full else len(self._by_hash)
        self._by_hash[page_hash] = Snapshot(entry, decoder_start)
        return self._by_hash[page_hash]
