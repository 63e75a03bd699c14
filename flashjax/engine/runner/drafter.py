"""Running the DSpark drafter straight after the sampler, from its results on the device."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from flashjax.cache.layout import Cache
from flashjax.config import ModelConfig
from flashjax.engine.runner import padding, sampler
from flashjax.engine.runner.executables import StageProgram
from flashjax.engine.runner.input_batch import Batch
from flashjax.engine.runner.padding import bucket_for, buckets, fields_by_rank, row_offsets
from flashjax.engine.runner.sampler import SampleRequest, SamplerOutput, rows_of
from flashjax.engine.runner.weights import ModelWeights
from flashjax.engine.step import DraftTokens
from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.dspark import DrafterOutput
from flashjax.model.paged_context import TokenMetadata
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.runtime.xla_options import compiler_options
from pallas_kernels.backend import Backend
from sharding.mesh import DeviceMesh, per_rank


class DSparkRunner:
    def __init__(self, model: Transformer, limits: SchedulerConfig, fused: bool) -> None:
        assert model.drafter is not None
        self._config, self._dtype = model.config, model.execution.dtype
        seqs = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self.buckets, self._mesh = buckets(seqs, limits.bucket_ratio), model.execution.mesh
        self.blocks = StageProgram(model, "drafter", fused)
        structure = jax.tree.structure((model.drafter.head, model.head))
        self.head = _compiled_head(structure, model.execution.backend, self._mesh)

    def __call__(
        self,
        weights: ModelWeights,
        cache: Cache,
        requests: Sequence[SampleRequest],
        sampled: SamplerOutput,
        size: int | None = None,
    ) -> tuple[Cache, DrafterOutput]:
        """Draft on from the last token that each request is about to get.

        The result has a row for each request, laid out by rank.
        """
        mesh, config, capacity = self._mesh, self._config, self.buckets[-1]
        plain = [SampleRequest(request) for request, _ in requests]
        each = len(sampled.tokens) // mesh.data
        most = padding.max_rows_per_rank(sampler.sampled_rows(plain))
        size = size or bucket_for(most, self.buckets)
        sequences = np.zeros((5, mesh.data * capacity), np.int32)
        places = zip(requests, rows_of(plain, capacity), rows_of(requests, each), strict=True)
        for (request, drafts), column, rows in places:
            first = rows.start % each
            place = request.slot, request.replay_plan.decoder_start, len(request.token_ids)
            sequences[:, column.start] = (*place, first, first + len(drafts) + 1)
        latest = _latest_tokens(mesh, sampled, fields_by_rank(sequences, mesh.data))
        fields, carry = _draft_blocks(
            mesh, weights.embedding, latest, size=size, config=config, dtype=self._dtype, mesh=mesh
        )
        cache, carry = self.blocks(weights, cache, carry, Batch(fields, {}))
        metadata = sampler.pack_metadata(plain, size, config.vocab_size, mesh.data)
        return cache, self.head(weights.draft_head, carry, fields, *metadata)

    def draft_tokens(
        self, requests: Sequence[SampleRequest], tokens: np.ndarray, confidence: np.ndarray
    ) -> dict[int, DraftTokens]:
        """On the host, from what a call gave for these requests."""
        probs = np.nan_to_num((1 + np.tanh(confidence / 2)) / 2)  # The sigmoid, with no overflow.
        rows = row_offsets([(r.rank, 1) for r, _ in requests], len(tokens) // self._mesh.data)
        pairs = zip(requests, tokens[rows].tolist(), probs[rows].tolist(), strict=True)
        return {request.id: DraftTokens(*own) for (request, _), *own in pairs}


@per_rank()
def _latest_tokens(
    sampled: SamplerOutput, sequences: Int32[Array, "5 capacity"]
) -> Int32[Array, "4 capacity"]:
    """At one fixed size, which avoids a compile for each pair of row and sequence buckets."""
    slot, window_start, length, first_row, end_row = sequences
    row = jnp.arange(len(sampled.tokens))
    own = (first_row[:, None] <= row) & (row < end_row[:, None])
    accepted = (own & sampled.accepted).sum(1) - 1
    position = jnp.where(accepted >= 0, length + accepted, -1)
    token = sampled.tokens[first_row + jnp.maximum(accepted, 0)]
    return jnp.stack([slot, window_start, position, token])


@per_rank()
def _draft_blocks(
    embedding: Any,
    latest: Int32[Array, "4 capacity"],
    size: int,
    config: ModelConfig,
    dtype: str,
    mesh: DeviceMesh,
) -> tuple[Int32[Array, "ranks fields tokens"], Carry]:
    """Each sequence's latest token, followed by noise."""
    block = config.dspark_block_size
    slot, window_start, start, token = latest[:, :size].repeat(block, 1)
    index, zeros = jnp.arange(size * block) % block, jnp.zeros_like(slot)
    tokens = TokenMetadata(
        id=jnp.where(index == 0, token, config.dspark_noise_token_id),
        position=jnp.where(start >= 0, start + index, -1),
        slot=slot,
        page=zeros,
        chunk_start=start,
        chunk_end=start + block,
        window_start=window_start,
        in_image=zeros,
    )
    carry = stages.embed(embedding[...], tokens.id, config, dtype, mesh.parallel)
    return jnp.stack(tokens).astype(jnp.int32)[None], carry


@functools.cache
def _compiled_head(structure: Any, backend: Backend, mesh: DeviceMesh) -> Any:
    def draft(heads: Any, carry: Carry, fields: Array, ints: Array, floats: Array) -> DrafterOutput:
        own, shared = heads
        metadata = sampler.SamplingMetadata(*ints, *floats)
        first = TokenMetadata(*fields[0].reshape(len(fields[0]), len(metadata.slot), -1)[..., 0])

        def with_the_samplers_noise(logits: Array, index: Array) -> Array:
            return sampler.sample_tokens(
                logits, metadata._replace(position=first.position + 1 + index)
            )

        return own(carry, shared, first.id, with_the_samplers_noise, backend, mesh.parallel)

    def draft_head(weights: list[Array], *arrays: Any) -> DrafterOutput:
        return mesh.map(draft, jax.tree.unflatten(structure, weights), *arrays)

    options = compiler_options(backend)
    return jax.jit(draft_head, out_shardings=mesh.by_rank, compiler_options=options)
