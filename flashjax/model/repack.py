"""Repacking an engine's large dense weights for the CPU's int8 matmuls."""

import functools
import math
from typing import Any

import jax
from flax import nnx

from flashjax.model.layers import Linear, Quantized, WeightSpec, values_of
from flashjax.model.transformer import Transformer
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import cpp
from sharding.mesh import DeviceMesh
from sharding.parallel_config import Axes


def repack_weights(model: Transformer) -> None:
    """Replace the FP8 weights and the head, one at a time. The model can no longer be saved.

    The other bfloat16 weights are few, and routers and indexers among them choose by small margins.
    """
    backend, mesh = model.execution.backend, model.execution.mesh
    for linear in _linears(model):
        stored, axes = linear.weight.get_value(), linear.weight.weight_spec.axes
        is_packed = isinstance(linear.weight, Quantized) or linear is model.head
        shard = jax.ShapeDtypeStruct(_shard_shape(linear, mesh), stored.dtype)
        if is_packed and cpp.repacks(shard, backend):
            data, scale = jax.block_until_ready(_compiled(backend, mesh, axes)(linear.variables))
            linear.weight = Quantized(data, weight_spec=WeightSpec("I8", axes))
            linear.scale = Quantized(scale, weight_spec=WeightSpec("BF16", axes))


def describe_activations(model: Transformer) -> str:
    """The narrowest type that the model's matmuls round their inputs to, for the start-up line."""
    config, execution = model.config, model.execution
    expert_width = config.moe_intermediate_size // execution.mesh.parallel.parts("expert_width")
    sizes = [math.prod(_shard_shape(linear, execution.mesh)) for linear in _linears(model)]
    if not execution.backend.rounds(max(expert_width * config.hidden_size, *sizes)):
        return "full"
    return cpp.rounded_types(execution.backend)


def _linears(model: Transformer) -> list[Linear]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Linear)]


def _shard_shape(linear: Linear, mesh: DeviceMesh) -> tuple[int, ...]:
    return mesh.parallel.shard_shape(
        linear.weight.get_value().shape, linear.weight.weight_spec.axes
    )


@functools.cache
def _compiled(backend: Backend, mesh: DeviceMesh, axes: Axes) -> Any:
    def repack(variables: Any) -> Any:
        return mesh.map(
            lambda own: cpp.repack(values_of(own), backend), variables, out=mesh.spec(axes)
        )

    return jax.jit(repack, out_shardings=mesh.sharding(mesh.spec(axes)))
