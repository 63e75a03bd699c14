"""Running a scheduled step on the device."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.profiler import TraceAnnotation, annotate_function

from flashjax.engine.interrupts import interruptible
from flashjax.engine.runner.drafter import DSparkRunner
from flashjax.engine.runner.executables import ForwardExecutables, take_rows
from flashjax.engine.runner.input_batch import Batch, BatchBuilder
from flashjax.engine.runner.kv_copy import KVCopier, TakeFuture
from flashjax.engine.runner.logits import Head, compute_logprobs
from flashjax.engine.runner.padding import buckets
from flashjax.engine.runner.request_table import RequestTable, Segment, bucket_of, first_rows
from flashjax.engine.runner.sampler import Sampler, SampleRequest, rows_of
from flashjax.engine.runner.trace_capture import finished_traces, watcher
from flashjax.engine.runner.vision import ImageEncoder
from flashjax.engine.runner.weights import ModelWeights
from flashjax.engine.step import (
    GrammarMasks,
    PendingOutput,
    RankedLogprobs,
    RunnerOutput,
    SchedulerOutput,
)
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.memory import cache_layout


class _Executed(NamedTuple):
    """A step whose forward pass has been dispatched."""

    plan: SchedulerOutput
    segments: list[Segment]
    carry: Carry
    row_of_zero: dict[int, int]  # By request id: add this to a position to get its row.
    sampling: list[SampleRequest]
    logits: Any


class ModelRunner:
    """Owns the device's state: the weights, the KV cache, and a table of requests by slot.

    The engine, or a follower host's loop, calls `execute` and then `sample`, one step at a time.
    """

    def __init__(
        self, model: Transformer, limits: SchedulerConfig, fused: bool, take_future: TakeFuture
    ) -> None:
        self.weights, self.mesh = ModelWeights.of(model), model.execution.mesh
        self._watcher = functools.partial(watcher, config=model.config, execution=model.execution)
        self.layout = cache_layout(model, limits)
        self.buckets = buckets(limits.max_num_batched_tokens, limits.bucket_ratio)
        self.forward = ForwardExecutables(model, limits.block_size, fused)
        engram = model.engram_host
        self.builder = BatchBuilder(model.config, limits.block_size, engram, limits.ranks)
        self.head = Head(model, limits)
        self.images = ImageEncoder(model) if model.vision else None
        self.drafter = DSparkRunner(model, limits, fused) if model.drafter else None
        self._take_future = take_future
        self.reset()

    def reset(self) -> None:
        """Start from an empty KV cache and no requests."""
        for name in "cache", "_kv_copier", "sampler":  # The old may leave no room for the new.
            vars(self).pop(name, None)
        self._executed: _Executed | None = None
        self.requests, layout, mesh = RequestTable(), self.layout, self.mesh
        self.cache = mesh.zeros(layout.abstract())
        self._kv_copier = KVCopier(layout, mesh, self._take_future)
        config = layout.config
        self.sampler = Sampler(layout.num_slots, config.vocab_size, config.max_drafts, mesh)

    @interruptible()
    def execute(self, plan: SchedulerOutput) -> None:
        """Dispatch the cache operations and the forward pass, as far as the logits."""
        segments = self.requests.update(plan)
        for op in plan.cache_ops:
            self.cache = self._kv_copier.apply(self.cache, op)
        if not segments:
            return
        carry, row_of_zero = self._forward(segments)
        sampling, rows = [], list[int]()
        for (request, _, end), scheduled in zip(segments, plan.scheduled, strict=True):
            if scheduled.samples:
                sampling.append(SampleRequest(request, scheduled.draft_token_ids))
                zero = row_of_zero[request.id]
                rows += range(zero + len(request.token_ids) - 1, zero + end)
        logits = self.head.logits(self.weights.head, carry, rows) if sampling else None
        self._executed = _Executed(plan, segments, carry, row_of_zero, sampling, logits)

    @interruptible()
    @functools.partial(annotate_function, name="sample")
    def sample(self, masks: GrammarMasks) -> PendingOutput:
        """Dispatch the sampler, and the drafter after it."""
        step, self._executed = self._executed, None
        if step is None:
            return PendingOutput(result=RunnerOutput)  # An empty one.
        arrays, requests = None, step.sampling
        if requests:
            sampled, drafts = self.sampler.sample(step.logits, requests, masks), None
            counts = [request.params.logprobs for request, _ in requests]
            logprobs = compute_logprobs(self.mesh, step.logits, sampled.tokens, counts)
            if self.drafter:
                with TraceAnnotation("draft"):
                    self.cache, draft = self.drafter(self.weights, self.cache, requests, sampled)
                drafts = draft.tokens, draft.confidence
            arrays = sampled, logprobs, drafts
        return PendingOutput(functools.partial(self._read_back, step, arrays))

    def embed(self, batch: Batch) -> Carry:
        embedding, table = self.weights.embedding, self.cache.page_table
        table, carry = self.forward.embed(embedding, table, batch.tokens)
        self.cache = self.cache._replace(page_table=table)
        return carry

    @functools.partial(annotate_function, name="encoder")
    def run_encoder(self, segments: Sequence[Segment], size: int) -> Carry:
        batch = self.mesh.put(self.builder.build(segments, size, decoder=False))
        self.builder.engram.prefetch(segments, self.buckets[-1] * self.mesh.data)
        carry = self.embed(batch)
        if self.images and self.weights.vision:
            carry = self.images.merge_image_embeddings(self.weights.vision, carry, segments)
        watch = self._watcher(segments, size)
        self.cache, carry = self.forward.encoder(self.weights, self.cache, carry, batch, watch)
        return carry

    @functools.partial(annotate_function, name="decoder")
    def run_decoder(self, carry: Carry, segments: Sequence[Segment], size: int) -> Carry:
        batch = self.mesh.put(self.builder.build(segments, size, decoder=True))
        watch = self._watcher(segments, size)
        self.cache, carry = self.forward.decoder(self.weights, self.cache, carry, batch, watch)
        return carry

    def _forward(self, segments: list[Segment]) -> tuple[Carry, dict[int, int]]:
        """The decoder runs only the positions that each request's replay plan gives it."""
        carry = self.run_encoder(segments, size := bucket_of(segments, self.buckets))
        kept, sources = [], []  # Each source is a row among its rank's.
        for (request, start, end), first in zip(segments, first_rows(segments, size), strict=True):
            if (skipped := max(request.replay_plan.decoder_from - start, 0)) < end - start:
                kept.append(Segment(request, start + skipped, end))
                sources.append(first % size + skipped)
        firsts = first_rows(kept, size := bucket_of(kept, self.buckets))
        if kept and kept != segments:
            rows = np.zeros(self.mesh.data * size, np.int32)
            for (_, start, end), first, source in zip(kept, firsts, sources, strict=True):
                rows[first : first + end - start] = source + np.arange(end - start)
            carry = take_rows(self.mesh, carry, rows, self.buckets[-1])
        if kept:
            carry = self.run_decoder(carry, kept, size)
        return carry, {s.request.id: row - s.start for s, row in zip(kept, firsts, strict=True)}

    @interruptible()
    def _read_back(self, step: _Executed, arrays: Any) -> RunnerOutput:
        with TraceAnnotation("read_back"):  # The only wait of an ordinary step.
            if arrays is None:
                step.carry.pre.block_until_ready()  # Or a long prompt's steps would all queue up.
            arrays = arrays and self.mesh.fetch(arrays)
        output = self._sampled_output(step.sampling, *arrays) if arrays else RunnerOutput()
        scores = {
            each.id: list(self._score(step, segment, each.positions_to_score))
            for each, segment in zip(step.plan.scheduled, step.segments, strict=True)
            if each.positions_to_score
        }
        traces = finished_traces(step.segments, self.layout.config)
        return output._replace(prompt_logprobs=scores, traces=traces)

    def _sampled_output(
        self, sampling: list[SampleRequest], sampled: Any, logprobs: Any, drafts: Any
    ) -> RunnerOutput:
        tokens, reports = {}, {}
        own_rows = rows_of(sampling, len(sampled.tokens) // self.mesh.data)
        for (request, _), own in zip(sampling, own_rows, strict=True):
            tokens[request.id] = sampled.tokens[own][sampled.accepted[own]].tolist()
            if (count := request.params.logprobs) is not None:
                numbered = enumerate(tokens[request.id], own.start)
                reports[request.id] = [logprobs.report(*pair, count) for pair in numbered]
        guesses = self.drafter.draft_tokens(sampling, *drafts) if self.drafter else {}
        return RunnerOutput(tokens, reports, drafts=guesses)

    def _score(
        self, step: _Executed, segment: Segment, positions: range
    ) -> Iterator[RankedLogprobs | np.ndarray]:
        """Prompt logprobs, or whole rows of logits for a request that captures them."""
        mesh, request, zero = self.mesh, segment.request, step.row_of_zero[segment.request.id]
        for part in itertools.batched(positions, self.head.buckets[-1]):
            logits = self.head.logits(
                self.weights.head, step.carry, [zero + position for position in part]
            )
            first = request.rank * len(logits) // mesh.data
            if (count := request.params.prompt_logprobs) is None:
                yield from np.asarray(mesh.fetch(logits))[first : first + len(part)]
                continue
            following = np.zeros(len(logits), np.int32)
            following[first : first + len(part)] = request.token_ids[part[0] + 1 : part[-1] + 2]
            logprobs = mesh.fetch(compute_logprobs(mesh, logits, mesh.put(following), [count]))
            assert logprobs is not None
            for row in range(first, first + len(part)):
                yield logprobs.report(row, int(following[row]), count)
