"""Attention over a window of recent tokens and a selection of compressed groups."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from flashjax.config import ModelConfig, Role
from flashjax.model.compressor import Compressor
from flashjax.model.context import Carry, Context
from flashjax.model.indexer import Indexer
from flashjax.model.parameters import Linear, RMSNorm, declare
from flashjax.model.rope import Rope


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, role: Role) -> None:
        self.config, self.role, self.rope = config, role, Rope.of(config, role)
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
        if role.writes:
            self.compressor = Compressor(config, role.ratio)
        if role.selects:
            self.indexer = Indexer(config, role)

    def write_groups(self, x: Float[Array, "tokens hidden"], context: Context) -> None:
        """A KV source's first job: the compressed rows and index keys of the groups that close."""
        latent = self.compressor(x, context)
        keys = self.indexer.k_norm(self.indexer.wk(latent, context.backend))
        starts = context.positions + 1 - self.role.ratio
        context.write_groups(self.rope(latent, starts), self.rope(keys, starts), self.role.ratio)

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "tokens hidden"], carry: Carry, context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Carry]:
        config, backend, positions = self.config, context.backend, context.positions
        latent = self.q_norm(self.wq_a(x, backend))
        if self.role.selects:
            carry = self.indexer(x, latent, carry, context)
        queries = self.wq_b(latent, backend).reshape(len(x), -1, config.head_dim)
        heads = context.attend(
            self.rope(queries, positions),
            self.rope(self.kv_norm(self.wkv(x, backend)), positions),
            carry.groups if self.role.ratio else None,
            self.attn_sink[...],
            config.sliding_window,
        )
        # The rows were turned as keys, and served as values too; this turns the values back.
        groups = self.rope(heads, -positions).reshape(len(x), config.o_groups, -1)
        return self.wo_b(self.wo_a(groups, backend), backend), carry
