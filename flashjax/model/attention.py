"""Attention over a window of recent tokens and a selection of compressed groups."""

import jax
from flax import nnx
from jaxtyping import Array, Float, Int32

from flashjax.config import ModelConfig
from flashjax.model.context import Context
from flashjax.model.parameters import Linear, RMSNorm, declare
from flashjax.model.rope import Rope
from pallas_kernels.backend import Backend
from sharding.collectives import sum_shards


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

    def query_latent(
        self, x: Float[Array, "tokens hidden"], backend: Backend
    ) -> Float[Array, "tokens rank"]:
        return self.q_norm(self.wq_a(x, backend))

    def window_row(
        self, x: Float[Array, "tokens hidden"], context: Context
    ) -> Float[Array, "tokens width"]:
        """One row is key and value for every head."""
        return self.rope(self.kv_norm(self.wkv(x, context.backend)), context.positions)

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        groups: Int32[Array, "tokens topk"],
        context: Context,
    ) -> Float[Array, "tokens hidden"]:
        config, backend, positions = self.config, context.backend, context.positions
        latent = self.query_latent(x, backend)
        queries = self.wq_b(latent, backend).reshape(len(x), -1, config.head_dim)
        heads = context.attend(
            queries,
            self.rope.at(positions),
            self.window_row(x, context),
            groups if self.compressed else None,
            self.attn_sink[...],
            config.sliding_window,
        )
        own_groups = config.o_groups // context.mesh.tensor
        by_group = heads.reshape(len(x), own_groups, -1)
        partial = self.wo_b.in_float32(self.wo_a(by_group, backend), backend)
        return sum_shards(context.mesh, partial).astype(x.dtype)
