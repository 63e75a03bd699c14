"""The compressor, which pools each group of tokens into one latent row."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from flashjax.config import ModelConfig
from flashjax.model.context import Context
from flashjax.model.layers import Linear, RMSNorm
from pallas_kernels.shapes import Hidden


class Compressor(nnx.Module):
    def __init__(self, config: ModelConfig, ratio: int) -> None:
        self.ratio = ratio
        self.wkv = Linear(config.hidden_size, config.head_dim, (None, "hidden"), "bfloat16")
        self.norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        if ratio > 1:
            self.wgate = Linear(config.hidden_size, config.head_dim, (None, "hidden"), "bfloat16")

    @jax.named_scope("compressor")
    def __call__(self, x: Hidden, context: Context) -> Float[Array, "tokens width"]:
        """The latent of the group that ends at each token; it counts only where a group closes."""
        latent = self.wkv.in_float32(x, context.backend)
        if self.ratio > 1:
            rows = jnp.concatenate([latent, self.wgate.in_float32(x, context.backend)], 1)
            values, gates = jnp.split(context.gather_groups(rows, self.ratio), 2, -1)
            latent = (jax.nn.softmax(gates, 1) * values).sum(1)
        return self.norm(latent.astype(x.dtype))
