"""A scheduler for each data-parallel rank, which the engine sees as one."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flashjax.engine.request import Request
from flashjax.engine.scheduler.decode_slots import BySlot, DecodeSlots, SlotMask, UnreadStep
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.scheduler import Scheduler
from flashjax.engine.scheduler.shared_prefill import common_pages
from flashjax.engine.scheduler.spec_decode import DraftPlanner
from flashjax.engine.step import (
    DecodeBatch,
    DecodedTokens,
    GrammarMasks,
    RequestOutput,
    RunnerOutput,
    SampledTokens,
    SchedulerOutput,
    StepOutput,
)
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.log import logger

_LEAD, _TOKENS_WORTH_A_REQUEST = 4, 1024
_SAMPLES_KEPT_TOGETHER = 16  # Of one prompt, on one rank.


class DataParallelScheduler:
    """Owns the unfinished requests, and routes each to a rank. It serves a single rank too.

    The engine calls it under its lock. It may call `schedule` once more before `update`, which
    takes the steps' results in order. `annotate` names a phase in a profile.
    """

    def __init__(
        self,
        limits: SchedulerConfig,
        kv_caches: Sequence[KVCacheManager],
        draft_planner: DraftPlanner,
        annotate: Callable[[str], Any] = contextlib.nullcontext,
    ) -> None:
        self.limits, self.draft_planner, self._annotate = limits, draft_planner, annotate
        self.decoding = DecodeSlots(limits)
        self.unread = self.decoding.unread
        self.ranks = [Scheduler(limits, kv_cache, self.decoding) for kv_cache in kv_caches]
        self.requests: dict[int, Request] = {}
        self.unreported: list[Request] = []  # From the start of `update` until `acknowledge`.

    def add(self, request: Request) -> None:
        if request.data_parallel_rank is not None:
            request.rank = request.data_parallel_rank
        elif len(self.ranks) > 1:
            request.rank = self._choose_rank(request)
        self.requests[request.id] = request
        self.ranks[request.rank].add(request)

    def schedule(self) -> SchedulerOutput:
        """If the step has any token, it joins `unread`."""
        with self._annotate("schedule"):
            going = self._make_room()
            batch = self.draft_planner.plan(self.decoding, going, self.ranks)
            rows = [sum(pair) for pair in zip(batch.num_sequences, batch.num_drafts, strict=True)]
            plan = _concatenate([*map(Scheduler.schedule, self.ranks, rows)])
            if plan.scheduled or any(rows):
                self._begin(plan, batch, going, max(rows))
            return plan._replace(decoding=batch) if any(rows) else plan

    def grammar_masks(self) -> GrammarMasks:
        """For the oldest unread step, whose requests' tokens and drafts are all known."""
        decoding, step, masks = self.decoding, self.unread[0], {}
        for index in (decoding.has_grammar * step.most_tokens).nonzero()[0].tolist():
            request = decoding.requests[index]
            is_first = request.id in step.chunks
            drafts = () if is_first else self.draft_planner.drafts_of(request, index, step)
            masks[index] = list(request.grammar.masks(drafts))
        return masks

    def update(self, output: RunnerOutput) -> StepOutput:
        with self._annotate("record"):
            step, decoding, sampled = self.unread.popleft(), self.decoding, output.sampled
            self.draft_planner.observe(step, sampled, is_stale=bool(self.unread))
            chunked = [self.requests[key] for key in step.chunks]
            self.unreported = chunked + decoding.requests[step.most_tokens > 0].tolist()
            if sampled is None:
                others = [self._update(request, step, output) for request in chunked]
                return StepOutput(others=others, routed_experts=output.routed_experts)
            plain, filled, special = decoding.advance(step, sampled)
            each = dict.fromkeys(chunked + decoding.requests[special].tolist())
            others = [self._update(request, step, output) for request in each]
            decoded = self._append_to_each(plain, sampled)
            for request in decoding.requests[filled]:
                self.ranks[request.rank].kv_cache.cache_computed(request)
            return StepOutput(decoded, others, output.logprobs, output.routed_experts)

    def drop_wasted_step(self) -> bool:
        """Forget the unread step if all its requests have left, and nothing counts on its work."""
        step = self.unread[0] if self.unread else None
        if is_wasted := bool(step and step.only_decodes and not step.most_tokens.any()):
            self.unread.clear()
        return is_wasted

    def abort(self, ids: Iterable[int]) -> list[RequestOutput]:
        """It also ends the requests whose outputs were lost to an exception."""
        if self.unreported:
            logger.warning("%d replies were aborted, as a step failed", len(self.unreported))
        named = (r for r in map(self.requests.get, ids) if r and not r.finish_reason)
        ended = dict.fromkeys([*self.unreported, *named])
        for request in ended:
            self.ranks[request.rank].finish(request, "abort")
        return [
            RequestOutput(
                r.id, r.rank, r.num_cached_tokens, finish_reason="abort", cache_hit=r.cache_hit
            )
            for r in ended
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
        return _concatenate([rank.take_cache_ops() for rank in self.ranks])

    def restart(self) -> None:
        """Forget everything that has been computed."""
        for rank in self.ranks:
            while rank.running:
                rank.preempt()
            rank.kv_cache.clear()

    def _make_room(self) -> SlotMask:
        """Pages go to decoding, then to new requests, and then to drafts. Returns who decodes."""
        decoding = self.decoding
        going = decoding.going_on()
        short = list(decoding.short_of_pages(going))
        for index, needed, _ in short:
            if needed > decoding.capacity[index] and (request := decoding.requests[index]):
                self.ranks[request.rank].grow(request, needed, preempts=True)
        preempted = sum(rank.admit() for rank in self.ranks)
        for index, needed, wanted in short:
            if wanted > needed and (request := decoding.requests[index]):
                self.ranks[request.rank].grow(request, wanted, preempts=False)
        return decoding.going_on() & decoding.have_pages() if short or preempted else going

    def _begin(self, plan: SchedulerOutput, batch: DecodeBatch, going: SlotMask, rows: int) -> None:
        most = min(max(batch.num_drafts), self.limits.num_drafts)
        chunks = {chunk.id: chunk for chunk in plan.scheduled}
        self.unread.append(
            UnreadStep(
                going * (1 + most),
                chunks,
                batch.host_drafts,
                not chunks,
                rows,
                most,
                time.monotonic(),
            )
        )
        for chunk in plan.scheduled:
            request = self.requests[chunk.id]
            self.ranks[request.rank].advance(request, chunk)

    def _update(self, request: Request, step: UnreadStep, output: RunnerOutput) -> RequestOutput:
        rank, tokens, drafted = self.ranks[request.rank], [], 0
        index = rank.slot_index(request)
        if (sampled := output.sampled) and step.most_tokens[index]:
            tokens = sampled.tokens[index, : sampled.num_tokens[index]].tolist()
            drafted = int(sampled.num_verified[index])
        return rank.update(request, tokens, drafted, output, step.chunks.get(request.id))

    def _append_to_each(self, indexes: BySlot, sampled: SampledTokens) -> DecodedTokens:
        """The loop that every decoding request passes through, so it calls nothing."""
        rows, counts = sampled.tokens[indexes].tolist(), sampled.num_tokens[indexes].tolist()
        drafted = sampled.num_verified[indexes].tolist()
        requests = self.decoding.requests[indexes].tolist()
        for request, tokens, count, drafts in zip(requests, rows, counts, drafted, strict=True):
            if drafts:
                request.num_draft_tokens += drafts
                request.num_accepted_tokens += count - 1
            del tokens[count:]
            request.token_ids.output += tokens
            request.num_computed_tokens += count
        ranks = (indexes // self.limits.max_num_seqs).tolist()
        return DecodedTokens(self.decoding.ids[indexes].tolist(), ranks, rows, drafted)

    def _choose_rank(self, request: Request) -> int:
        """The rank that holds the most of its prefix, else the least loaded.

        A rank that is full, or much busier than another, loses its claim. Otherwise one system
        prompt would leave the other ranks idle. A prefix that it is about to compute counts too.
        """
        loads = [len(rank.running) + len(rank.waiting) for rank in self.ranks]

        def cost(rank: int) -> tuple[int, int]:
            kv_cache, load = self.ranks[rank].kv_cache, loads[rank]
            queued = self._queued_prefix(rank, request)
            cached = max(kv_cache.num_cached_tokens(request), queued)
            allowed_lead = _LEAD + cached // _TOKENS_WORTH_A_REQUEST
            if queued and request.prompt_length - queued <= self.limits.block_size:
                allowed_lead += _SAMPLES_KEPT_TOGETHER - 1
            most, slots = min(loads) + allowed_lead, kv_cache.slots.capacity
            claims = load <= most and (load < slots or (queued and most >= slots))
            return -cached if claims else 0, load

        return min(range(len(self.ranks)), key=cost)

    def _queued_prefix(self, rank: int, request: Request) -> int:
        """The tokens that it shares with the rank's latest request that is not yet prefilled."""
        own = self.ranks[rank]
        latest = next(itertools.chain(reversed(own.waiting), reversed(own.prefilling)), None)
        hashes = latest.prompt_page_hashes if latest else ()
        return common_pages(request.prompt_page_hashes, hashes) * self.limits.block_size


def _concatenate(plans: Sequence[SchedulerOutput]) -> SchedulerOutput:
    """Of plans with no `decoding`."""
    if len(plans) == 1:
        return plans[0]
    fields = zip(*(plan[:-1] for plan in plans), strict=True)
    lists: Any = ([*itertools.chain(*parts)] for parts in fields)
    return SchedulerOutput(*lists)
