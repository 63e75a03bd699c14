"""A request's stay in the cache: the prefix that it starts from, and what it leaves for others.

A hit needs pages and windows. Windows are large, so they are kept only at the borders from which a
later request is likely to go on: the last one before a prompt's final token (a thinking chat is
rendered anew from there), the last one of a reply, and where a request left a cached prefix that
had none (a shared system prompt). The same state may also come from, and go to, the host.
"""

import dataclasses
import math

from flashjax.cache.offload.manager import Offload
from flashjax.cache.pools import PagePool, SnapshotPool
from flashjax.cache.replay import PrefixHit, Replay, ReplayPlan
from flashjax.cache.serialization import HostKV
from flashjax.engine.request import Request
from flashjax.engine.step import CacheOp, CopyFromHost, CopySnapshot, CopyToHost, SetPageTable


@dataclasses.dataclass
class _Allocation:
    published: int  # Pages.
    planned: list[int]  # Borders still to be saved, ascending.
    exact_from: int


class KVCacheManager:
    def __init__(
        self,
        replay: Replay,
        block_size: int,
        pages: int,
        snapshots: int,
        offload: Offload | None = None,
    ) -> None:
        """With no snapshots, nothing is cached."""
        self._replay, self._block_size, self._sizes = replay, block_size, (pages, snapshots)
        self._offload = offload
        self._pending: list[CacheOp] = []
        self.clear()

    def clear(self) -> None:
        self.pages, self._snapshots = PagePool(self._sizes[0]), SnapshotPool(self._sizes[1])
        self._stays: dict[Request, _Allocation] = {}
        for copy in self.drain():
            if isinstance(copy, CopyToHost) and copy.result:
                copy.result.cancel()

    def drain(self) -> list[CacheOp]:
        """What the device must do before the next step, in this order."""
        pending, self._pending = self._pending, []
        return pending

    def cached_pages(self, request: Request) -> list[int]:
        return self.pages.find(self._reusable_keys(request))

    def admit(self, request: Request, pages: int) -> bool:
        """Give a request that has a slot this many pages, cached where possible, and its route."""
        block, length = self._block_size, len(request.token_ids)
        caches = bool(self._sizes[1]) and not request.is_inspected
        found = [] if request.runs_whole else self.cached_pages(request)
        if not self.pages.has_room(pages - len(found), found):
            return False
        state = HostKV() if request.runs_whole else self._from_host(request, len(found))
        if state is None:
            return False
        taken = self.pages.take(pages - len(found), found)
        assert taken is not None  # Room was checked first, so that no disk is read in vain.
        request.pages = taken
        hit = self._resume(request, len(found), state)
        if self._offload and not request.incoming:
            key = request.page_hashes[hit.windows_end // block - 1] if hit.windows_end else None
            self._offload.claim(request, state, key)
            if key and state.window:
                self._snapshot(request, hit.windows_end, hit.decoder_start)
        borders = {hit.pages_end // block * block, (length - 1) // block * block} if caches else ()
        planned = sorted(border for border in borders if border > hit.windows_end)
        exact_from = min(planned, default=length)
        route = ReplayPlan() if request.runs_whole else self._replay.route(length, exact_from, hit)
        request.begin(route)
        if caches:
            self._stays[request] = _Allocation(len(found), planned, exact_from)
            self.record(request)
        return True

    def record(self, request: Request) -> None:
        """After a step: publish the pages that it filled, and save the borders that it reached."""
        if request.outgoing and request.computed >= (end := request.prompt_length - 1):
            pages = request.pages[: math.ceil(end / self._block_size)]
            start = request.route.decoder_start
            self._pending.append(CopyToHost(request.slot, pages, end, start, request.outgoing))
            request.outgoing = None
        if (stay := self._stays.get(request)) is None:
            return
        filled = request.computed // self._block_size
        for key in request.keys_of_pages(stay.published, filled, self._block_size):
            self.pages.cache_page(request.pages[stay.published], key)
            stay.published += 1
        while stay.planned and stay.planned[0] <= request.computed:
            self._save(request, stay.planned.pop(0))
        # A ring keeps a border's window for one page more.
        request.pause_at = stay.planned[0] + self._block_size if stay.planned else None

    def release(self, request: Request) -> None:
        border = request.computed // self._block_size * self._block_size
        if (stay := self._stays.pop(request, None)) and border >= stay.exact_from:
            self._save(request, border)
        elif stay and border:
            self._to_host(request, border, with_window=False)
        self.pages.release(request.pages)

    def _reusable_keys(self, request: Request) -> list[bytes]:
        """Never the final token's page, which has to run for its logits."""
        last = (len(request.token_ids) - 1) // self._block_size if self._sizes[1] else 0
        return request.keys_of_pages(0, last, self._block_size)

    def _from_host(self, request: Request, held: int) -> HostKV | None:
        """What follows the pages that the device holds, or None while a disk is being read."""
        if request.incoming:
            pages, window = request.incoming.state
            return HostKV(pages[held:], window)
        if self._offload:
            return self._offload.find(request, self._reusable_keys(request), held, self._snapshots)
        return HostKV()

    def _resume(self, request: Request, held: int, state: HostKV) -> PrefixHit:
        filled = request.pages[: held + len(state.pages)]
        if filled:
            self._pending.append(SetPageTable(request.slot, filled))
        if state.pages or state.window:
            self._pending.append(CopyFromHost(request.slot, filled[held:], state))
        pages_end = min(len(filled) * self._block_size, len(request.token_ids) - 1)
        if state.window:
            return PrefixHit(pages_end, state.window.end, state.window.decoder_start)
        keys = self._reusable_keys(request)[: len(filled)]
        for count in range(len(keys), 0, -1):
            if (key := keys[count - 1]) in self._snapshots:
                snapshot, border = self._snapshots.use(key), count * self._block_size
                self._pending.append(
                    CopySnapshot(request.slot, border, snapshot.entry, saves=False)
                )
                return PrefixHit(pages_end, border, snapshot.decoder_start)
        return PrefixHit(pages_end)

    def _save(self, request: Request, border: int) -> None:
        self._snapshot(request, border, min(request.route.decoder_start, border))
        self._to_host(request, border, with_window=True)

    def _snapshot(self, request: Request, border: int, decoder_start: int) -> None:
        if (key := request.page_hashes[border // self._block_size - 1]) not in self._snapshots:
            snapshot = self._snapshots.add(key, decoder_start)
            self._pending.append(CopySnapshot(request.slot, border, snapshot.entry, saves=True))

    def _to_host(self, request: Request, border: int, with_window: bool) -> None:
        count = border // self._block_size
        if self._offload and (
            wanted := self._offload.keep(request.page_hashes[:count], with_window)
        ):
            pages = [request.pages[place] for place in wanted.pages]
            end, start = border if wanted.window else None, min(request.route.decoder_start, border)
            self._pending.append(CopyToHost(request.slot, pages, end, start, wanted.result))
