"""Continuous batching with chunked prefill and preemption, for one data-parallel rank.

There are no phases: under a token budget, each request's computed tokens catch up with its known
ones. Requests are admitted in order of arrival and preempted in the reverse, so the oldest always
makes progress.
"""

import math
from collections import deque
from typing import NamedTuple

from flashjax.completion import FinishReason
from flashjax.engine.request import Request
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.step import (
    NO_TOKEN,
    DraftTokens,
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

    def __init__(self, limits: SchedulerConfig, kv_cache: KVCacheManager) -> None:
        self.limits, self.kv_cache = limits, kv_cache
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # Oldest first.
        self._num_preemptions = 0
        self._finished: list[Request] = []
        # For each request in the runner's table, how many tokens and pages it has been sent.
        self._sent: dict[int, tuple[int, int]] = {}
        self._released_ids: list[int] = []

    def add(self, request: Request) -> None:
        self.kv_cache.add(request)
        self.waiting.append(request)

    def schedule(self) -> SchedulerOutput:
        self._grow_or_preempt()
        self._admit()
        granted = [(r, tokens) for r, tokens in self._share_budget().items() if tokens]
        new = [self._new_request(r) for r, _ in granted if r.id not in self._sent]
        scheduled = [self._scheduled_request(*each) for each in granted]
        return self.take_cache_ops()._replace(new_requests=new, scheduled=scheduled)

    def take_cache_ops(self) -> SchedulerOutput:
        """A step with no tokens: what the runner has yet to release and to copy."""
        released, self._released_ids = self._released_ids, []
        return SchedulerOutput(released_ids=released, cache_ops=self.kv_cache.take_cache_ops())

    def update(
        self, request: Request, scheduled: ScheduledRequest, output: RunnerOutput
    ) -> RequestOutput:
        """Take in a step's results. Tokens that follow the end of the reply are dropped."""
        key, known = request.id, len(request.token_ids)
        sampled, scores = output.token_ids.get(key, ()), output.prompt_logprobs.get(key, ())
        request.num_computed_tokens = min(scheduled.end, known)
        request.num_scored_tokens += len(scores)
        request.drafts = output.drafts.get(key, DraftTokens())
        for token in sampled:
            if not request.finish_reason:
                request.num_computed_tokens = len(request.token_ids)
                self._append(request, token)
        if not request.num_uncomputed_tokens:
            self.finish(request, "length")
        self.kv_cache.cache_computed(request)

        kept, drafted = request.token_ids[known:], len(scheduled.draft_token_ids)
        accepted = min(len(kept), max(len(sampled) - 1, 0))
        request.num_draft_tokens += drafted
        request.num_accepted_tokens += accepted
        return RequestOutput(
            *(key, request.rank, request.num_cached_tokens, kept),
            logprobs=output.logprobs.get(key, ())[: len(kept)],
            prompt_logprobs=scores,
            trace=output.traces.get(key),
            num_draft_tokens=drafted,
            num_accepted_tokens=accepted,
            finish_reason=request.finish_reason,
            error=request.error,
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

    def preempt(self) -> None:
        """Send the youngest request back to the head of the queue, to be computed again."""
        request = self.running[-1]
        self._evict(request)
        self.waiting.appendleft(request)
        self._num_preemptions += 1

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
        self.kv_cache.release(request)
        request.num_computed_tokens = 0
        if self._sent.pop(request.id, None):
            self._released_ids.append(request.id)

    def _grow_or_preempt(self) -> None:
        served = 0
        while served < len(self.running):
            request = self.running[served]
            if self.kv_cache.extend(request, len(request.token_ids)):
                served += 1
            else:
                self.preempt()

    def _admit(self) -> None:
        while self.waiting and (plan := self.kv_cache.admit(request := self.waiting[0])):
            self.running.append(self.waiting.popleft())
            if request.num_cached_tokens is None:
                remote = request.kv_import
                request.num_cached_tokens = remote.num_cached_tokens if remote else plan.start
            request.num_computed_tokens, request.drafts = plan.start, DraftTokens()
            request.kv_import = None
            self.kv_cache.cache_computed(request)

    def _share_budget(self) -> dict[Request, int]:
        """Decoding first, then drafts; a share for the oldest prompt; then the shortest prompts."""
        budget = self.limits.max_num_batched_tokens
        longest_chunk = self.limits.long_prefill_token_threshold or budget
        decoding = [request for request in self.running if request.num_uncomputed_tokens == 1]
        prompts = [request for request in self.running if request.num_uncomputed_tokens > 1]
        granted = dict.fromkeys(self.running, 0) | dict.fromkeys(decoding, 1)
        budget -= len(decoding)

        for_drafts = int(budget * _DRAFT_SHARE) if prompts else budget
        for request in decoding:
            drafts = min(len(request.drafts.tokens), for_drafts)
            if drafts and self.kv_cache.extend(request, len(request.token_ids) + drafts):
                granted[request] += drafts
                budget, for_drafts = budget - drafts, for_drafts - drafts

        def grant(request: Request, most: int) -> int:
            end = min(len(request.token_ids), self.kv_cache.allocations[request.id].pause_at)
            runnable = min(end - request.num_computed_tokens, longest_chunk)
            granted[request] += (tokens := min(runnable - granted[request], most))
            return tokens

        if prompts:
            budget -= grant(prompts[0], math.ceil(budget * _OLDEST_PROMPT_SHARE))
        for request in sorted(prompts, key=lambda request: request.num_uncomputed_tokens):
            budget -= grant(request, budget)
        return granted

    def _new_request(self, request: Request) -> NewRequest:
        allocation = self.kv_cache.allocations[request.id]
        self._sent[request.id] = len(request.token_ids), 0
        return NewRequest(
            *(request.id, request.rank, allocation.slot, request.prompt_token_ids),
            *(tuple(request.token_ids.output), request.params, request.seed, request.end_tokens),
            *(request.images, allocation.replay_plan, request.capture),
        )

    def _scheduled_request(self, request: Request, num_tokens: int) -> ScheduledRequest:
        pages, known = self.kv_cache.allocations[request.id].pages, len(request.token_ids)
        sent_tokens, sent_pages = self._sent[request.id]
        self._sent[request.id] = known, len(pages)
        end = request.num_computed_tokens + num_tokens
        return ScheduledRequest(
            id=request.id,
            start=request.num_computed_tokens,
            end=end,
            new_token_ids=request.token_ids[sent_tokens:],
            new_pages=pages[sent_pages:],
            draft_token_ids=request.drafts.tokens[: max(end - known, 0)],
            samples=end >= known and known < request.max_length,
            positions_to_score=request.positions_to_score(end),
        )
