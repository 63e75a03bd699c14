"""The indexer, which chooses the compressed groups that each token attends to."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from flashjax.config import LayerRole, ModelConfig
from flashjax.model.context import Carry, Context, IndexQueries
from flashjax.model.layers import Linear, RMSNorm
from flashjax.model.rope import Rope
from pallas_kernels.indexer import Selector
from pallas_kernels.norm_rope_store.types import NormRopeInput
from pallas_kernels.shapes import Hidden
from pallas_kernels.split_k import SplitKPartials


class Indexer(nnx.Module):
    def __init__(self, config: ModelConfig, role: LayerRole) -> None:
        self.config, self.role, self.rope = config, role, Rope.of(config, compressed=True)
        heads, width = config.index_n_heads, config.index_head_dim
        self.wq_b = Linear(config.q_lora_rank, heads * width, ("index_heads", None))
        self.weights_proj = Linear(config.hidden_size, heads, ("index_heads", "hidden"), "bfloat16")
        if role.writes:
            self.wk = Linear(config.head_dim, width, (None, None), "bfloat16")
            self.k_norm = RMSNorm(width, config.rms_norm_eps)

    @jax.named_scope("write_groups")
    def write_groups(self, latent: Float[Array, "tokens width"], context: Context) -> None:
        """Keep the compressed row and the index key of each group that closes."""
        rope = self.rope.at(context.positions + 1 - self.role.ratio)
        keys = NormRopeInput(self.wk.partials(latent, context.backend), self.k_norm.operand, rope)
        kv = NormRopeInput(SplitKPartials.of(latent), rope=rope)
        context.write_groups(kv, keys, self.role.ratio)

    @jax.named_scope("indexer")
    def __call__(
        self, x: Hidden, query_latent: Float[Array, "tokens rank"], carry: Carry, context: Context
    ) -> Carry:
        config, role = self.config, self.role
        heads = self.wq_b(query_latent, context.backend).reshape(len(x), config.index_n_heads, -1)
        weights = self.weights_proj.in_float32(x, context.backend)
        heads = self.rope.at(context.positions)(heads)
        weights *= (config.index_head_dim * config.index_n_heads) ** -0.5
        queries = IndexQueries(heads, weights, carry.candidates if role.uses_candidates else None)
        blocks = config.candidate_topk_blocks if role.chooses_candidates else 0
        selector = Selector(config.index_topk, max(config.candidate_block_size, 1), blocks)
        selection = context.select(queries, selector, role.ratio)
        if selection.candidates is not None:
            carry = carry._replace(candidates=selection.candidates)
        return carry._replace(topk_indices=selection.groups)
