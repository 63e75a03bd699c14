"""From the final hidden states to logits and logprobs, for the few rows that need them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from flashjax.engine.runner.padding import bucket_for, coarse_buckets, for_one_rank
from flashjax.engine.runner.request_table import Segment
from flashjax.engine.runner.token_choice import Logits, Tokens
from flashjax.engine.step import RankedLogprobs
from flashjax.model.layers import values_of
from flashjax.model.transformer import ExecutionConfig
from flashjax.planning.limits import SchedulerConfig
from flashjax.runtime.xla_options import step_options
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import matmul
from sharding.collectives import exchange, vocab_start
from sharding.mesh import BY_RANK, BY_VOCAB, ByVocab, DeviceMesh, PerRank, per_rank
from sharding.parallel_config import ParallelConfig

_LEAST_SCORED = 32  # Each pass over a prompt's rows reads the whole head.
_TOP = 20  # Alternatives ranked on the device. For more, the host fetches the whole row.


@jax.named_scope("head")
def project(weight: Any, hidden: Float[Array, "rows hidden"], backend: Backend) -> Logits:
    """This device's part of the vocabulary."""
    return matmul(hidden[:, None], values_of(weight), backend)


class LogprobsArrays(NamedTuple):
    """Logprobs of a batch of rows. The first column is the row's own token, then the likeliest."""

    ids: Int32[Array, "rows 1+top"]
    values: Float32[Array, "rows 1+top"]
    rank: Int32[Array, " rows"]
    everything: Float32[Array, "rows vocab"] | None

    def reports(self, rows: Sequence[int], counts: Sequence[int]) -> list[RankedLogprobs]:
        """On the host: for each row, its token's logprob, then the `count` likeliest (-1: all)."""
        index = np.asarray(rows, int), slice(max(counts, default=0) + 1 or 1)
        columns = (
            self.ids[index].tolist(),
            self.values[index].tolist(),
            self.rank[index[0]].tolist(),
        )
        reports = []
        for row, count, ids, values, rank in zip(rows, counts, *columns, strict=True):
            if 0 <= count <= _TOP:
                del ids[count + 1 :], values[count + 1 :]
            else:
                assert self.everything is not None
                order = np.argsort(-self.everything[row], kind="stable")[
                    : None if count < 0 else count
                ]
                ids[1:], values[1:] = order.tolist(), self.everything[row, order].tolist()
            report = RankedLogprobs(zip(ids, values, strict=True))
            report.rank = rank
            reports += [report]
        return reports


def fetch_logprobs(
    mesh: DeviceMesh, logits: Logits, tokens: Tokens, counts: Sequence[int]
) -> Callable[[], LogprobsArrays]:
    """As much as these `logprobs` settings call for. The result waits for the device."""
    arrays: LogprobsArrays = _logprobs(mesh, ByVocab(logits), tokens, parallel=mesh.parallel)
    is_top = 0 <= min(counts) <= max(counts) <= _TOP
    return mesh.fetch_later(arrays._replace(everything=None) if is_top else arrays)


@per_rank(out=LogprobsArrays._make([BY_RANK, BY_RANK, BY_RANK, BY_VOCAB]))
@jax.named_scope("logprobs")
def _logprobs(shard: ByVocab, tokens: Tokens, parallel: ParallelConfig) -> LogprobsArrays:
    logits = shard.value
    ids = jnp.arange(logits.shape[1]) + vocab_start(parallel, logits.shape[1])
    shifted = logits - exchange(parallel, logits.max(1))[0].max(0)[:, None]
    logprobs = shifted - jnp.log(exchange(parallel, jnp.exp(shifted).sum(1))[0].sum(0))[:, None]
    own = jnp.where(ids == tokens[:, None], logprobs, -jnp.inf).max(1)
    chosen = exchange(parallel, own)[0].max(0)[:, None]
    rank = 1 + exchange(parallel, (logprobs > chosen).sum(1, jnp.int32))[0].sum(0)

    top, places = jax.lax.top_k(logprobs, min(_TOP, logits.shape[1]))
    top, top_ids = (jnp.hstack(list(each)) for each in exchange(parallel, top, ids[places]))
    if parallel.tensor > 1:
        top, places = jax.lax.top_k(top, min(_TOP, top.shape[1]))
        top_ids = jnp.take_along_axis(top_ids, places, 1)
    return LogprobsArrays(
        jnp.column_stack([tokens, top_ids]), jnp.hstack([chosen, top]), rank, logprobs
    )


class PromptScorer:
    """Prompt logprobs, or whole rows of logits for a request that captures them."""

    def __init__(self, execution: ExecutionConfig, limits: SchedulerConfig) -> None:
        sizes = coarse_buckets(max(limits.sampled_rows, _LEAST_SCORED), limits.bucket_ratio)
        self.buckets = [size for size in sizes if size >= _LEAST_SCORED]
        self._mesh, self._project = execution.mesh, _compiled_head(execution.backend)

    def score(
        self, head: Any, hidden: Float[Array, "tokens hidden"], segment: Segment, positions: range
    ) -> Iterator[RankedLogprobs | np.ndarray]:
        mesh, request = self._mesh, segment.request
        zero = segment.row % (len(hidden) // mesh.data) - segment.start
        for part in itertools.batched(positions, self.buckets[-1]):
            size = bucket_for(len(part), self.buckets)
            logits = self.logits(head, hidden, request.rank, zero + part[0], size)
            rows = range(request.rank * size, request.rank * size + len(part))
            if (count := request.params.prompt_logprobs) is None:
                yield from np.asarray(mesh.fetch(logits))[rows.start : rows.stop]
                continue
            following = np.zeros(len(logits), np.int32)
            following[rows.start : rows.stop] = request.token_ids[part[0] + 1 : part[-1] + 2]
            logprobs = fetch_logprobs(mesh, logits, mesh.put(following), [count])()
            yield from logprobs.reports(rows, [count] * len(rows))

    def logits(self, head: Any, hidden: Array, rank: int, first_row: int, size: int) -> Logits:
        """By way of a buffer of one size, which avoids a compile for each pair of buckets."""
        mesh = self._mesh
        rows = for_one_rank(range(first_row, first_row + self.buckets[-1]), rank, mesh.data)
        return self._project(mesh, head, _rows_to_score(mesh, hidden, rows), size=size)


@per_rank()
def _rows_to_score(hidden: Float[Array, "tokens hidden"], rows: Int32[Array, " capacity"]) -> Array:
    return hidden[rows]


@functools.cache
def _compiled_head(backend: Backend) -> PerRank:
    def head(weight: Any, hidden: Float[Array, "capacity hidden"], size: int) -> Logits:
        return project(weight, hidden[:size], backend)

    return PerRank(head, BY_VOCAB, compiler_options=step_options(backend))
