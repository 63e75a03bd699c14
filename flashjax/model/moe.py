"""The mixture of experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from flashjax.config import ModelConfig
from flashjax.model.context import Context
from flashjax.model.layers import Linear, Matrix, apply_each, declare
from flashjax.model.weight_spec import WeightSpec
from pallas_kernels.backend import Backend
from pallas_kernels.moe import routed_experts
from pallas_kernels.moe.types import ExpertWeights, MappedExperts
from pallas_kernels.router import route
from pallas_kernels.router.types import Routing
from pallas_kernels.shapes import Hidden, HiddenF32, TopK, TopKIds, TopKWeights
from pallas_kernels.split_k import SplitKPartials
from sharding.expert_parallel import dispatch


class Router(Linear):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.hidden_size, config.n_routed_experts, (None, "hidden"), "bfloat16")
        self.config = config
        self.bias = declare("F32", (config.n_routed_experts,))
        if config.vision:
            self.bias_vl = declare("F32", (config.n_routed_experts,))

    @jax.named_scope("router")
    def route(self, x: Hidden, context: Context, replayed: TopKIds | None = None) -> TopK:
        config, logits = self.config, self.in_float32(x, context.backend)
        biases = self.bias[...], (self.bias_vl if config.vision else self.bias)[...]
        routing = Routing(logits, *biases, context.in_image, context.valid, replayed)
        top_k = config.num_experts_per_tok
        return route(routing, top_k, config.routed_scaling_factor, context.backend)


class Experts(nnx.Module):
    """The routed experts, wherever their weights are."""

    limit: float
    count: Any  # On this device.
    weights: Any

    @jax.named_scope("routed_experts")
    def __call__(self, x: Hidden, topk: TopK, context: Context) -> Hidden:
        """This device's partial sum of the experts' outputs."""
        experts = functools.partial(
            routed_experts, weights=self.weights, limit=self.limit, backend=context.backend
        )
        return dispatch(context.parallel, experts, self.count, x, *topk)


class RoutedExperts(Experts):
    def __init__(self, config: ModelConfig) -> None:
        self.limit = config.swiglu_limit
        self.w1, self.w3, self.w2 = _stacks(
            config, config.n_routed_experts, "experts", "expert_width"
        )

    @property
    def count(self) -> int:
        return len(self.w1.weight.get_value())

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(gate=self.w1.stored, up=self.w3.stored, down=self.w2.stored)


class ExpertsInFiles(Experts):
    """Takes the place of `RoutedExperts` when they are read in place from the checkpoint."""

    def __init__(self, weights: MappedExperts, limit: float) -> None:
        self.count, self.weights, self.limit = len(weights.places), nnx.data(weights), limit


class ExpertsOnHost(Experts):
    """Marks the place of `RoutedExperts` when the host has them. The model runner runs those."""


class ExpertSlots(nnx.Module):
    """Some of a layer's experts, that have been copied from the host."""

    def __init__(self, config: ModelConfig, slots: int) -> None:
        ids = jax.ShapeDtypeStruct((slots,), jnp.int32)  # -1 in an empty slot.
        self.ids = nnx.Variable(ids, weight_spec=WeightSpec("I32", (None,)))
        self.limit = config.swiglu_limit
        self.matrices = nnx.List(_stacks(config, slots, None, "slot_width"))

    @jax.named_scope("routed_experts")
    def __call__(
        self, x: Hidden, topk_ids: TopKIds, topk_weights: TopKWeights, backend: Backend
    ) -> HiddenF32:
        """This device's partial sum, over the experts that it has. Ids below zero are skipped."""
        found = (topk_ids[..., None] == self.ids[...]) & (topk_ids[..., None] >= 0)
        slots = jnp.where(found.any(-1), found.argmax(-1), -1).astype(jnp.int32)
        weights = ExpertWeights(*(matrix.stored for matrix in self.matrices))
        return routed_experts(x, slots, topk_weights, weights, self.limit, backend)


def _stacks(config: ModelConfig, count: int, axis: str | None, width_axis: str) -> list[Matrix]:
    """The gate, up and down projections of `count` experts."""
    hidden, width = config.hidden_size, config.moe_intermediate_size
    inward = (count, width, hidden), (axis, width_axis, "hidden")
    outward = (count, hidden, width), (axis, "hidden", width_axis)
    return [Matrix(shape, axes, "mxfp4") for shape, axes in (inward, inward, outward)]


class SharedExpert(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        hidden, width = config.hidden_size, config.moe_intermediate_size * config.n_shared_experts
        self.limit = config.swiglu_limit
        self.w1 = Linear(hidden, width, ("shared_width", "hidden"))
        self.w3 = Linear(hidden, width, ("shared_width", "hidden"))
        self.w2 = Linear(width, hidden, ("hidden", "shared_width"))

    @jax.named_scope("shared_expert")
    def __call__(self, x: Hidden, backend: Backend) -> HiddenF32:
        gate, up = apply_each([self.w1, self.w3], x, backend, jnp.float32)
        swiglu = SplitKPartials(gate.parts, x.dtype, up.parts, self.limit)
        return self.w2.in_float32(swiglu, backend)


class MoE(nnx.Module):
    """Holds the router, the routed experts and the shared expert, each a stage of its own."""

    def __init__(self, config: ModelConfig) -> None:
        self.gate = Router(config)
        self.experts: Experts = RoutedExperts(config)
        self.shared_experts = SharedExpert(config)
