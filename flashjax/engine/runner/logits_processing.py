"""Penalties, biases and grammar masks, each device's for its own part of the vocabulary."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from flashjax.engine.runner.padding import bucket_for, buckets, for_one_rank
from flashjax.engine.runner.request_table import LARGEST, CachedRequestState
from flashjax.engine.runner.slots import Fields, SlotLayout
from flashjax.engine.runner.token_choice import Logits
from flashjax.engine.step import GrammarMasks
from sharding.collectives import vocab_start
from sharding.mesh import BY_VOCAB, ByVocab, DeviceMesh, Replicated, per_rank
from sharding.parallel_config import ParallelConfig

_MASK_BUCKET_RATIO = 4


class PenaltyState(NamedTuple):
    """What a slot's request adds to its logits. It is filled only for requests that use it."""

    token_counts: Int32[Array, "slots vocab"]  # 2 for each use in the reply, 1 for the prompt.
    bias: Float32[Array, "slots vocab"]
    ends: Bool[Array, "slots vocab"]  # Tokens that would end the reply.

    @classmethod
    def abstract(cls, slots: int, vocab_size: int) -> "PenaltyState":
        types = "int32", "float32", bool
        return cls._make(jax.ShapeDtypeStruct((slots, vocab_size), each) for each in types)

    def loaded(self, mesh: DeviceMesh, request: CachedRequestState | None) -> "PenaltyState":
        """With a request's row. These arrays are donated. None changes nothing, and compiles."""
        row: Any = jax.tree.map(lambda array: np.zeros(array.shape[1], array.dtype), self)
        if request:
            row.token_counts[request.token_ids[: request.prompt_length]] = 1
            np.add.at(row.token_counts, request.token_ids[request.prompt_length :], 2)
            bias = request.params.logit_bias or {}
            row.bias[list(bias)] = np.clip(list(bias.values()), -LARGEST, LARGEST)
            row.ends[list(request.end_tokens)] = True
        rank, slot = (request.rank, request.slot) if request else (0, len(self.bias))
        index = for_one_rank([slot], rank, mesh.data)
        return _set_row(mesh, ByVocab(self), index, Replicated(row), parallel=mesh.parallel)

    def counting(
        self,
        parallel: ParallelConfig,
        tokens: Int32[Array, "rows n"],
        counts: Bool[Array, "rows n"],
    ) -> "PenaltyState":
        """With some of these tokens added to each row's reply."""
        rows, shard = self.token_counts.shape
        where = jnp.arange(rows)[:, None], tokens - vocab_start(parallel, shard)
        added = self.token_counts.at[where].add(
            2 * counts, mode="drop", wrap_negative_indices=False
        )
        return self._replace(token_counts=added)


@per_rank(out=BY_VOCAB, donate_argnums=0)
def _set_row(
    penalties: ByVocab, slot: Int32[Array, " 1"], row: Replicated, parallel: ParallelConfig
) -> PenaltyState:
    def write(array: Array, whole: Array) -> Array:
        own = lax.dynamic_slice_in_dim(whole, vocab_start(parallel, array.shape[1]), array.shape[1])
        return array.at[slot[0]].set(own)

    return jax.tree.map(write, penalties.value, row.value)


def penalize(
    logits: Logits, state: PenaltyState, table: Fields, may_end: Array
) -> tuple[Logits, Bool[Array, " rows"]]:
    """As `LogitsProcessor.run`. Every argument has an entry for each row."""
    presence, frequency, repetition = (
        table[name][:, None] for name in ("presence", "frequency", "repetition")
    )
    token_counts, masked, biased = state.token_counts, logits == -jnp.inf, logits + state.bias
    weakened = jnp.where(biased > 0, biased / repetition, biased * repetition)
    result = jnp.where(token_counts > 0, weakened, biased).clip(-LARGEST, LARGEST)
    result -= frequency * (token_counts // 2) + presence * (token_counts > 1)
    too_early = masked | (state.ends & ~may_end[:, None])
    # A grammar that can only end overrules min_tokens.
    only_ends = too_early.all(1)
    result = jnp.where(jnp.where(only_ends[:, None], masked, too_early), -jnp.inf, result)
    applies = table["has_penalties"] != 0
    return jnp.where(applies[:, None] & (logits < jnp.inf), result, logits), applies & only_ends


class Masks(NamedTuple):
    """A bitmask for each slot and number of drafts before the row, as the sampler takes them."""

    words: UInt32[Array, "slots*(drafts+1) words"]
    applies: Bool[Array, " slots*(drafts+1)"]

    @classmethod
    def abstract(cls, layout: SlotLayout, ranks: int, vocab_size: int) -> "Masks":
        rows, words = ranks * layout.num_slots * (layout.num_drafts + 1), math.ceil(vocab_size / 32)
        return cls._make(map(jax.ShapeDtypeStruct, [(rows, words), (rows,)], ["uint32", bool]))

    def apply(
        self, parallel: ParallelConfig, logits: Logits, rows: Int32[Array, " rows"]
    ) -> Logits:
        ids = jnp.arange(logits.shape[1]) + vocab_start(parallel, logits.shape[1])
        bits = self.words[rows][:, ids // 32] >> (ids % 32).astype(jnp.uint32) & 1
        return jnp.where((bits != 0) | ~self.applies[rows, None], logits, -jnp.inf)


class MaskBuffer:
    """Keeps the masks' arrays on the device, so that a step uploads only the masks that it has."""

    def __init__(self, layout: SlotLayout, vocab_size: int, mesh: DeviceMesh) -> None:
        self._layout, self._mesh = layout, mesh
        self._none = mesh.zeros(Masks.abstract(layout, mesh.data, vocab_size))
        self._buckets = buckets(len(self._none.applies) // mesh.data, _MASK_BUCKET_RATIO)

    def holding(self, masks: GrammarMasks) -> Masks:
        if not masks:
            return self._none
        by_rank: list[dict[int, Any]] = [{} for _ in range(self._mesh.data)]
        for index, own in masks.items():
            rank, slot = divmod(index, self._layout.num_slots)
            rows = enumerate(own, slot * (self._layout.num_drafts + 1))
            by_rank[rank] |= {row: mask for row, mask in rows if mask is not None}
        most = max(map(len, by_rank))
        return self._upload(by_rank, bucket_for(most, self._buckets)) if most else self._none

    def warm_up(self) -> None:
        for size in self._buckets:
            self._upload([], size)

    def _upload(self, by_rank: list[dict[int, Any]], size: int) -> Masks:
        mesh, (total, width) = self._mesh, self._none.words.shape
        words = np.zeros((mesh.data * size, width), np.uint32)
        rows = np.full(len(words), total, np.int32)
        for rank, own in enumerate(by_rank):
            for at, (row, mask) in enumerate(own.items(), rank * size):
                rows[at], words[at] = row, mask[:width]
        masks: Masks = _write_masks(mesh, self._none.words, rows, words)
        self._none = self._none._replace(words=masks.words)
        return masks


@per_rank(donate_argnums=0)
@jax.named_scope("grammar")
def _write_masks(buffer: Array, rows: Int32[Array, " n"], words: UInt32[Array, "n words"]) -> Masks:
    return Masks(buffer.at[rows].set(words), jnp.zeros(len(buffer), bool).at[rows].set(True))
