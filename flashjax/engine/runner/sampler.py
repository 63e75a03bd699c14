"""The head, the sampler and draft acceptance (vLLM's rejection sampler), as one executable.

A draft is accepted when it equals the token that is sampled in its place, so speculative decoding
changes no reply. The results go into the slots' state, from which the next step starts.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from flashjax.engine.runner.input_batch import InputBatch
from flashjax.engine.runner.logits import project
from flashjax.engine.runner.logits_processing import MaskBuffer, Masks, PenaltyState, penalize
from flashjax.engine.runner.padding import bucket_for, coarse_buckets
from flashjax.engine.runner.prepare import SamplerInputs
from flashjax.engine.runner.slots import Fields, SlotLayout, pack, unpack
from flashjax.engine.runner.token_choice import (
    Logits,
    LogitsProcessor,
    SamplingMetadata,
    Tokens,
    sample_tokens,
)
from flashjax.engine.step import GrammarMasks
from flashjax.model.transformer import ExecutionConfig
from flashjax.runtime.xla_options import step_options
from pallas_kernels.backend import Backend
from sharding.collectives import every_rank
from sharding.mesh import BY_RANK, BY_VOCAB, WHOLE, ByVocab, PerRank
from sharding.parallel_config import ParallelConfig


class SamplerOutput(NamedTuple):
    state: Int32[Array, "ranks slots words"]  # Every device has every rank's.
    logits: Logits  # Before any processing.
    tokens: Tokens


class Sampler:
    """Owns each slot's penalty state on the device. The model runner calls it once a step."""

    def __init__(
        self, layout: SlotLayout, vocab_size: int, execution: ExecutionConfig, bucket_ratio: int
    ) -> None:
        self._mesh = mesh = execution.mesh
        self.buckets = coarse_buckets(layout.sampled_rows, bucket_ratio)
        self._compiled = {size: compiled_sampler(layout, execution, size) for size in self.buckets}
        abstract = PenaltyState.abstract(mesh.data * layout.num_slots, vocab_size)
        self._penalties = mesh.zeros(abstract, BY_VOCAB)
        self._masks = MaskBuffer(layout, vocab_size, mesh)

    def sample(
        self,
        head: Any,
        hidden: Float[Array, "capacity hidden"],
        inputs: SamplerInputs,
        batch: InputBatch,
        masks: GrammarMasks,
    ) -> SamplerOutput:
        for segment in batch.ending:
            if segment.request.has_penalties:
                self._penalties = self._penalties.loaded(self._mesh, segment.request)
        counts, *fixed = self._penalties
        counts, sampled = self._compiled[bucket_for(batch.sampled_rows, self.buckets)](
            ByVocab(counts), ByVocab(fixed), self._masks.holding(masks), head, hidden, inputs
        )
        self._penalties = PenaltyState(counts, *fixed)
        return sampled

    def warm_up(self) -> None:
        self._penalties = self._penalties.loaded(self._mesh, None)
        self._masks.warm_up()


def compiled_sampler(layout: SlotLayout, execution: ExecutionConfig, size: int) -> Any:
    backend, mesh = execution.backend, execution.mesh
    static = {"layout": layout, "size": size, "backend": backend, "parallel": mesh.parallel}
    return _for_backend(backend).compiled(mesh, **static)


@functools.cache
def _for_backend(backend: Backend) -> PerRank:
    out = BY_VOCAB, SamplerOutput._make([WHOLE, BY_VOCAB, BY_RANK])
    return PerRank(_head, out, donate_argnums=0, compiler_options=step_options(backend))


def sampling_metadata(
    table: Fields, position: Int32[Array, " rows"], samples: Array
) -> SamplingMetadata:
    """From each row's entry of the table. Padding is greedy, which costs the least."""
    temperature = jnp.where(samples, table["temperature"], 0)
    cuts = table["top_k"], table["top_p"], table["min_p"]
    return SamplingMetadata(position, table["seed"], temperature, *cuts)


def _head(
    token_counts: ByVocab,
    fixed_penalties: ByVocab,
    masks: Masks,
    head: Any,
    hidden: Float[Array, "capacity hidden"],
    inputs: SamplerInputs,
    layout: SlotLayout,
    size: int,
    backend: Backend,
    parallel: ParallelConfig,
) -> tuple[Array, SamplerOutput]:
    logits = project(head, hidden[:size], backend)
    with jax.named_scope("sampler"):
        penalties = PenaltyState(token_counts.value, *fixed_penalties.value)
        state, (slot, depth, _) = unpack(inputs.state, layout.state), inputs.rows[:size].T
        samples, slot = slot >= 0, jnp.maximum(slot, 0)
        entries, position = inputs.table[slot], state["length"][slot] + depth
        table, mask_row = unpack(entries, layout.table), slot * (layout.num_drafts + 1) + depth

        def process(some: Logits, rows: Int32[Array, " rows"]) -> tuple[Logits, Array]:
            own = PenaltyState._make(array[slot[rows]] for array in penalties)
            is_before = jnp.arange(layout.num_drafts) < depth[rows, None]
            own = own.counting(parallel, state["drafts"][slot[rows]], is_before)
            masked, may_end = (
                masks.apply(parallel, some, mask_row[rows]),
                position >= table["min_length"],
            )
            return penalize(masked, own, unpack(entries[rows], layout.table), may_end[rows])

        applies = samples & ((table["has_penalties"] != 0) | masks.applies[mask_row])
        metadata = sampling_metadata(table, position, samples)
        tokens = sample_tokens(parallel, logits, metadata, LogitsProcessor(applies, process))
        state, is_kept = _accept(state, tokens)
        has_penalties = unpack(inputs.table, layout.table)["has_penalties"][:, None] != 0
        penalties = penalties.counting(parallel, state["tokens"], is_kept & has_penalties)
        every_state = every_rank(parallel, pack(state, layout.state))
        return penalties.token_counts, SamplerOutput(every_state, logits, tokens)


def _accept(state: Fields, sampled: Tokens) -> tuple[Fields, Bool[Array, "slots drafts+1"]]:
    """A row's token counts if every draft before it equals the token that was sampled there."""
    depth, lookback = jnp.arange(state["tokens"].shape[1]), state["history"].shape[1]
    tokens = sampled.at[state["first_row"][:, None] + depth].get(mode="clip")
    is_right = (tokens[:, :-1] == state["drafts"]) & (depth[:-1] < state["num_verified"][:, None])
    accepted = jnp.where(is_right, len(depth) - 1, depth[:-1]).min(1, initial=len(depth) - 1)
    count = (state["first_row"] >= 0) * (1 + accepted)
    latest = count[:, None] + jnp.arange(lookback)[::-1]
    return state | {
        "length": state["length"] + count,
        "history": jnp.take_along_axis(jnp.hstack([state["history"][:, ::-1], tokens]), latest, 1),
        "num_tokens": count,
        "tokens": jnp.take_along_axis(tokens, jnp.minimum(depth, accepted[:, None]), 1),
    }, depth < count[:, None]
