"""From the stream to logits and logprobs, for the few rows of a step that need them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from flashjax.completion import Logprobs
from flashjax.engine.batch import bucket_for, buckets
from flashjax.engine.forward import executable
from flashjax.model.context import Carry
from flashjax.model.hyper import collapse
from flashjax.model.parameters import RMSNorm
from flashjax.model.transformer import Transformer
from pallas_kernels.backend import Backend
from pallas_kernels.dense import dense_product

_LEAST_CAPACITY = 32  # Each pass over a prompt's rows reads the whole head.
_TOP = 20  # Alternatives ranked on the device. For more, the host fetches the whole row.


class Head:
    """Rows pass through a buffer of one size, so step sizes and row counts compile apart."""

    def __init__(self, model: Transformer, most_rows: int) -> None:
        self.sizes = buckets(max(most_rows, _LEAST_CAPACITY))
        self._norm, self._weight = jax.tree.flatten(model.norm), model.head.stored
        self._project = _compiled_projection(model.numerics.backend)

    def logits(self, carry: Carry, rows: Sequence[int]) -> Float32[Array, "bucket vocab"]:
        index = np.zeros(self.sizes[-1], np.int32)
        index[: len(rows)] = rows
        hidden = _final_hidden(*self._norm, carry, index)
        logits: Array = self._project(self._weight, hidden, bucket_for(len(rows), self.sizes))
        return logits


@functools.partial(jax.jit, static_argnums=1)
def _final_hidden(
    weights: list[Array], structure: Any, carry: Carry, rows: Int32[Array, " capacity"]
) -> Float[Array, "capacity hidden"]:
    norm: RMSNorm = jax.tree.unflatten(structure, weights)
    return norm(collapse(jax.tree.map(lambda array: array[rows], carry)))


@functools.cache
def _compiled_projection(backend: Backend) -> Any:
    @jax.named_scope("head")
    def head(weight: Array, hidden: Array, size: int) -> Float32[Array, "size vocab"]:
        return dense_product(hidden[:size, None], weight, backend)

    return executable(head, backend, static_argnums=2)


class Ranking(NamedTuple):
    """Logprobs of a batch of rows."""

    chosen: Float32[Array, " rows"]
    top: Float32[Array, "rows top"]
    top_ids: Int32[Array, "rows top"]
    everything: Float32[Array, "rows vocab"] | None

    def report(self, row: int, token: int, count: int) -> Logprobs:
        """On the host: the token's own logprob, then the `count` likeliest, or all for -1."""
        if 0 <= count <= _TOP:
            ids, values = self.top_ids[row, :count].tolist(), self.top[row, :count].tolist()
        else:
            assert self.everything is not None
            everything = np.asarray(self.everything[row])
            order = np.argsort(-everything, kind="stable")[: None if count < 0 else count]
            ids, values = order.tolist(), everything[order].tolist()
        return {token: float(self.chosen[row]), **dict(zip(ids, values, strict=True))}


def rank(
    logits: Float32[Array, "rows vocab"],
    tokens: Int32[Array, " rows"],
    counts: Sequence[int | None],
) -> Ranking | None:
    """As much as the rows' `logprobs` settings call for."""
    wanted = [count for count in counts if count is not None]
    if not wanted:
        return None
    ranking: Ranking = _rank(logits, tokens)
    return ranking._replace(everything=None) if 0 <= min(wanted) <= max(wanted) <= _TOP else ranking


@jax.jit
@jax.named_scope("logprobs")
def _rank(logits: Float32[Array, "rows vocab"], tokens: Int32[Array, " rows"]) -> Ranking:
    logprobs = jax.nn.log_softmax(logits)
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], 1)[:, 0]
    return Ranking(chosen, *jax.lax.top_k(logprobs, min(_TOP, logits.shape[1])), logprobs)
