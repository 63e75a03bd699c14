"""A scheduler for each data-parallel rank, which the engine sees as one."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flashjax.engine.request import Request
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.scheduler import Scheduler
from flashjax.engine.scheduler.spec_decode import DraftPlanner
from flashjax.engine.step import GrammarMasks, RequestOutput, RunnerOutput, SchedulerOutput
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.log import logger

_LEAD, _TOKENS_WORTH_A_REQUEST = 4, 1024


class DataParallelScheduler:
    """Owns the unfinished requests, and routes each to a rank. It serves a single rank too.

    The engine calls it under its lock. `annotate` names a phase in a profile.
    """

    def __init__(
        self,
        limits: SchedulerConfig,
        kv_caches: Sequence[KVCacheManager],
        draft_planner: DraftPlanner,
        annotate: Callable[[str], Any] = contextlib.nullcontext,
    ) -> None:
        self.limits, self.draft_planner, self._annotate = limits, draft_planner, annotate
        self.ranks = [Scheduler(limits, kv_cache) for kv_cache in kv_caches]
        self.requests: dict[int, Request] = {}
        self.unreported: list[Request] = []  # From the start of `update` until `acknowledge`.

    def add(self, request: Request) -> None:
        request.rank = self._choose_rank(request) if len(self.ranks) > 1 else 0
        self.requests[request.id] = request
        self.ranks[request.rank].add(request)

    def schedule(self) -> SchedulerOutput:
        with self._annotate("schedule"):
            self.draft_planner.plan([request for rank in self.ranks for request in rank.running])
            plan = _concatenate(rank.schedule() for rank in self.ranks)
            self.draft_planner.start_timing(plan.scheduled, self.requests)
            return plan

    def grammar_masks(self, plan: SchedulerOutput) -> GrammarMasks:
        return {
            each.id: list(grammar.masks(each.draft_token_ids))
            for each in plan.scheduled
            if each.samples and (grammar := self.requests[each.id].grammar)
        }

    def update(self, plan: SchedulerOutput, output: RunnerOutput) -> list[RequestOutput]:
        self.draft_planner.stop_timing()
        with self._annotate("record"):
            self.unreported = [self.requests[each.id] for each in plan.scheduled]
            pairs = zip(self.unreported, plan.scheduled, strict=True)
            return [self.ranks[r.rank].update(r, scheduled, output) for r, scheduled in pairs]

    def abort(self, ids: Iterable[int]) -> list[RequestOutput]:
        """It also ends the requests whose outputs were lost to an exception."""
        if self.unreported:
            logger.warning("%d replies were aborted, as a step failed", len(self.unreported))
        named = (r for r in map(self.requests.get, ids) if r and not r.finish_reason)
        ended = dict.fromkeys([*self.unreported, *named])
        for request in ended:
            self.ranks[request.rank].finish(request, "abort")
        return [
            RequestOutput(r.id, r.rank, r.num_cached_tokens, finish_reason="abort") for r in ended
        ]

    def acknowledge(self, reply_lengths: Mapping[int, int]) -> None:
        """The outputs have been reported. These replies met stop strings, and end there."""
        self.unreported = []
        for key, length in reply_lengths.items():
            request = self.requests[key]
            del request.token_ids.output[length:]
            last = len(request.token_ids) - 1
            request.num_computed_tokens = min(request.num_computed_tokens, last)
            self.ranks[request.rank].finish(request, "stop")

    def free_finished(self) -> None:
        for rank in self.ranks:
            for request in rank.free_finished():
                del self.requests[request.id]

    def take_cache_ops(self) -> SchedulerOutput:
        return _concatenate(rank.take_cache_ops() for rank in self.ranks)

    def restart(self) -> None:
        """Forget everything that has been computed."""
        for rank in self.ranks:
            while rank.running:
                rank.preempt()
            rank.kv_cache.clear()

    def _choose_rank(self, request: Request) -> int:
        """The rank that holds the most of its prefix, else the least loaded.

        A rank that is full, or much busier than another, loses its claim. Otherwise one system
        prompt would leave the other ranks idle.
        """
        loads = [len(rank.running) + len(rank.waiting) for rank in self.ranks]

        def cost(rank: int) -> tuple[int, int]:
            kv_cache, load = self.ranks[rank].kv_cache, loads[rank]
            cached = kv_cache.num_cached_tokens(request)
            allowed_lead = _LEAD + cached // _TOKENS_WORTH_A_REQUEST
            claims = load < kv_cache.slots.capacity and load <= min(loads) + allowed_lead
            return -cached if claims else 0, load

        return min(range(len(self.ranks)), key=cost)


def _concatenate(plans: Iterable[SchedulerOutput]) -> SchedulerOutput:
    fields = zip(*plans, strict=True)
    return SchedulerOutput(*([item for part in parts for item in part] for parts in fields))
