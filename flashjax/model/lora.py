"""LoRA: a low-rank term that is added to a frozen linear layer's result."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32

from flashjax.model.weight_spec import WeightSpec
from pallas_kernels.backend import einsum_f32
from sharding.parallel_config import Axes


class LoRA(nnx.Module):
    """`alpha / rank * B A`, as in PEFT. It is sharded as the weight that it is added to.

    `alpha` is an array, so that an engine can take another without compiling.
    """

    def __init__(
        self,
        a: Float32[Array, "rank inner"],
        b: Float32[Array, "out rank"],
        alpha: Float32[Array, ""],
        axes: Axes,
    ) -> None:
        self.a = nnx.LoRAParam(a, weight_spec=WeightSpec("F32", (None, axes[1])))
        self.b = nnx.LoRAParam(b, weight_spec=WeightSpec("F32", (axes[0], None)))
        self.alpha = nnx.Variable(alpha, weight_spec=WeightSpec("F32", ()))

    @property
    def rank(self) -> int:
        return self.a.get_value().shape[0]

    def __call__(self, x: Float[Array, "tokens *groups inner"]) -> Float32[Array, "tokens out"]:
        """With groups, they share A, and each has its own run of B's rows."""
        a, b = self.a[...].astype(x.dtype), self.b[...].astype(x.dtype)
        latent = einsum_f32("tgi,ri->tgr", x.reshape(len(x), -1, a.shape[1]), a)
        latent *= lax.stop_gradient(self.alpha[...]) / self.rank
        by_group = b.reshape(latent.shape[1], -1, self.rank)
        return jnp.reshape(
            einsum_f32("tgr,gor->tgo", latent.astype(x.dtype), by_group), (len(x), -1)
        )
