"""The mixture of experts."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from flashjax.config import ModelConfig
from flashjax.model.context import Context
from flashjax.model.parameters import Linear, Matrix, declare
from pallas_kernels.backend import Backend
from pallas_kernels.experts import routed_experts
from pallas_kernels.experts.common import ExpertWeights, clamped_swiglu
from pallas_kernels.experts.cpp import MappedExperts
from sharding.collectives import dispatch, sum_shards


class Router(Linear):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.hidden_size, config.n_routed_experts, (None, "hidden"), "bfloat16")
        self.config = config
        self.bias = declare("F32", (config.n_routed_experts,))
        if config.vision:
            self.bias_vl = declare("F32", (config.n_routed_experts,))

    @jax.named_scope("router")
    def route(
        self, x: Float[Array, "tokens hidden"], context: Context
    ) -> tuple[Int32[Array, "tokens active"], Float32[Array, "tokens active"]]:
        """Each token's experts and their weights. The bias steers the choice only."""
        scores = jnp.sqrt(jax.nn.softplus(self.in_float32(x, context.backend)))
        bias = self.bias[...]
        if self.config.vision:
            bias = jnp.where(context.in_image[:, None], self.bias_vl[...], bias)
        _, chosen = lax.top_k(scores + bias, self.config.num_experts_per_tok)
        scores = jnp.take_along_axis(scores, chosen, 1)
        total = scores.sum(1, keepdims=True) + 1e-20
        return chosen, self.config.routed_scaling_factor * scores / total


class RoutedExperts(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        count, hidden, width = (
            config.n_routed_experts,
            config.hidden_size,
            config.moe_intermediate_size,
        )
        self.w1 = Matrix((count, width, hidden), ("experts", "expert_width", "hidden"), "mxfp4")
        self.w3 = Matrix((count, width, hidden), ("experts", "expert_width", "hidden"), "mxfp4")
        self.w2 = Matrix((count, hidden, width), ("experts", "hidden", "expert_width"), "mxfp4")

    @property
    def count(self) -> int:
        """On this device."""
        return len(self.w1.weight.get_value())

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(gate=self.w1.stored, up=self.w3.stored, down=self.w2.stored)


class ExpertsInFiles(nnx.Module):
    """Takes the place of `RoutedExperts` when they are read in place."""

    def __init__(self, weights: MappedExperts) -> None:
        self.count, self.weights = len(weights.places), nnx.data(weights)


class SharedExpert(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        hidden, width = config.hidden_size, config.moe_intermediate_size * config.n_shared_experts
        self.limit = config.swiglu_limit
        self.w1 = Linear(hidden, width, ("shared_width", "hidden"))
        self.w3 = Linear(hidden, width, ("shared_width", "hidden"))
        self.w2 = Linear(width, hidden, ("hidden", "shared_width"))

    @jax.named_scope("shared_expert")
    def __call__(
        self, x: Float[Array, "tokens hidden"], backend: Backend
    ) -> Float32[Array, "tokens hidden"]:
        gate, up = self.w1.in_float32(x, backend), self.w3.in_float32(x, backend)
        return self.w2.in_float32(clamped_swiglu(gate, up, self.limit).astype(x.dtype), backend)


class MoE(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.limit = config.swiglu_limit
        self.gate = Router(config)
        self.experts: RoutedExperts | ExpertsInFiles = RoutedExperts(config)
        self.shared_experts = SharedExpert(config)

    @jax.named_scope("moe")
    def __call__(
        self, x: Float[Array, "tokens hidden"], context: Context
    ) -> Float[Array, "tokens hidden"]:
        backend = context.backend
        chosen, gates = self.gate.route(x, context)
        chosen = jnp.where(context.valid[:, None], chosen, -1)  # Padding reads no expert.
        with jax.named_scope("routed_experts"):
            experts = functools.partial(
                routed_experts, weights=self.experts.weights, limit=self.limit, backend=backend
            )
            routed = dispatch(context.mesh, experts, self.experts.count, x, chosen, gates)
        return sum_shards(context.mesh, routed + self.shared_experts(x, backend)).astype(x.dtype)
