"""Running the DSpark drafter straight after the sampler, from the slots' state on the device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from flashjax.cache.layout import Cache
from flashjax.config import ModelConfig
from flashjax.engine.runner.executables import run_calls
from flashjax.engine.runner.host_experts.runner import HostExpertRunner
from flashjax.engine.runner.host_experts.stage_program import stage_program
from flashjax.engine.runner.padding import bucket_for, coarse_buckets
from flashjax.engine.runner.prepare import Batch
from flashjax.engine.runner.sampler import sampling_metadata
from flashjax.engine.runner.slots import SlotLayout, pack, unpack
from flashjax.engine.runner.token_choice import sample_tokens
from flashjax.engine.runner.weights import ModelWeights, StageWeights
from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.dspark import DrafterOutput
from flashjax.model.paged_context import TokenMetadata
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.runtime.xla_options import step_options
from pallas_kernels.backend import Backend
from sharding.collectives import every_rank, own_rank
from sharding.mesh import BY_RANK, WHOLE, DeviceMesh, Replicated, per_rank
from sharding.parallel_config import DATA, TENSOR, ParallelConfig

_SPECS = WHOLE, DrafterOutput._make([BY_RANK, BY_RANK, jax.P(DATA, None, TENSOR)])

type State = Int32[Array, "ranks slots words"]


class DSparkRunner:
    def __init__(
        self,
        model: Transformer,
        layout: SlotLayout,
        limits: SchedulerConfig,
        fused: bool,
        host_experts: HostExpertRunner | None,
    ) -> None:
        assert model.drafter is not None
        execution, mesh = model.execution, model.execution.mesh
        seqs = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self.buckets = coarse_buckets(seqs, limits.bucket_ratio)
        self.blocks = stage_program(model, "drafter", math.inf if fused else 0, mesh, host_experts)
        fused = fused and not host_experts
        structure = jax.tree.structure((model.drafter.head, model.head))
        self._head = _compiled_head(structure, layout, execution.backend, mesh, fused)
        static = {"layout": layout, "config": model.config, "dtype": execution.dtype}
        self._embeds = {
            size: _draft_blocks.compiled(mesh, size=size, parallel=mesh.parallel, **static)
            for size in self.buckets
        }
        self._fused = {
            size: self.blocks.fused_with(_drafter, embed, self._head, out=(BY_RANK, *_SPECS))
            for size, embed in self._embeds.items()
            if fused
        }

    def __call__(
        self, weights: ModelWeights, cache: Cache, table: Array, state: State, sequences: int
    ) -> tuple[Cache, State, DrafterOutput]:
        """Draft on from each slot that has just sampled. No rank has more than `sequences`.

        The drafts go into the state. The last result has them too, in the order of the slots.
        """
        size, others = bucket_for(sequences, self.buckets), (weights.embedding, weights.draft_head)
        if self._fused:
            return self._fused[size](size, weights.drafter, cache, others, table, state)
        batch, carry, slots = self._embeds[size](weights.embedding, table, Replicated(state))
        *_, (cache, carry) = self.blocks.run(weights.drafter, cache, carry, batch)
        state, drafts = self._head(weights.draft_head, carry, slots, table, Replicated(state))
        return cache, state, drafts

    def lowerings(
        self, weights: ModelWeights, cache: Cache, table: Any, state: Any
    ) -> dict[Any, Callable[[], Any]]:
        """The layers' executables, for each bucket in turn. The arrays may be abstract."""
        operands = weights.drafter, cache, (weights.embedding, weights.draft_head), table, state
        found: dict[Any, Callable[[], Any]]
        found = {each: functools.partial(each.lower, *operands) for each in self._fused.values()}
        for embed in () if self._fused else self._embeds.values():
            inputs = embed.eval_shape(weights.embedding, table, Replicated(state))
            batch, carry, _ = self.blocks.mesh.abstract(inputs)
            found |= self.blocks.lowerings(weights.drafter, cache, carry, batch)
        return found


def _drafter(
    embed: Any,
    head: Any,
    calls: Any,
    weights: StageWeights,
    cache: Cache,
    others: Any,
    table: Array,
    state: State,
) -> tuple[Cache, State, DrafterOutput]:
    embedding, head_weights = others
    batch, carry, slots = embed(embedding, table, Replicated(state))
    cache, carry = run_calls(calls, weights, cache, carry, batch)
    state, drafts = head(head_weights, carry, slots, table, Replicated(state))
    return cache, state, drafts


@per_rank()
def _draft_blocks(
    embedding: Any,
    table_words: Int32[Array, "slots words"],
    every_state: Replicated,
    size: int,
    layout: SlotLayout,
    config: ModelConfig,
    dtype: str,
    parallel: ParallelConfig,
) -> tuple[Batch, Carry, Int32[Array, " size"]]:
    """Each sequence's latest token, followed by noise; and each one's slot, or -1."""
    state = unpack(own_rank(parallel, every_state.value), layout.state)
    before = (state["num_tokens"] > 0).cumsum()
    slots = (jnp.arange(size)[:, None] >= before).sum(1)
    slots = jnp.where(slots < layout.num_slots, slots, -1)

    block = config.dspark_block_size
    is_real, slot = (slots >= 0).repeat(block), jnp.maximum(slots, 0).repeat(block)
    start, index = state["length"][slot] - 1, jnp.arange(size * block) % block
    tokens = TokenMetadata(
        id=jnp.where(index == 0, state["history"][slot, 0], config.dspark_noise_token_id),
        position=jnp.where(is_real, start + index, -1),
        slot=slot,
        page=jnp.zeros_like(slot),
        chunk_start=start,
        chunk_end=start + block,
        window_start=unpack(table_words, layout.table)["decoder_start"][slot],
        in_image=jnp.zeros_like(slot),
    )
    carry = stages.embed(embedding[...], tokens.id, config, dtype, parallel)
    return Batch(jnp.stack(tokens).astype(jnp.int32)[None], {}), carry, slots


@functools.cache
def _compiled_head(
    structure: Any, layout: SlotLayout, backend: Backend, mesh: DeviceMesh, fused: bool
) -> Any:
    parallel = mesh.parallel

    def draft(
        heads: Any, carry: Carry, slots: Array, table_words: Array, every_state: Replicated
    ) -> tuple[State, DrafterOutput]:
        own, shared = heads
        state = unpack(own_rank(parallel, every_state.value), layout.state)
        table, length = unpack(table_words[slots], layout.table), state["length"][slots]

        def with_the_samplers_noise(logits: Array, index: Array) -> Array:
            metadata = sampling_metadata(table, length + index, slots >= 0)
            return jnp.maximum(sample_tokens(parallel, logits, metadata, is_a_guess=True), 0)

        drafts = own(carry, shared, state["history"][slots, 0], with_the_samplers_noise, backend)
        survival = jnp.nan_to_num(jax.nn.sigmoid(drafts.confidence)).cumprod(1)
        for name, new in ("drafts", drafts.tokens), ("survival", survival):
            state[name] = (
                state[name]
                .at[slots]
                .set(new[:, : layout.num_drafts], mode="drop", wrap_negative_indices=False)
            )
        return every_rank(parallel, pack(state, layout.state)), drafts

    def draft_head(weights: list[Array], *arrays: Any) -> tuple[State, DrafterOutput]:
        return mesh.map(draft, jax.tree.unflatten(structure, weights), *arrays, out=_SPECS)

    options = None if fused else step_options(backend)
    return jax.jit(draft_head, out_shardings=mesh.shardings(_SPECS), compiler_options=options)
