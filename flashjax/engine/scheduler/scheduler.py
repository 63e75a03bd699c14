"""Which tokens each step runs.

There are no phases: under a budget of tokens, each request's computed tokens catch up with its
known ones. Requests are admitted in order of arrival and preempted in the reverse, so the oldest
always makes progress.
"""

import math
from collections import deque
from typing import NamedTuple

from flashjax.cache.allocator import Allocator
from flashjax.cache.pools import PagePool
from flashjax.engine.request import Request
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.step import CacheOp
from flashjax.planning.limits import SchedulerConfig

_OLDEST_PROMPT_SHARE = 0.25  # Of the budget that decoding leaves; shorter prompts get the rest.
_DRAFT_SHARE = 0.5  # Of that budget, when prompts want it too.


class ScheduledRequest(NamedTuple):
    """The positions of one request that a step runs. Those past its known tokens are drafts."""

    request: Request
    start: int
    end: int

    @property
    def samples(self) -> bool:
        known = len(self.request.token_ids)
        return self.end >= known and known < self.request.max_length


class Scheduler:
    def __init__(self, limits: SchedulerConfig, kv_cache: KVCacheManager) -> None:
        self.limits, self.kv_cache = limits, kv_cache
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # Oldest first.
        # No more run than the budget has a token for.
        self.slots = Allocator(min(limits.max_num_seqs, limits.max_num_batched_tokens))
        self.preemptions = 0

    @property
    def pages(self) -> PagePool:
        return self.kv_cache.pages

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self) -> list[ScheduledRequest]:
        self.retire()
        self._grow()
        self._admit()
        return self._share_budget()

    def drain(self) -> list[CacheOp]:
        return self.kv_cache.drain()

    def record(self, request: Request) -> None:
        self.kv_cache.record(request)

    def retire(self) -> None:
        """Free what finished and cancelled requests hold."""
        for request in [request for request in self.running if request.finish_reason]:
            self._evict(request)
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()

    def preempt(self) -> None:
        """Send the youngest request back to the head of the queue, to be computed again."""
        request = self.running[-1]
        self._evict(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def restart(self) -> None:
        """Forget everything that has been computed."""
        while self.running:
            self.preempt()
        self.kv_cache.clear()

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.kv_cache.release(request)
        self.slots.release([request.slot])
        request.pages, request.slot, request.computed = [], -1, 0

    def _pages_for(self, length: int) -> int:
        return math.ceil(length / self.limits.block_size)

    def _extend(self, request: Request, length: int) -> bool:
        """Give a request the pages for this many tokens, if there are enough."""
        pages = self.pages.take(max(self._pages_for(length) - len(request.pages), 0))
        request.pages += pages or ()
        return pages is not None

    def _grow(self) -> None:
        served = 0
        while served < len(self.running):
            request = self.running[served]
            if self._extend(request, len(request.token_ids)):
                served += 1
            else:
                self.preempt()

    def _admit(self) -> None:
        """A request gets pages for its whole prompt at once, so no prefill stalls half-way."""
        while self.waiting and self.slots.available:
            request = self.waiting[0]
            if not request.finish_reason:
                (request.slot,) = self.slots.take(1)
                if not self.kv_cache.admit(request, self._pages_for(len(request.token_ids))):
                    self.slots.release([request.slot])
                    return
                self.running.append(request)
            self.waiting.popleft()

    def _share_budget(self) -> list[ScheduledRequest]:
        """Decoding first, then drafts; a share for the oldest prompt; then the shortest prompts."""
        budget = self.limits.max_num_batched_tokens
        longest_chunk = self.limits.long_prefill_token_threshold or budget
        decoding = [request for request in self.running if request.uncomputed == 1]
        prompts = [request for request in self.running if request.uncomputed > 1]
        granted = dict.fromkeys(self.running, 0) | dict.fromkeys(decoding, 1)
        budget -= len(decoding)

        for_drafts = int(budget * _DRAFT_SHARE) if prompts else budget
        for request in decoding:
            drafts = min(len(request.drafts.tokens), for_drafts)
            if drafts and self._extend(request, len(request.token_ids) + drafts):
                granted[request] += drafts
                budget, for_drafts = budget - drafts, for_drafts - drafts

        def grant(request: Request, most: int) -> int:
            tokens = min(min(request.runnable, longest_chunk) - granted[request], most)
            granted[request] += tokens
            return tokens

        if prompts:
            budget -= grant(prompts[0], math.ceil(budget * _OLDEST_PROMPT_SHARE))
        for request in sorted(prompts, key=lambda request: request.uncomputed):
            budget -= grant(request, budget)
        return [
            ScheduledRequest(r, r.computed, r.computed + tokens)
            for r, tokens in granted.items()
            if tokens
        ]
