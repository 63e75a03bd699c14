"""Running a scheduled step on the device."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from jax.profiler import TraceAnnotation

from flashjax.cache.layout import Cache
from flashjax.engine.interrupts import interruptible
from flashjax.engine.runner import hidden_states
from flashjax.engine.runner.drafter import DSparkRunner
from flashjax.engine.runner.forward import ForwardPass, Hidden
from flashjax.engine.runner.host_experts.runner import HostExpertRunner
from flashjax.engine.runner.input_batch import BatchBuilder, InputBatch
from flashjax.engine.runner.kv_copy import KVCopier, TakeFuture
from flashjax.engine.runner.logits import LogprobsArrays, PromptScorer, fetch_logprobs
from flashjax.engine.runner.padding import step_buckets
from flashjax.engine.runner.request_table import RequestTable
from flashjax.engine.runner.routed_experts import rows_by_request
from flashjax.engine.runner.sampler import Sampler
from flashjax.engine.runner.slots import SlotLayout
from flashjax.engine.runner.trace_capture import finished_traces
from flashjax.engine.runner.vision import ImageEncoder
from flashjax.engine.runner.weights import ModelWeights
from flashjax.engine.step import (
    GrammarMasks,
    PendingOutput,
    RankedLogprobs,
    RunnerOutput,
    SampledTokens,
    SchedulerOutput,
)
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.memory import cache_layout
from sharding.mesh import WHOLE

# A launch blocks once a few dozen executables are queued, which would hold back the results of the
# step before. So where each stage is one, `execute` launches about a layer.
_HEAD_START = 5
_HEAD_START_FOR_HOST = 2  # The embedding and one more. Later launches wait for the host's experts.


@dataclasses.dataclass
class _Step:
    """A step whose forward pass has begun."""

    plan: SchedulerOutput
    batch: InputBatch
    launches: Iterator[Cache | Hidden]
    hidden: Any = None
    # The requests that want the routers' choices, and the function that fetches those.
    routed: tuple[Mapping[int, int], Callable[[], Any]] | None = None


class ModelRunner:
    """Owns the device's state: the weights, the KV cache, and a table of requests by slot.

    The engine, or a follower host's loop, calls `execute` and then `sample`. It may execute the
    next step before it reads this one's result. A step that is never sampled is dropped.
    """

    def __init__(
        self, model: Transformer, limits: SchedulerConfig, fused: bool, take_future: TakeFuture
    ) -> None:
        self.weights, self.mesh = ModelWeights.of(model, limits), model.execution.mesh
        self._execution, self.limits, self._take_future = model.execution, limits, take_future
        self.layout, self.slots = cache_layout(model, limits), SlotLayout.of(model.config, limits)
        self.buckets = step_buckets(limits, self.mesh.parallel.tensor)
        self.builder = BatchBuilder(self.slots, self.buckets, limits.ranks)
        self.host_experts = HostExpertRunner.of(model, limits)
        parts = model, self.slots, limits, fused, self.host_experts
        self.forward = ForwardPass(*parts)
        self.scorer = PromptScorer(model.execution, limits)
        self.images = ImageEncoder(model, self.buckets[-1]) if model.vision else None
        self.drafter = DSparkRunner(*parts) if model.drafter else None
        self.reset()

    def reset(self) -> None:
        """Start from an empty KV cache and no requests."""
        for name in "cache", "_kv_copier", "sampler":  # The old may leave no room for the new.
            vars(self).pop(name, None)
        self._step: _Step | None = None
        layout, limits, mesh, vocab = (
            self.layout,
            self.limits,
            self.mesh,
            self.layout.config.vocab_size,
        )
        self.requests = RequestTable(self.slots, limits, vocab)
        self.cache = mesh.zeros(layout.abstract())
        self.state = mesh.zeros(self.slots.abstract_state(limits.ranks), WHOLE)
        self._kv_copier = KVCopier(layout, mesh, self._take_future)
        self.sampler = Sampler(self.slots, vocab, self._execution, limits.bucket_ratio)
        if self.host_experts:
            self.host_experts.reset()

    def prepare_update(self, model: Transformer) -> Callable[[], None]:
        """The result swaps these weights in. Call it when no request is running."""
        weights = ModelWeights.of(model, self.limits, self.weights)

        def swap() -> None:
            self.weights = weights
            self.forward.engram.tables = model.engram_host.tables if model.engram_host else {}

        return swap

    def close(self) -> None:
        if self.host_experts:
            self.host_experts.close()

    @interruptible
    def execute(self, plan: SchedulerOutput) -> None:
        """Dispatch the cache operations, and start on the forward pass."""
        self._step = None
        self.requests.update(plan)
        if self.host_experts:
            self.host_experts.between_steps()
        for op in plan.cache_ops:
            self.mesh.drain_if_simulated(self.state)
            self.cache = self._kv_copier.apply(self.cache, op)
        if plan.scheduled or plan.decoding:
            self._step = self.start(plan, self.builder.build(self.requests, plan))

    def start(self, plan: SchedulerOutput, batch: InputBatch) -> _Step:
        weights, images = self.weights, None
        if self.images and weights.vision:
            images = self.images.embeddings(weights.vision, batch.encoder)
        step = _Step(plan, batch, self.forward.run(weights, self.cache, self.state, batch, images))
        is_fused = batch.encoder.size <= self.forward.most_fused_rows
        most = None if is_fused else _HEAD_START
        self._launch(step, _HEAD_START_FOR_HOST if self.host_experts else most)
        return step

    @interruptible
    def sample(self, masks: GrammarMasks) -> PendingOutput:
        """Dispatch the rest of the forward pass, the sampler, and the drafter after it."""
        step, self._step = self._step, None
        assert step is not None
        return self.finish(step, masks)

    def finish(self, step: _Step, masks: GrammarMasks) -> PendingOutput:
        self._launch(step, None)
        batch, (_, hidden, inputs, _) = step.batch, step.hidden
        state = logprobs = None
        wanted = dict(self.requests.logprobs)
        if (routed := self.requests.routed_experts) and batch.decoder.size:
            step.routed = dict(routed), self.mesh.fetch_later(step.hidden.routed_experts)
        if batch.sampled_rows:
            with TraceAnnotation("sample"):
                self.state, logits, tokens = self.sampler.sample(
                    self.weights.head, hidden, inputs, batch, masks
                )
                if wanted:
                    counts = [count for _, count in wanted.values()]
                    logprobs = fetch_logprobs(self.mesh, logits, tokens, counts)
            if self.drafter:
                with TraceAnnotation("draft"):
                    self.cache, self.state, _ = self.drafter(
                        self.weights, self.cache, inputs.table, self.state, batch.sampled_sequences
                    )
            state = self.state
            state.copy_to_host_async()
        return PendingOutput(functools.partial(self._read_back, step, state, logprobs, wanted))

    def _launch(self, step: _Step, most: int | None) -> None:
        for item in itertools.islice(step.launches, most):
            if isinstance(item, Hidden):
                step.hidden = item
            else:
                self.cache = item

    @interruptible
    def _read_back(
        self,
        step: _Step,
        state: Any,
        logprobs: Callable[[], LogprobsArrays] | None,
        wanted: Mapping[int, tuple[int, int]],
    ) -> RunnerOutput:
        sampled, slots, reports, routed = None, None, {}, {}
        with TraceAnnotation("read_back"):  # The only wait of an ordinary step.
            if state is None:
                step.hidden.rows.block_until_ready()  # Or a long prompt's steps would all queue up.
            else:
                slots = np.asarray(state).reshape(-1).view(self.slots.state)
                sampled = SampledTokens._make([slots[name] for name in SampledTokens._fields])
                reports = self._reports(slots, logprobs(), wanted) if logprobs else {}
            if step.routed:
                routed = rows_by_request(
                    *step.routed, step.batch.decoder, slots, self.slots.num_slots
                )
        if not step.plan.scheduled:
            return RunnerOutput(sampled, reports, routed_experts=routed)
        segments = {segment.request.id: segment for segment in step.batch.decoder.segments}
        score = functools.partial(self.scorer.score, self.weights.head, step.hidden.rows)
        scores = {
            each.id: list(score(segments[each.id], each.positions_to_score))
            for each in step.plan.scheduled
            if each.positions_to_score
        }
        config, last = self.layout.config, step.hidden.rows
        captured: dict[int, Any] = finished_traces(step.batch.encoder.segments, config)
        captured |= hidden_states.finished(step.batch.decoder.segments, last, config, self.mesh)
        return RunnerOutput(sampled, reports, scores, captured, routed)

    def _reports(
        self, slots: np.ndarray, logprobs: LogprobsArrays, wanted: Mapping[int, tuple[int, int]]
    ) -> dict[int, list[RankedLogprobs]]:
        indexes, counts = np.array([*wanted.values()]).T
        lengths, size = slots["num_tokens"][indexes], len(logprobs.rank) // self.mesh.data
        firsts = indexes // self.slots.num_slots * size + slots["first_row"][indexes]
        ends = lengths.cumsum()
        rows = (firsts - ends + lengths).repeat(lengths) + np.arange(ends[-1])
        reports = logprobs.reports(rows.tolist(), counts.repeat(lengths).tolist())
        places = zip(wanted, (ends - lengths).tolist(), ends.tolist(), strict=True)
        return {key: reports[start:end] for key, start, end in places}
