"""Running DSpark straight after the sampler, from its results on the device."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from flashjax.cache.layout import Cache
from flashjax.config import ModelConfig
from flashjax.engine.batch import Batch, bucket_for, buckets
from flashjax.engine.forward import Program, executable
from flashjax.engine.sampling import Block, Settings, Verdict, choose, pack_settings, rows_of
from flashjax.engine.scheduler import Limits
from flashjax.model import stages
from flashjax.model.context import Carry
from flashjax.model.dspark import Draft
from flashjax.model.paged import Tokens
from flashjax.model.transformer import Transformer
from pallas_kernels.backend import Backend


class Drafting:
    def __init__(self, model: Transformer, limits: Limits, fused: bool) -> None:
        self._config, self._dtype = model.config, model.numerics.dtype
        self.sizes = buckets(min(limits.max_num_seqs, limits.max_num_batched_tokens))
        self._embedding = model.embed.stored
        self._blocks = Program(model.drafter.stages(), model, fused, model.config.dspark_block_size)
        self._head_weights, structure = jax.tree.flatten((model.drafter.head, model.head))
        self._head = _compiled_head(structure, model.numerics.backend)

    def __call__(
        self, cache: Cache, blocks: Sequence[Block], verdict: Verdict, size: int | None = None
    ) -> tuple[Cache, Draft]:
        """Draft on from the last token that each request is about to get."""
        size = size or bucket_for(len(blocks), self.sizes)
        sequences = np.zeros((5, self.sizes[-1]), np.int32)
        for index, ((request, _), rows) in enumerate(zip(blocks, rows_of(blocks), strict=True)):
            place = request.slot, request.route.decoder_start, len(request.token_ids)
            sequences[:, index] = (*place, rows.start, rows.stop)
        latest = _latest_tokens(verdict, sequences)
        fields, carry = _draft_blocks(self._embedding, latest, size, self._config, self._dtype)
        cache, carry = self._blocks(cache, carry, Batch(fields, {}))
        plain = [Block(request) for request, _ in blocks]
        settings = pack_settings(plain, size, self._config.vocab_size)
        return cache, self._head(self._head_weights, carry, fields, *settings)


@jax.jit
def _latest_tokens(
    verdict: Verdict, sequences: Int32[Array, "5 capacity"]
) -> Int32[Array, "4 capacity"]:
    """At one fixed size, so that the counts of rows and of sequences compile apart."""
    slot, window_start, length, first_row, end_row = sequences
    row = jnp.arange(len(verdict.tokens))
    own = (first_row[:, None] <= row) & (row < end_row[:, None])
    accepted = (own & verdict.stands).sum(1) - 1
    position = jnp.where(accepted >= 0, length + accepted, -1)
    return jnp.stack(
        [slot, window_start, position, verdict.tokens[first_row + jnp.maximum(accepted, 0)]]
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _draft_blocks(
    embedding: Array, latest: Int32[Array, "4 capacity"], size: int, config: ModelConfig, dtype: str
) -> tuple[Int32[Array, "ranks fields tokens"], Carry]:
    """Each sequence's latest token, followed by noise."""
    block = config.dspark_block_size
    slot, window_start, start, token = latest[:, :size].repeat(block, 1)
    index, zeros = jnp.arange(size * block) % block, jnp.zeros_like(slot)
    tokens = Tokens(
        id=jnp.where(index == 0, token, config.dspark_noise_token_id),
        position=jnp.where(start >= 0, start + index, -1),
        slot=slot,
        page=zeros,
        chunk_start=start,
        chunk_end=start + block,
        window_start=window_start,
        in_image=zeros,
    )
    return jnp.stack(tokens).astype(jnp.int32)[None], stages.embed(
        embedding, tokens.id, config, dtype
    )


@functools.cache
def _compiled_head(structure: Any, backend: Backend) -> Any:
    def draft_head(
        weights: list[Array], carry: Carry, fields: Array, integers: Array, floats: Array
    ) -> Draft:
        own, shared = jax.tree.unflatten(structure, weights)
        settings = Settings(*integers, *floats)
        first = Tokens(*fields[0].reshape(len(fields[0]), len(settings.slot), -1)[..., 0])

        def with_the_samplers_noise(logits: Array, index: Array) -> Array:
            return choose(logits, settings._replace(position=first.position + 1 + index))

        return own(carry, shared, first.id, with_the_samplers_noise, backend)

    return executable(draft_head, backend)
