"""Running a scheduled step on the device."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flashjax.completion import Logprobs
from flashjax.engine.batch import BatchBuilder, bucket_for, buckets
from flashjax.engine.forward import Forward
from flashjax.engine.head import Head, rank
from flashjax.engine.request import Outcome, Request
from flashjax.engine.sampling import Sampler
from flashjax.engine.scheduler import Chunk, Limits
from flashjax.engine.sizing import cache_layout
from flashjax.inputs.engram import NgramHasher
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.report import progress


class Runner:
    def __init__(self, model: Transformer, hasher: NgramHasher | None, limits: Limits) -> None:
        self.layout = cache_layout(model.config, model.numerics, limits)
        self.forward = Forward(model, limits.block_size, fused=not model.numerics.backend.on_cpu)
        self._sizes = buckets(limits.max_num_batched_tokens)
        tables = model.engram_host.tables if model.engram_host else {}
        self._builder = BatchBuilder(model.config, limits.block_size, hasher, tables)
        self._head = Head(model, limits.max_num_seqs)
        self.reset()

    def reset(self) -> None:
        """Start from an empty cache."""
        for name in ("cache", "_sampler"):  # There may be no room for the old beside the new.
            vars(self).pop(name, None)
        self.cache = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), self.layout.abstract())
        self._sampler = Sampler(self.layout.num_slots, self.layout.config.vocab_size)

    def run(self, chunks: Sequence[Chunk]) -> list[Outcome]:
        *first_rows, total = itertools.accumulate((c.end - c.start for c in chunks), initial=0)
        carry = self._forward(chunks, bucket_for(total, self._sizes))
        # Add this to a position to get its row.
        offsets = {c.request: row - c.start for c, row in zip(chunks, first_rows, strict=True)}
        sampled = self._sample(carry, [c.request for c in chunks if c.samples], offsets)
        outcomes = []
        for request, _, end in chunks:
            token, logprobs = sampled.get(request, (None, None))
            scores = self._score(carry, request, request.positions_to_score(end), offsets[request])
            outcomes.append(Outcome(token, logprobs, list(scores)))
        return outcomes

    def warm_up(self) -> None:
        """Compile everything that a step can call, by running it on padding."""
        with progress("Compiling", len(self._sizes) + len(self._head.sizes)) as advance:
            for size in self._sizes:
                carry = self._forward([], size)
                self._head.logits(carry, [0])
                advance(1)
            for size in self._head.sizes:
                logits = self._head.logits(carry, [0] * size)
                jax.block_until_ready(rank(logits, self._sampler.sample(logits, []), [0]))
                advance(1)
        self._sampler.warm_up()

    def _forward(self, chunks: Sequence[Chunk], size: int) -> Carry:
        self.cache, carry = self.forward(self.cache, self._builder.build(chunks, size))
        return carry

    def _sample(
        self, carry: Carry, requests: list[Request], offsets: dict[Request, int]
    ) -> dict[Request, tuple[int, Logprobs | None]]:
        if not requests:
            carry.pre.block_until_ready()  # Or a long prompt's steps would all queue up at once.
            return {}
        logits = self._head.logits(carry, [offsets[r] + len(r.token_ids) - 1 for r in requests])
        tokens = self._sampler.sample(logits, requests)
        counts = [request.params.logprobs for request in requests]
        tokens, ranking = jax.device_get((tokens, rank(logits, tokens, counts)))
        return {
            request: (token, None if count is None else ranking.report(row, token, count))
            for row, (request, token, count) in enumerate(
                zip(requests, tokens.tolist(), counts, strict=False)
            )
        }

    def _score(
        self, carry: Carry, request: Request, positions: range, offset: int
    ) -> Iterator[Logprobs | np.ndarray]:
        for part in itertools.batched(positions, self._head.sizes[-1]):
            logits = self._head.logits(carry, [offset + position for position in part])
            if (count := request.params.prompt_logprobs) is None:
                yield from np.asarray(logits)[: len(part)]
                continue
            following = [request.token_ids[position + 1] for position in part]
            padded = jax.device_put(np.resize(np.array(following, np.int32), len(logits)))
            ranking = jax.device_get(rank(logits, padded, [count]))
            yield from (ranking.report(row, token, count) for row, token in enumerate(following))
