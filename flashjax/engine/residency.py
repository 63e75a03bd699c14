"""A request's stay in the cache: the prefix that it starts from, and what it leaves for others.

A hit needs pages and windows. Windows are large, so they are kept only at the borders from which a
later request is likely to go on: the last one before a prompt's final token (a thinking chat is
rendered anew from there), the last one of a reply, and where a request left a cached prefix that
had none (a shared system prompt).
"""

import dataclasses
from typing import NamedTuple

from flashjax.cache.prefix import PagePool, SnapshotPool
from flashjax.engine.replay import Hit, Replay, Route
from flashjax.engine.request import Request


class WindowCopy(NamedTuple):
    """Between a slot's rings and a snapshot of the window that ends at `border`."""

    slot: int
    border: int
    entry: int
    saves: bool
    rank: int = 0


class TableRow(NamedTuple):
    slot: int
    pages: list[int]
    rank: int = 0


@dataclasses.dataclass
class _Stay:
    published: int  # Pages.
    planned: list[int]  # Borders still to be saved, ascending.
    exact_from: int


class Residency:
    def __init__(self, replay: Replay, block_size: int, pages: int, snapshots: int) -> None:
        """With no snapshots, nothing is cached."""
        self._replay, self._block_size, self._sizes = replay, block_size, (pages, snapshots)
        self.clear()

    def clear(self) -> None:
        self.pages, self._snapshots = PagePool(self._sizes[0]), SnapshotPool(self._sizes[1])
        self._stays: dict[Request, _Stay] = {}
        self._pending: list[WindowCopy | TableRow] = []

    def drain(self) -> list[WindowCopy | TableRow]:
        """What the device must do before the next step, in this order."""
        pending, self._pending = self._pending, []
        return pending

    def cached_pages(self, request: Request) -> list[int]:
        """Never the final token's, which has to run for its logits."""
        last = (len(request.token_ids) - 1) // self._block_size if self._sizes[1] else 0
        return self.pages.find(request.keys_of_pages(0, last, self._block_size))

    def admit(self, request: Request, pages: int) -> bool:
        """Give a request that has a slot this many pages, cached where possible, and its route."""
        block, length = self._block_size, len(request.token_ids)
        caches = bool(self._sizes[1]) and not request.is_inspected
        runs_whole = request.is_inspected or bool(request.positions_to_score(length))
        found = [] if runs_whole else self.cached_pages(request)
        if (taken := self.pages.take(pages - len(found), found)) is None:
            return False
        request.pages, hit = taken, self._resume(request, found)
        borders = {hit.pages_end, (length - 1) // block * block} if caches else set()
        planned = sorted(border for border in borders if border > hit.windows_end)
        exact_from = min(planned, default=length)
        request.begin(Route() if runs_whole else self._replay.route(length, exact_from, hit))
        if caches:
            self._stays[request] = _Stay(len(found), planned, exact_from)
            self.record(request)
        return True

    def record(self, request: Request) -> None:
        """After a step: publish the pages that it filled, and save the borders that it reached."""
        if (stay := self._stays.get(request)) is None:
            return
        filled = request.computed // self._block_size
        for key in request.keys_of_pages(stay.published, filled, self._block_size):
            self.pages.publish(request.pages[stay.published], key)
            stay.published += 1
        while stay.planned and stay.planned[0] <= request.computed:
            self._save(request, stay.planned.pop(0))
        # A ring keeps a border's window for one page more.
        request.pause_at = stay.planned[0] + self._block_size if stay.planned else None

    def release(self, request: Request) -> None:
        border = request.computed // self._block_size * self._block_size
        if (stay := self._stays.pop(request, None)) and border >= stay.exact_from:
            self._save(request, border)
        self.pages.release(request.pages)

    def _resume(self, request: Request, found: list[int]) -> Hit:
        if found:
            self._pending.append(TableRow(request.slot, found))
        pages_end = len(found) * self._block_size
        for count in range(len(found), 0, -1):
            if (key := request.page_keys[count - 1]) in self._snapshots:
                snapshot, border = self._snapshots.use(key), count * self._block_size
                self._pending.append(WindowCopy(request.slot, border, snapshot.entry, saves=False))
                return Hit(pages_end, border, snapshot.decoder_start)
        return Hit(pages_end)

    def _save(self, request: Request, border: int) -> None:
        if (key := request.page_keys[border // self._block_size - 1]) not in self._snapshots:
            snapshot = self._snapshots.add(key, min(request.route.decoder_start, border))
            self._pending.append(WindowCopy(request.slot, border, snapshot.entry, saves=True))
