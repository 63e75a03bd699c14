"""Which tokens each step runs.

There are no phases: under a budget of tokens, each request's computed tokens catch up with its
known ones. Requests are admitted in order of arrival and preempted in the reverse, so the oldest
always makes progress.
"""

import math
from collections import deque
from typing import NamedTuple

from flashjax.cache.allocator import Allocator
from flashjax.engine.request import Request

_OLDEST_PROMPT_SHARE = 0.25  # Of the budget that decoding leaves; shorter prompts get the rest.


class Limits(NamedTuple):
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    long_prefill_token_threshold: int
    block_size: int
    num_pages: int


class Chunk(NamedTuple):
    """The positions of one request that a step runs."""

    request: Request
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.request.token_ids) < self.request.max_length


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # Oldest first.
        self.pages = Allocator(limits.num_pages)
        # No more run than the budget has a token for.
        self.slots = Allocator(min(limits.max_num_seqs, limits.max_num_batched_tokens))
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def schedule(self) -> list[Chunk]:
        self.retire()
        self._grow()
        self._admit()
        return self._share_budget()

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

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)
        self.slots.release([request.slot])
        request.pages, request.slot, request.computed = [], -1, 0

    def _missing_pages(self, request: Request) -> int:
        return math.ceil(len(request.token_ids) / self.limits.block_size) - len(request.pages)

    def _grow(self) -> None:
        served = 0
        while served < len(self.running):
            request = self.running[served]
            if (missing := self._missing_pages(request)) > self.pages.available:
                self.preempt()
            else:
                request.pages += self.pages.take(missing)
                served += 1

    def _admit(self) -> None:
        """A request gets pages for its whole prompt at once, so no prefill stalls half-way."""
        while self.waiting and self.slots.available:
            request = self.waiting[0]
            if not request.finish_reason:
                if (missing := self._missing_pages(request)) > self.pages.available:
                    return
                request.pages, (request.slot,) = self.pages.take(missing), self.slots.take(1)
                self.running.append(request)
            self.waiting.popleft()

    def _share_budget(self) -> list[Chunk]:
        """Decoding first; then a share for the oldest prompt; then the shortest prompts."""
        budget = self.limits.max_num_batched_tokens
        longest_chunk = self.limits.long_prefill_token_threshold or budget
        granted = dict.fromkeys(self.running, 0)

        def grant(request: Request, most: int) -> int:
            tokens = min(min(request.uncomputed, longest_chunk) - granted[request], most)
            granted[request] += tokens
            return tokens

        prompts = [request for request in self.running if request.uncomputed > 1]
        budget -= sum(grant(request, 1) for request in self.running if request.uncomputed == 1)
        if prompts:
            budget -= grant(prompts[0], math.ceil(budget * _OLDEST_PROMPT_SHARE))
        for request in sorted(prompts, key=lambda request: request.uncomputed):
            budget -= grant(request, budget)
        return [
            Chunk(r, r.computed, r.computed + tokens) for r, tokens in granted.items() if tokens
        ]
