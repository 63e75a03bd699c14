"""Running a scheduled step on the device."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.profiler import TraceAnnotation, annotate_function

from flashjax.completion import Logprobs
from flashjax.engine.request import DraftTokens, Request, RunnerOutput
from flashjax.engine.runner.drafter import DSparkRunner
from flashjax.engine.runner.executables import ForwardExecutables, take_rows
from flashjax.engine.runner.input_batch import BatchBuilder, first_rows, runs_of
from flashjax.engine.runner.kv_copy import KVCopier
from flashjax.engine.runner.logits import Head, compute_logprobs
from flashjax.engine.runner.padding import bucket_for, buckets, max_rows_per_rank, row_offsets
from flashjax.engine.runner.sampler import Sampler, SampleRequest, rows_of
from flashjax.engine.runner.trace_capture import watcher
from flashjax.engine.runner.vision import ImageEncoder
from flashjax.engine.runner.window_snapshots import Snapshots
from flashjax.engine.scheduler.scheduler import ScheduledRequest
from flashjax.engine.step import CacheOp, CopyFromHost, CopySnapshot, CopyToHost, SetPageTable
from flashjax.inputs.engram import NgramHasher
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.memory import cache_layout
from flashjax.runtime.xla_options import compile_at_once
from flashjax.utils.log import progress


class ModelRunner:
    def __init__(
        self, model: Transformer, hasher: NgramHasher | None, limits: SchedulerConfig
    ) -> None:
        fused = not model.execution.backend.on_cpu
        self._watcher, self._mesh = functools.partial(watcher, model=model), model.execution.mesh
        self.layout = cache_layout(model, limits)
        self.sizes = buckets(limits.max_num_batched_tokens)
        self.forward = ForwardExecutables(model, limits.block_size, fused)
        tables = model.engram_host.tables if model.engram_host else {}
        self._builder = BatchBuilder(model.config, limits.block_size, hasher, tables, limits.ranks)
        self._head = Head(model, limits.sampled_rows)
        self._images = ImageEncoder(model) if hasattr(model, "vision") else None
        self._drafting = DSparkRunner(model, limits, fused) if hasattr(model, "drafter") else None
        self._kv_copier = KVCopier(self.layout, self._mesh)
        self.reset()

    def reset(self) -> None:
        """Start from an empty cache."""
        for name in ("cache", "_snapshots", "_sampler"):  # The old may leave no room for the new.
            vars(self).pop(name, None)
        layout, mesh = self.layout, self._mesh
        self.cache, self._snapshots = mesh.zeros(layout.abstract()), Snapshots(layout, mesh)
        config = layout.config
        self._sampler = Sampler(layout.num_slots, config.vocab_size, config.max_drafts, mesh)

    def run(
        self, chunks: Sequence[ScheduledRequest], copies: Sequence[CacheOp]
    ) -> list[RunnerOutput]:
        self._copy(copies)
        if not chunks:
            return []
        carry = self._encode(chunks, size := self._size_of(chunks))
        kept: list[ScheduledRequest] = []
        sources: list[int] = []  # Where each starts among its rank's rows.
        for (request, start, end), first in zip(chunks, first_rows(chunks, size), strict=True):
            if (skipped := max(request.route.decoder_from - start, 0)) < end - start:
                kept.append(ScheduledRequest(request, start + skipped, end))
                sources.append(first % size + skipped)
        firsts = first_rows(kept, size := self._size_of(kept))
        if kept and kept != list(chunks):
            rows = np.zeros(self._mesh.data * size, np.int32)
            for (_, start, end), first, source in zip(kept, firsts, sources, strict=True):
                rows[first : first + end - start] = source + np.arange(end - start)
            carry = take_rows(self._mesh, carry, rows, self.sizes[-1])
        if kept:
            carry = self._decode(carry, kept, size)

        # Add this to a position to get its row.
        offsets = {
            chunk.request: row - chunk.start for chunk, row in zip(kept, firsts, strict=True)
        }
        outcomes = self._sample(carry, [chunk for chunk in kept if chunk.samples], offsets)
        for request, _, end in kept:
            if positions := request.positions_to_score(end):
                scores = list(self._score(carry, request, positions, offsets[request]))
                outcomes[request] = outcomes.get(request, RunnerOutput())._replace(
                    prompt_scores=scores
                )
        return [outcomes.get(chunk.request, RunnerOutput()) for chunk in chunks]

    def warm_up(self) -> None:
        """Compile everything that a step can call. Only what is cheap on padding is run."""
        drafting, images, mesh = self._drafting, self._images, self._mesh
        draft_sizes = drafting.sizes if drafting else []
        steps = len(self.sizes) + len(self._head.sizes) + len(draft_sizes)
        self._compile_layers()
        with progress("Warming up", steps) as advance:
            carries = []
            for size in self.sizes:
                rows = np.zeros(mesh.data * size, np.int32)
                carry = take_rows(mesh, self._encode([], size), rows, self.sizes[-1])
                carries.append(carry := self._decode(carry, [], size))
                self._head.logits(carry, [0])
                advance(1)
            for size in self._head.sizes:
                logits = self._sampler.apply_grammar_mask(self._head.logits(carry, [0] * size), {})
                verdict = self._sampler.sample(logits, [])
                mesh.fetch((verdict, compute_logprobs(mesh, logits, verdict.tokens, [-1])))
                if drafting:
                    self.cache, _ = drafting(self.cache, [], verdict)
                advance(1)
            for size in draft_sizes:
                assert drafting is not None
                self.cache, draft = drafting(self.cache, [], verdict, size)
                mesh.fetch((draft.tokens, draft.confidence))
                advance(1)
        if images:
            images.warm_up(carries)
        self._sampler.warm_up()
        if self.layout.num_snapshots:
            copies = [CopySnapshot(0, 0, 0, saves) for saves in (True, False)]
            self._copy([*copies, SetPageTable(0, [])])

    def _copy(self, copies: Sequence[CacheOp]) -> None:
        for copy in copies:
            if isinstance(copy, CopyToHost):
                self._kv_copier.read(self.cache, copy)
            elif isinstance(copy, CopyFromHost):
                self.cache = self._kv_copier.write(self.cache, copy)
            else:
                self.cache = self._snapshots.apply(self.cache, copy)

    def _compile_layers(self) -> None:
        """The embedding has a collective, and one that runs while XLA autotunes can hang."""
        forward, inputs = self.forward, []
        for size, half in itertools.product(self.sizes, (forward.encoder, forward.decoder)):
            batch = self._mesh.put(self._builder.build([], size, half is forward.decoder))
            self.cache, carry = forward.embed(self.cache, batch)
            inputs.append((half, jax.block_until_ready(carry), batch))
        lowerings = [each for half, *rest in inputs for each in half.executables(self.cache, *rest)]
        with progress("Compiling the layers", len(lowerings)) as advance:
            compile_at_once((lower() for lower in lowerings), advance)

    def _size_of(self, chunks: Sequence[ScheduledRequest]) -> int:
        return bucket_for(max_rows_per_rank(runs_of(chunks)), self.sizes)

    @functools.partial(annotate_function, name="encoder")
    def _encode(self, chunks: Sequence[ScheduledRequest], size: int) -> Carry:
        batch = self._mesh.put(self._builder.build(chunks, size, decoder=False))
        self._builder.lookups.read_ahead(chunks, self.sizes[-1] * self._mesh.data)
        self.cache, carry = self.forward.embed(self.cache, batch)
        if self._images:
            carry = self._images.merge_image_embeddings(carry, chunks)
        self.cache, carry = self.forward.encoder(
            self.cache, carry, batch, self._watcher(chunks, size)
        )
        return carry

    @functools.partial(annotate_function, name="decoder")
    def _decode(self, carry: Carry, chunks: Sequence[ScheduledRequest], size: int) -> Carry:
        batch = self._mesh.put(self._builder.build(chunks, size, decoder=True))
        self.cache, carry = self.forward.decoder(
            self.cache, carry, batch, self._watcher(chunks, size)
        )
        return carry

    @functools.partial(annotate_function, name="sample")
    def _sample(
        self, carry: Carry, chunks: list[ScheduledRequest], offsets: dict[Request, int]
    ) -> dict[Request, RunnerOutput]:
        if not chunks:
            carry.pre.block_until_ready()  # Or a long prompt's steps would all queue up at once.
            return {}
        blocks = [SampleRequest(r, r.inputs(len(r.token_ids), end)) for r, _, end in chunks]
        rows = [offsets[r] + p for r, _, end in chunks for p in range(len(r.token_ids) - 1, end)]
        logits, mesh = self._head.logits(carry, rows), self._mesh
        verdict, guesses = self._sampler.sample(logits, blocks), None
        ranking = compute_logprobs(
            mesh, logits, verdict.tokens, [request.params.logprobs for request, _ in blocks]
        )
        if self._drafting:
            with TraceAnnotation("draft"):
                self.cache, draft = self._drafting(self.cache, blocks, verdict)
            guesses = draft.tokens, draft.confidence
        with TraceAnnotation("read_back"):  # The only one of a step.
            verdict, ranking, guesses = mesh.fetch((verdict, ranking, guesses))

        outcomes = {}
        drafted = len(guesses[0]) // mesh.data if guesses else 0
        indices = row_offsets([(request.rank, 1) for request, _ in blocks], drafted)
        places = zip(blocks, rows_of(blocks, len(logits) // mesh.data), indices, strict=True)
        for (request, _), own, index in places:
            tokens, logprobs, drafts = (
                verdict.tokens[own][verdict.accepted[own]].tolist(),
                [],
                DraftTokens(),
            )
            if ranking and (count := request.params.logprobs) is not None:
                logprobs = [
                    ranking.report(row, t, count) for row, t in enumerate(tokens, own.start)
                ]
            if guesses:
                chances = (1 + np.tanh(guesses[1][index] / 2)) / 2  # The sigmoid, with no overflow.
                drafts = DraftTokens(guesses[0][index].tolist(), np.nan_to_num(chances).tolist())
            outcomes[request] = RunnerOutput(tokens, logprobs, drafts)
        return outcomes

    def _score(
        self, carry: Carry, request: Request, positions: range, offset: int
    ) -> Iterator[Logprobs | np.ndarray]:
        for part in itertools.batched(positions, self._head.sizes[-1]):
            logits = self._head.logits(carry, [offset + position for position in part])
            mesh, first = self._mesh, request.rank * len(logits) // self._mesh.data
            if (count := request.params.prompt_logprobs) is None:
                yield from np.asarray(mesh.fetch(logits))[first : first + len(part)]
                continue
            following = np.zeros(len(logits), np.int32)
            following[first : first + len(part)] = request.token_ids[part[0] + 1 : part[-1] + 2]
            ranking = mesh.fetch(compute_logprobs(mesh, logits, mesh.put(following), [count]))
            assert ranking is not None
            for row in range(first, first + len(part)):
                yield ranking.report(row, int(following[row]), count)
