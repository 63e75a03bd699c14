"""Continuous batching with chunked prefill and preemption, for one data-parallel rank.

There are no phases: under a token budget, each request's computed tokens catch up with its known
ones. Requests are admitted by priority and then arrival, but for those that wait for a shared
prefix. They are preempted in the reverse order, so the first always makes progress.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from flashjax.completion import FinishReason
from flashjax.engine.request import Request
from flashjax.engine.scheduler import priority
from flashjax.engine.scheduler.decode_slots import DecodeSlots
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.shared_prefill import must_wait
from flashjax.engine.step import (
    NO_TOKEN,
    NewPages,
    NewRequest,
    RequestOutput,
    RunnerOutput,
    ScheduledRequest,
    SchedulerOutput,
)
from flashjax.errors import FlashjaxError
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.log import logger

_OLDEST_PROMPT_SHARE = 0.25  # Of the budget that decoding leaves; shorter prompts get the rest.
_DRAFT_SHARE = 0.5  # Of that budget, when prompts want it too.


class SchedulerStats(NamedTuple):
    num_running: int
    num_waiting: int
    num_preemptions: int  # Since the engine started.
    num_pages: int
    num_used_pages: int  # Cached pages that no request holds do not count.
    num_used_slots: int


class Scheduler:
    """Owns a rank's queues and its requests' status. It runs under the engine's lock."""

    def __init__(
        self, limits: SchedulerConfig, kv_cache: KVCacheManager, decoding: DecodeSlots
    ) -> None:
        self.limits, self.kv_cache, self._decoding = limits, kv_cache, decoding
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # By priority, and then oldest first.
        self.prefilling: dict[Request, None] = {}  # Those of them with chunks left to schedule.
        self._num_preemptions = 0
        self._finished: list[Request] = []
        self._released_ids: list[int] = []
        self._new_pages: list[NewPages] = []

    def add(self, request: Request) -> None:
        self.kv_cache.add(request)
        priority.put_behind_equals(self.waiting, request)

    def grow(self, request: Request, num_tokens: int, preempts: bool) -> None:
        """Give a decoding request pages. If it `preempts`, the last running requests give theirs.

        The last itself sits out a step if its latest tokens are unread, or it would lose them.
        """
        own = self.kv_cache.allocations[request.id]
        held, index = len(own.pages), self.slot_index(request)
        while not self.kv_cache.extend(request, num_tokens):
            sits_out = request is self.running[-1] and self._decoding.ahead[index]
            if not preempts or sits_out or self.preempt() is request:
                return
        if len(own.pages) > held:
            self._new_pages.append(NewPages(index, held, own.pages[held:]))
            self._decoding.set_pages(index, len(own.pages))

    def admit(self) -> bool:
        """Requests that wait for a shared prefix are passed over, and slots are left for them.

        It says whether it has preempted any request.
        """
        kv_cache, waiting, passed, before = self.kv_cache, self.waiting, 0, self._num_preemptions
        while passed < len(waiting):
            if must_wait(kv_cache, request := waiting[passed], self.prefilling, waiting):
                if (passed := passed + 1) > kv_cache.slots.available:
                    break
                continue
            if passed == kv_cache.slots.available or not (plan := kv_cache.admit(request)):
                if not priority.may_preempt(kv_cache, request, self.running, passed):
                    break
                self.preempt()
                continue
            del waiting[passed]
            priority.put_behind_equals(self.running, request)
            self.prefilling[request] = None
            request.num_computed_tokens, request.kv_import = plan.start, None
            kv_cache.cache_computed(request)
        return self._num_preemptions > before

    def room_for_drafts(self, num_decoding: int) -> int:
        left = self.limits.max_num_batched_tokens - num_decoding
        return int(left * _DRAFT_SHARE) if self.prefilling else left

    def schedule(self, decode_rows: int) -> SchedulerOutput:
        """Chunks of prompts, for the budget that decoding leaves."""
        granted = self._share_budget(self.limits.max_num_batched_tokens - decode_rows)
        new = [self._new_request(r) for r in granted if not self.kv_cache.allocations[r.id].is_sent]
        scheduled = [self._scheduled_request(*each) for each in granted.items()]
        return self.take_cache_ops()._replace(new_requests=new, scheduled=scheduled)

    def advance(self, request: Request, chunk: ScheduledRequest) -> None:
        """A chunk counts as computed once it is scheduled, since steps run in order."""
        request.num_computed_tokens = chunk.end
        self.kv_cache.cache_computed(request)
        if not request.num_uncomputed_tokens:
            del self.prefilling[request]
        if chunk.samples:
            pages = self.kv_cache.allocations[request.id].pages
            self._decoding.add(request, self.slot_index(request), len(pages))

    def take_cache_ops(self) -> SchedulerOutput:
        """A step with no tokens: what the runner has yet to release, to copy and to note."""
        released, self._released_ids = self._released_ids, []
        pages, self._new_pages = self._new_pages, []
        return SchedulerOutput((), (), released, self.kv_cache.take_cache_ops(), pages)

    def slot_index(self, request: Request) -> int:
        return request.rank * self.limits.max_num_seqs + self.kv_cache.allocations[request.id].slot

    def update(
        self,
        request: Request,
        sampled: Sequence[int],
        drafted: int,
        output: RunnerOutput,
        chunk: ScheduledRequest | None,
    ) -> RequestOutput:
        """Take in one request's results. Tokens that follow the end of the reply are dropped."""
        key, known = request.id, len(request.token_ids)
        request.num_scored_tokens += len(scores := output.prompt_logprobs.get(key, ()))
        for token in sampled:
            if not request.finish_reason:
                request.num_computed_tokens = len(request.token_ids)
                self._append(request, token)
        if chunk and not chunk.samples and chunk.end == known:
            self.finish(request, "length")
        self.kv_cache.cache_computed(request)

        kept = request.token_ids[known:]
        accepted = min(len(kept), max(len(sampled) - 1, 0))
        request.num_draft_tokens += drafted
        request.num_accepted_tokens += accepted
        return RequestOutput(
            *(key, request.rank, request.num_cached_tokens, kept),
            logprobs=output.logprobs.get(key, ())[: len(kept)],
            prompt_logprobs=scores,
            captured=output.captured.get(key),
            num_draft_tokens=drafted,
            num_accepted_tokens=accepted,
            finish_reason=request.finish_reason,
            error=request.error,
            cache_hit=request.cache_hit,
        )

    def finish(self, request: Request, reason: FinishReason) -> None:
        """It keeps its pages until `free_finished`."""
        if not request.finish_reason:
            request.finish_reason = reason
            request.grammar = None  # It is large, and the caller may keep the request for long.
            self._finished.append(request)

    def free_finished(self) -> list[Request]:
        finished, self._finished = self._finished, []
        running = set(self.running) if finished else ()
        if any(request not in running for request in finished):
            self.waiting = deque(request for request in self.waiting if not request.finish_reason)
        for request in finished:
            if request in running:
                self._evict(request)
            del self.kv_cache.allocations[request.id]
        return finished

    def preempt(self) -> Request:
        """Send the last running request back, ahead of its equals, to be computed again."""
        request = self.running[-1]
        self._evict(request)
        priority.put_before_equals(self.waiting, request)
        self._num_preemptions += 1
        return request

    def stats(self) -> SchedulerStats:
        pages, slots = self.kv_cache.pages, self.kv_cache.slots
        return SchedulerStats(
            *(len(self.running), len(self.waiting), self._num_preemptions),
            *(pages.capacity, pages.capacity - pages.available, slots.capacity - slots.available),
        )

    def _append(self, request: Request, token: int) -> None:
        if token == NO_TOKEN:
            return self._fail(request, FloatingPointError("the model's logits were not finite"))
        request.token_ids.output.append(token)
        if request.grammar:
            request.grammar.accept(token)
        if request.grammar and (failure := request.grammar.failure):
            self._fail(request, FlashjaxError(failure))
        elif token in request.end_tokens:
            self.finish(request, "stop")
        elif len(request.token_ids) >= request.max_length:
            self.finish(request, "length")

    def _fail(self, request: Request, error: Exception) -> None:
        logger.warning("a reply was aborted because %s", error)
        request.error = error
        self.finish(request, "abort")

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.prefilling.pop(request, None)
        self._decoding.remove(request, self.slot_index(request))
        if self.kv_cache.allocations[request.id].is_sent:
            self._released_ids.append(request.id)
        self.kv_cache.release(request)
        request.num_computed_tokens = 0

    def _share_budget(self, budget: int) -> dict[Request, int]:
        """A share for the most urgent and oldest prompt; then by priority, and shortest first."""
        longest_chunk = self.limits.long_prefill_token_threshold or budget
        granted = dict.fromkeys(self.prefilling, 0)

        def runnable(request: Request) -> int:
            end = min(len(request.token_ids), self.kv_cache.allocations[request.id].pause_at)
            return end - request.num_computed_tokens

        def grant(request: Request, most: int) -> int:
            tokens = min(min(runnable(request), longest_chunk) - granted[request], most)
            granted[request] += tokens
            return tokens

        def left(request: Request) -> int:
            """A prompt that others wait for is as short as the part that they need."""
            awaited = self.kv_cache.allocations[request.id].awaited_at - request.num_computed_tokens
            return min(runnable(request), awaited) if awaited > 0 else runnable(request)

        if granted:
            oldest = min(granted, key=priority.priority_of)
            budget -= grant(oldest, math.ceil(budget * _OLDEST_PROMPT_SHARE))
        for request in sorted(granted, key=lambda each: (each.priority, left(each))):
            budget -= grant(request, budget)
        return {request: tokens for request, tokens in granted.items() if tokens}

    def _new_request(self, request: Request) -> NewRequest:
        own = self.kv_cache.allocations[request.id]
        own.is_sent = True
        return NewRequest(
            *(request.id, request.rank, own.slot, request.prompt_token_ids),
            *(tuple(request.token_ids.output), request.params, request.seed, request.end_tokens),
            *(request.images, own.replay_plan, request.capture, request.max_length),
            pages=tuple(own.pages),
        )

    def _scheduled_request(self, request: Request, num_tokens: int) -> ScheduledRequest:
        start, known = request.num_computed_tokens, len(request.token_ids)
        end = start + num_tokens
        samples = end == known < request.max_length
        return ScheduledRequest(
            request.id, start, end, samples, request.positions_to_score(start, end)
        )
