"""Each request's pages and slot in the KV cache, and prefix caching.

A hit needs pages and windows. Windows are large, so they are kept only at the page boundaries from
which a later request is likely to go on: the last one before a prompt's final token (a thinking
chat is rendered anew from there), the last one of a reply, and where a request left a cached prefix
that had none (a shared system prompt). The same KV may also come from, and go to, the host.
"""

import bisect
import dataclasses
import itertools
import math
import sys
from collections.abc import Sequence
from concurrent.futures import Future

from flashjax.cache.allocator import Allocator
from flashjax.cache.offload.manager import Offload
from flashjax.cache.pools import PagePool, SnapshotPool
from flashjax.cache.replay import PrefixHit, Replay, ReplayPlan
from flashjax.cache.serialization import HostKV
from flashjax.engine.prefix_hash import extend_page_hashes
from flashjax.engine.request import Request
from flashjax.engine.step import (
    CacheHit,
    CacheOp,
    CopyFromHost,
    CopySnapshot,
    CopyToHost,
    SetPageTable,
)
from flashjax.planning.limits import SchedulerConfig

_OP_IDS = itertools.count()


@dataclasses.dataclass
class Allocation:
    """A request's place in the KV cache. Only the first two fields outlive a preemption."""

    page_hashes: list[bytes]
    is_exported: bool = False
    awaits: tuple[Request, int] | None = None  # Who computes its prefix, and up to where.
    awaited_at: int = 0  # The next position at which another request awaits it.
    is_sent: bool = False  # Whether the runner has it.
    slot: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)  # Its row of the block table.
    hit: PrefixHit = dataclasses.field(default_factory=PrefixHit)
    replay_plan: ReplayPlan = dataclasses.field(default_factory=ReplayPlan)
    pause_at: int = sys.maxsize  # No step may run past this position.
    caches: bool = False  # Whether later requests may reuse what it computes.
    num_cached_pages: int = 0
    boundaries_to_save: list[int] = dataclasses.field(default_factory=list)  # Ascending.
    exact_from: int = 0  # Its windows are right from this position on.


class KVCacheManager:
    """Owns one rank's pages, slots and window snapshots, by number. Its scheduler calls it.

    It touches no array, but queues cache operations for the model runner. With no snapshots,
    prefix caching is off. `copy_futures` keeps, by operation id, who waits for each `CopyToHost`
    that the runner has not begun.
    """

    def __init__(
        self,
        limits: SchedulerConfig,
        replay: Replay,
        rank: int,
        offload: Offload | None,
        copy_futures: dict[int, Future[HostKV]],
    ) -> None:
        self._limits, self.block_size, self.replay = limits, limits.block_size, replay
        self._rank, self._offload, self._copy_futures = rank, offload, copy_futures
        # No more run than the budget has a token for.
        self.slots = Allocator(min(limits.max_num_seqs, limits.max_num_batched_tokens))
        self.allocations: dict[int, Allocation] = {}  # By request id, from `add` to its end.
        self.clear()

    def clear(self) -> None:
        """Empty the prefix cache. No request may hold pages."""
        self.pages = PagePool(self._limits.num_pages)
        self._snapshots = SnapshotPool(self._limits.num_snapshots)
        self._ops: list[CacheOp] = []
        while self._copy_futures:
            self._copy_futures.popitem()[1].cancel()

    def add(self, request: Request) -> None:
        self.allocations[request.id] = Allocation(list(request.prompt_page_hashes))

    def take_cache_ops(self) -> list[CacheOp]:
        """What the device must do before the next step, in this order."""
        ops, self._ops = self._ops, []
        return ops

    def num_cached_tokens(self, request: Request) -> int:
        """Of a request that has not been added, in pages on the device."""
        hashes = self.reusable_hashes(request, list(request.prompt_page_hashes))
        return len(self.pages.find(hashes)) * self.block_size

    def admit(self, request: Request) -> ReplayPlan | None:
        """Give a request a slot and pages, cached where possible. None means not yet.

        It gets pages for its whole prompt at once, so that no prefill stalls half-way.
        """
        if not self.slots.available:
            return None
        own, block, length = self.allocations[request.id], self.block_size, len(request.token_ids)
        reuses = not request.skip_prefix_cache
        hashes, found, new = self._pages_needed(request)
        if not self.pages.has_room(new, found):
            return None
        if (kv := self._from_host(request, hashes, len(found)) if reuses else HostKV()) is None:
            return None
        taken = self.pages.take(new, found)
        assert taken is not None  # Room was checked first, so that no disk is read in vain.
        own.pages, (own.slot,) = taken, self.slots.take(1)
        own.hit = hit = self._resume(own, hashes, len(found), kv, length)
        if self._offload and not request.kv_import:
            key = hashes[hit.windows_end // block - 1] if hit.windows_end else None
            self._offload.claim(request, kv, key)
            if key and kv.window:
                self._snapshot(own, hit.windows_end, hit.decoder_start)
        own.caches = bool(self._limits.num_snapshots) and not request.capture
        ends = {hit.pages_end // block * block, (length - 1) // block * block} if own.caches else ()
        own.boundaries_to_save = sorted(end for end in ends if end > hit.windows_end)
        own.num_cached_pages, own.exact_from = len(found), min(own.boundaries_to_save or [length])
        if reuses:
            own.replay_plan = self.replay.plan(length, own.exact_from, hit)
        if request.num_cached_tokens is None:
            start, remote = own.replay_plan.start, request.kv_import
            local = min(start, len(found) * block)
            request.num_cached_tokens = remote.num_cached_tokens if remote else start
            request.cache_hit = CacheHit(local, start - local)
        return own.replay_plan

    def has_pages_for(self, request: Request, preempted: Sequence[Request] = ()) -> bool:
        """Whether a waiting request would get its pages, once these running ones had left."""
        _, found, new = self._pages_needed(request)
        # From the end, where a request's pages are its own.
        held = (page for each in preempted for page in reversed(self.allocations[each.id].pages))
        return self.pages.has_room(new, found, held)

    def plan_for_windows_at(self, request: Request, boundary: int) -> ReplayPlan:
        """The replay plan that a running request needs if its windows are to be saved there."""
        own = self.allocations[request.id]
        if boundary >= own.exact_from or own.replay_plan == ReplayPlan():
            return own.replay_plan
        return self.replay.plan(len(request.token_ids), boundary, own.hit)

    def save_windows_at(self, request: Request, boundary: int) -> None:
        """Add a boundary that it has yet to reach. Only until it is sent may its plan change."""
        own = self.allocations[request.id]
        own.replay_plan = self.plan_for_windows_at(request, boundary)
        own.exact_from = min(own.exact_from, boundary)
        if boundary not in own.boundaries_to_save:
            bisect.insort(own.boundaries_to_save, boundary)
            own.pause_at = min(own.pause_at, boundary + self.block_size)

    def extend(self, request: Request, num_tokens: int) -> bool:
        """Give a running request the pages for this many tokens, if there are enough."""
        pages = self.allocations[request.id].pages
        if (needed := math.ceil(num_tokens / self.block_size) - len(pages)) <= 0:
            return True
        pages += (new := self.pages.take(needed)) or ()
        return new is not None

    def cache_computed(self, request: Request) -> None:
        """Cache the pages that a request has filled, and save the windows that it has reached."""
        own, computed = self.allocations[request.id], request.num_computed_tokens
        end, block = request.prompt_length - 1, self.block_size
        if request.kv_export and not own.is_exported and computed >= end:
            pages, own.is_exported = own.pages[: math.ceil(end / block)], True
            self._copy_to_host(own, pages, end, own.replay_plan.decoder_start, request.kv_export)
        if not own.caches:
            return
        hashes = extend_page_hashes(own.page_hashes, request, filled := computed // block, block)
        for index in range(own.num_cached_pages, filled):
            self.pages.cache_page(own.pages[index], hashes[index])
            own.num_cached_pages += 1
        boundaries = own.boundaries_to_save
        while boundaries and boundaries[0] <= computed:
            self._save(own, boundaries.pop(0))
        # A ring keeps a boundary's window for one page more.
        own.pause_at = boundaries[0] + block if boundaries else sys.maxsize

    def release(self, request: Request) -> None:
        """Take back a running request's slot and pages. Its cached pages stay until evicted."""
        own = self.allocations[request.id]
        boundary = request.num_computed_tokens // self.block_size * self.block_size
        caches = own.caches and boundary <= own.num_cached_pages * self.block_size
        if caches and boundary >= own.exact_from:
            self._save(own, boundary)
        elif caches and boundary:
            self._offload_prefix(own, boundary, with_window=False)
        self.pages.release(own.pages)
        self.slots.release([own.slot])
        self.allocations[request.id] = Allocation(own.page_hashes, own.is_exported)

    def reusable_hashes(self, request: Request, known: list[bytes]) -> list[bytes]:
        """Never the final token's page, which has to run for its logits."""
        block = self.block_size
        count = (len(request.token_ids) - 1) // block if self._limits.num_snapshots else 0
        return extend_page_hashes(known, request, count, block)[:count]

    def _pages_needed(self, request: Request) -> tuple[list[bytes], list[int], int]:
        """A waiting request's reusable hashes, its cached pages, and how many more it needs."""
        hashes = self.reusable_hashes(request, self.allocations[request.id].page_hashes)
        found = [] if request.skip_prefix_cache else self.pages.find(hashes)
        return hashes, found, math.ceil(len(request.token_ids) / self.block_size) - len(found)

    def _from_host(self, request: Request, hashes: list[bytes], held: int) -> HostKV | None:
        """What follows the pages that the device holds, or None while a disk is being read."""
        if request.kv_import:
            pages, window = request.kv_import.kv
            return HostKV(pages[held:], window)
        if self._offload:
            return self._offload.find(request, hashes, held, self._snapshots)
        return HostKV()

    def _resume(
        self, own: Allocation, hashes: list[bytes], held: int, kv: HostKV, length: int
    ) -> PrefixHit:
        filled, place = own.pages[: held + len(kv.pages)], (self._rank, own.slot)
        if filled:
            self._ops.append(SetPageTable(*place, filled))
        if kv.pages or kv.window:
            self._ops.append(CopyFromHost(*place, filled[held:], kv))
        pages_end = min(len(filled) * self.block_size, length - 1)
        if kv.window:
            return PrefixHit(pages_end, kv.window.end, kv.window.decoder_start)
        for count in range(min(len(hashes), len(filled)), 0, -1):
            if (key := hashes[count - 1]) in self._snapshots:
                snapshot, boundary = self._snapshots.use(key), count * self.block_size
                self._ops.append(CopySnapshot(*place, boundary, snapshot.entry, saves=False))
                return PrefixHit(pages_end, boundary, snapshot.decoder_start)
        return PrefixHit(pages_end)

    def _save(self, own: Allocation, boundary: int) -> None:
        self._snapshot(own, boundary, min(own.replay_plan.decoder_start, boundary))
        self._offload_prefix(own, boundary, with_window=True)

    def _snapshot(self, own: Allocation, boundary: int, decoder_start: int) -> None:
        if (key := own.page_hashes[boundary // self.block_size - 1]) not in self._snapshots:
            entry = self._snapshots.add(key, decoder_start).entry
            self._ops.append(CopySnapshot(self._rank, own.slot, boundary, entry, saves=True))

    def _offload_prefix(self, own: Allocation, boundary: int, with_window: bool) -> None:
        count = boundary // self.block_size
        if self._offload and (wanted := self._offload.keep(own.page_hashes[:count], with_window)):
            pages = [own.pages[index] for index in wanted.pages]
            end, start = boundary if wanted.window else None, own.replay_plan.decoder_start
            self._copy_to_host(own, pages, end, min(start, boundary), wanted.result)

    def _copy_to_host(
        self, own: Allocation, pages: list[int], end: int | None, start: int, result: Future[HostKV]
    ) -> None:
        self._copy_futures[op_id := next(_OP_IDS)] = result
        self._ops.append(CopyToHost(self._rank, own.slot, pages, end, start, op_id))
