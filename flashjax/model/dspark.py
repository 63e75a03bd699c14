"""DSpark, the drafter for speculative decoding: window-only layers that draft a block at once."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float32, Int32

from flashjax.config import ModelConfig
from flashjax.model.attention import Attention
from flashjax.model.block import Block, stages_of
from flashjax.model.context import Carry
from flashjax.model.hyper_connection import collapse
from flashjax.model.layers import Linear, Matrix, RMSNorm
from flashjax.model.paged_context import PagedContext
from flashjax.model.stages import Stage, stage_kind
from pallas_kernels.backend import Backend


class DrafterOutput(NamedTuple):
    tokens: Int32[Array, "sequences block"]
    confidence: Float32[Array, "sequences block"]  # The logit of each token's being accepted.
    logits: Float32[Array, "sequences block vocab"]


class DraftHead(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        vocab, rank = config.vocab_size, config.dspark_markov_rank
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.markov_head: Any = nnx.Dict(
            embed=Matrix((vocab, rank), (None, None), "bfloat16"),
            head=Linear(rank, vocab, ("vocab", None), "bfloat16"),
        )
        confidence = Linear(config.hidden_size + rank, 1, (None, None), "bfloat16")
        self.confidence_head = nnx.Dict(proj=confidence)

    @jax.named_scope("draft_head")
    def __call__(
        self,
        carry: Carry,
        head: Linear,
        first: Int32[Array, " sequences"],
        choose: Callable[[Array, Array], Array],
        backend: Backend,
    ) -> DrafterOutput:
        """`choose(logits, index)` picks each draft, which then biases the next one's logits.

        The logits are those of this device's part of the vocabulary.
        """
        hidden = collapse(carry)
        rows = hidden, head.in_float32(carry.input, backend)
        hidden, logits = (a.reshape(len(first), -1, a.shape[1]).swapaxes(0, 1) for a in rows)

        def draft(previous: Array, inputs: tuple[Array, ...]) -> tuple[Array, DrafterOutput]:
            index, hidden, logits = inputs
            memory = self.markov_head["embed"].stored[previous].astype(hidden.dtype)
            logits += self.markov_head["head"].in_float32(memory, backend)
            both = jnp.concatenate([hidden, memory], 1)
            confidence = self.confidence_head["proj"].in_float32(both, backend)[:, 0]
            token = choose(logits, index)
            return token, DrafterOutput(token, confidence, logits)

        _, drafts = lax.scan(draft, first, (jnp.arange(len(hidden)), hidden, logits))
        return jax.tree.map(lambda array: array.swapaxes(0, 1), drafts)


class Drafter(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        hidden, targets = config.hidden_size, len(config.dspark_target_layer_ids)
        self.main_proj = Linear(targets * hidden, hidden, ("hidden", None))
        self.main_norm = RMSNorm(hidden, config.rms_norm_eps)
        own_experts = dataclasses.replace(
            config,
            n_routed_experts=config.dspark_n_routed_experts,
            num_experts_per_tok=config.dspark_num_experts_per_tok,
        )
        self.blocks = nnx.List(Block(own_experts, layer) for layer in config.draft_layers)
        self.head = DraftHead(config)

    def context_stages(self) -> list[Stage]:
        """These follow the decoder, and fill the drafter's windows from what it computed."""
        project = Stage(project_aux_hidden, (self.main_proj, self.main_norm), self.blocks[0].layer)
        return [project, *(Stage(write_draft_kv, block.attn, block.layer) for block in self.blocks)]

    def stages(self) -> list[Stage]:
        return stages_of(self.blocks, self.head.norm)


@stage_kind("draft_context")
def project_aux_hidden(
    modules: tuple[Linear, RMSNorm], carry: Carry, context: PagedContext, _: None
) -> Carry:
    """Its result takes the place of `output`, which no later stage needs."""
    project, norm = modules
    aux_hidden = carry.aux_hidden.reshape(len(carry.aux_hidden), -1)
    return carry._replace(output=norm(project(aux_hidden, context.backend)))


@stage_kind("draft_window", "window")
def write_draft_kv(attention: Attention, carry: Carry, context: PagedContext, _: None) -> Carry:
    context.write_window(attention.window_rows(carry.output, context))
    return carry
