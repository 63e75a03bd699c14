"""Repacking an engine's large dense weights for the CPU's int8 matmuls."""

import functools
import math
from typing import Any

import jax
from flax import nnx

from flashjax.model.layers import Linear, Quantized, values_of
from flashjax.model.transformer import ExecutionConfig, Transformer
from flashjax.model.weight_spec import WeightSpec
from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK
from pallas_kernels.matmul import cpp
from sharding.mesh import DeviceMesh
from sharding.parallel_config import Axes


class Repacked(Quantized):
    """Elements or scales in the form that only the C++ kernels read."""


def repack_weights(model: Transformer) -> None:
    """Replace the weights one at a time. The model can no longer be saved."""
    for linear in to_repack(model):
        repack(linear, model.execution)


def repack(linear: Linear, execution: ExecutionConfig) -> None:
    axes = linear.weight.weight_spec.axes
    compiled = _compiled(execution.backend, execution.mesh, axes)
    data, scale = jax.block_until_ready(compiled(linear.variables))
    # The manifest counts "I8" as two weights, and this has one in a byte, as FP8 does.
    linear.weight = Repacked(data, weight_spec=WeightSpec("F8_E4M3", axes))
    linear.scale = Repacked(scale, weight_spec=WeightSpec("BF16", axes))


def to_repack(model: Transformer) -> list[Linear]:
    """The large FP8 weights and the head, if the kernels round.

    The other bfloat16 weights are few, and routers and indexers among them choose by small margins.
    """
    backend, mesh = model.execution.backend, model.execution.mesh
    if backend.rounds_from is None:  # Spares a GPU's start a walk over the whole model.
        return []
    return [
        linear
        for linear in _linears(model)
        if (isinstance(linear.weight, Quantized) or linear is model.head)
        and not isinstance(linear.weight, Repacked)
        and cpp.repacks(_shard(linear, mesh), backend)
    ]


def repacked_bytes(linear: Linear) -> int:
    return math.prod(linear.weight.get_value().shape) // BLOCK * (BLOCK + 2)


def describe_activations(model: Transformer) -> str:
    """The narrowest type that the model's matmuls round their inputs to, for the start-up line."""
    config, execution = model.config, model.execution
    if operations := execution.backend.mxfp8_for:
        return f"mxfp8 for {' and '.join(operations)}"
    shards = [_shard(linear, execution.mesh) for linear in _linears(model)]
    sizes = [shard.size for shard in shards if shard.dtype != "float32"]
    if sizes:  # A dequantised module's experts are float32 too.
        width = config.moe_intermediate_size // execution.mesh.parallel.parts("expert_width")
        sizes.append(width * config.hidden_size)
    rounds = any(map(execution.backend.rounds, sizes))
    return cpp.rounded_types(execution.backend) if rounds else "full"


def _linears(model: Transformer) -> list[Linear]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Linear)]


def _shard(linear: Linear, mesh: DeviceMesh) -> jax.ShapeDtypeStruct:
    array, axes = linear.weight.get_value(), linear.weight.weight_spec.axes
    return jax.ShapeDtypeStruct(mesh.parallel.shard_shape(array.shape, axes), array.dtype)


@functools.cache
def _compiled(backend: Backend, mesh: DeviceMesh, axes: Axes) -> Any:
    def repack(variables: Any) -> Any:
        return mesh.map(
            lambda own: cpp.repack(values_of(own), backend), variables, out=mesh.spec(axes)
        )

    return jax.jit(repack, out_shardings=mesh.sharding(mesh.spec(axes)))
