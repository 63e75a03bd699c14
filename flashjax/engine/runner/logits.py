"""From the final hidden states to logits and logprobs, for the few rows that need them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from flashjax.engine.runner.padding import bucket_for, buckets, max_rows_per_rank, row_offsets
from flashjax.engine.step import RankedLogprobs
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.runtime.xla_options import compiler_options
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import matmul
from sharding.collectives import all_gather_logits
from sharding.mesh import DeviceMesh, PerRank, per_rank

_LEAST_CAPACITY = 32  # Each pass over a prompt's rows reads the whole head.
_TOP = 20  # Alternatives ranked on the device. For more, the host fetches the whole row.


class Head:
    """Rows pass through a buffer of one size, which avoids a compile for each pair of buckets."""

    def __init__(self, model: Transformer, limits: SchedulerConfig) -> None:
        self.buckets = buckets(max(limits.sampled_rows, _LEAST_CAPACITY), limits.bucket_ratio)
        self._mesh = model.execution.mesh
        self.project = _compiled_projection(model.execution.backend, self._mesh)

    def logits(
        self, weight: Any, carry: Carry, rows: Sequence[int]
    ) -> Float32[Array, "ranks*bucket vocab"]:
        """Each rank's rows come first in its part of the result, in order."""
        mesh, capacity = self._mesh, self.buckets[-1]
        ranks, local = np.divmod(rows, len(carry.pre) // mesh.data)
        runs = [(rank, 1) for rank in ranks.tolist()]
        index = np.zeros(mesh.data * capacity, np.int32)
        index[row_offsets(runs, capacity)] = local
        hidden = _final_hidden(mesh, carry.input, index)
        size = bucket_for(max_rows_per_rank(runs), self.buckets)
        return self.project(mesh, weight, hidden, size=size)


@per_rank()
def _final_hidden(
    hidden: Float[Array, "tokens hidden"], rows: Int32[Array, " capacity"]
) -> Float[Array, "capacity hidden"]:
    return hidden[rows]


@functools.cache
def _compiled_projection(backend: Backend, mesh: DeviceMesh) -> PerRank:
    @jax.named_scope("head")
    def head(weight: Any, hidden: Array, size: int) -> Float32[Array, "size vocab"]:
        return all_gather_logits(mesh.parallel, matmul(hidden[:size, None], weight[...], backend))

    return PerRank(head, compiler_options=compiler_options(backend))


class LogprobsArrays(NamedTuple):
    """Logprobs of a batch of rows."""

    chosen: Float32[Array, " rows"]
    rank: Int32[Array, " rows"]
    top: Float32[Array, "rows top"]
    top_ids: Int32[Array, "rows top"]
    everything: Float32[Array, "rows vocab"] | None

    def report(self, row: int, token: int, count: int) -> RankedLogprobs:
        """On the host: the token's own logprob, then the `count` likeliest, or all for -1."""
        if 0 <= count <= _TOP:
            ids, values = self.top_ids[row, :count].tolist(), self.top[row, :count].tolist()
        else:
            assert self.everything is not None
            everything = np.asarray(self.everything[row])
            order = np.argsort(-everything, kind="stable")[: None if count < 0 else count]
            ids, values = order.tolist(), everything[order].tolist()
        report = RankedLogprobs(zip([token, *ids], [float(self.chosen[row]), *values], strict=True))
        report.rank = int(self.rank[row])
        return report


def compute_logprobs(
    mesh: DeviceMesh,
    logits: Float32[Array, "rows vocab"],
    tokens: Int32[Array, " rows"],
    counts: Sequence[int | None],
) -> LogprobsArrays | None:
    """As much as the rows' `logprobs` settings call for."""
    wanted = [count for count in counts if count is not None]
    if not wanted:
        return None
    arrays: LogprobsArrays = _logprobs(mesh, logits, tokens)
    return arrays._replace(everything=None) if 0 <= min(wanted) <= max(wanted) <= _TOP else arrays


@per_rank()
@jax.named_scope("logprobs")
def _logprobs(
    logits: Float32[Array, "rows vocab"], tokens: Int32[Array, " rows"]
) -> LogprobsArrays:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], 1)[:, 0]
    rank = 1 + (logprobs > chosen[:, None]).sum(1, jnp.int32)
    top, top_ids = jax.lax.top_k(logprobs, min(_TOP, logits.shape[1]))
    return LogprobsArrays(chosen, rank, top, top_ids, logprobs)
