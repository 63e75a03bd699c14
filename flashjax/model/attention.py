"""Attention over a sliding window of recent tokens and a selection of compressed groups."""

import jax
from flax import nnx
from jaxtyping import Array, Int32

from flashjax.config import ModelConfig
from flashjax.model.context import Context
from flashjax.model.layers import Linear, RMSNorm, apply_each, declare
from flashjax.model.rope import Rope
from pallas_kernels.norm_rope_store import finish_rows
from pallas_kernels.norm_rope_store.types import NormRopeInput
from pallas_kernels.shapes import Hidden
from pallas_kernels.split_k import SplitKPartials
from sharding.collectives import all_reduce


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, compressed: bool) -> None:
        self.config, self.compressed, self.rope = config, compressed, Rope.of(config, compressed)
        hidden, width, rank = config.hidden_size, config.head_dim, config.q_lora_rank
        all_heads = config.num_attention_heads * width
        all_groups = config.o_groups * config.o_lora_rank
        self.wq_a = Linear(hidden, rank, (None, "hidden"))
        self.q_norm = RMSNorm(rank, config.rms_norm_eps)
        self.wq_b = Linear(rank, all_heads, ("heads", None))
        self.wkv = Linear(hidden, width, (None, "hidden"))
        self.kv_norm = RMSNorm(width, config.rms_norm_eps)
        self.attn_sink = declare("F32", (config.num_attention_heads,), ("heads",))
        self.wo_a = Linear(all_heads // config.o_groups, all_groups, ("groups", None))
        self.wo_b = Linear(all_groups, hidden, ("hidden", "groups"))

    def project(self, x: Hidden, context: Context) -> tuple[Array, NormRopeInput]:
        """The queries' low-rank latent, and each token's KV row for the sliding window."""
        latent, row = apply_each([self.wq_a, self.wkv], x, context.backend, x.dtype)
        latent_rows = NormRopeInput(latent, self.q_norm.operand)
        return finish_rows(latent_rows, context.backend), self._window_rows(row, context)

    def window_rows(self, x: Hidden, context: Context) -> NormRopeInput:
        return self._window_rows(self.wkv.partials(x, context.backend), context)

    @jax.named_scope("attention")
    def __call__(self, x: Hidden, groups: Int32[Array, "tokens topk"], context: Context) -> Hidden:
        config, backend = self.config, context.backend
        latent, rows = self.project(x, context)
        heads = context.attend(
            self.wq_b.partials(latent, backend).reshape(len(x), -1, config.head_dim),
            self.rope.at(context.positions),
            rows,
            groups if self.compressed else None,
            self.attn_sink[...],
            config.sliding_window,
        )
        partial = self.wo_b(self.wo_a.partials(heads, backend), backend)
        has_every_head = context.parallel.parts("groups") == 1
        return partial if has_every_head else all_reduce(context.parallel, partial)

    def _window_rows(self, raw: SplitKPartials, context: Context) -> NormRopeInput:
        """One row is key and value for every head."""
        return NormRopeInput(raw, self.kv_norm.operand, self.rope.at(context.positions))
