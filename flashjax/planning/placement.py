"""Which parallel layouts divide a model, and how much of it each device holds."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from flashjax.checkpoint.manifest import Weight, weights_of
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer
from pallas_kernels.formats import BLOCK
from sharding.parallel_config import PADDED, ParallelConfig, layouts_of

_FLOAT32_SIZES = {"F32": 1, "BF16": 2, "F8_E4M3": 4, "I8": 8, "F8_E8M0": 0}


class Footprint(NamedTuple):
    """A model's memory in one parallel layout, in bytes."""

    weights: int  # On each device, without the Engram tables.
    table_shards: int  # On each device, if the tables are there.
    tables: int  # The Engram tables, unsharded.
    experts: int  # The routed experts' part of `weights`.

    @property
    def without_experts(self) -> int:
        return self.weights - self.experts


def footprint(model: Transformer, layout: ParallelConfig, dequantize: bool = False) -> Footprint:
    weights = table_shards = tables = experts = 0
    for weight in weights_of(model):
        array, axes = weight.variable.get_value(), weight.variable.weight_spec.axes
        share = math.prod(layout.shard_shape(array.shape, axes)) * array.dtype.itemsize
        share *= _FLOAT32_SIZES[weight.spec.dtype] if dequantize else 1
        if axes[0] == PADDED:
            table_shards, tables = table_shards + share, tables + weight.size
        else:
            weights, experts = weights + share, experts + share * weight.is_stack
    return Footprint(weights, table_shards, tables, experts)


def held_twice(model: Transformer, layout: ParallelConfig) -> list[nnx.Variable[Any]]:
    """The weights that large steps shard otherwise, and so need a copy of. The drafter has none."""
    large = layout.for_large_steps
    return [
        each
        for each in jax.tree.leaves(model.layers, lambda node: isinstance(node, nnx.Variable))
        if isinstance(each, nnx.Variable)
        and hasattr(each, "weight_spec")
        and any(large.parts(axis) != layout.parts(axis) for axis in each.weight_spec.axes)
    ]


def bytes_held_twice(model: Transformer, layout: ParallelConfig) -> int:
    """On each device, which holds those copies whole."""
    arrays = (each.get_value() for each in held_twice(model, layout))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def workable_layouts(model: Transformer, devices: int) -> list[ParallelConfig]:
    weights = list(weights_of(model))
    return [each for each in layouts_of(devices) if not any(_obstacles(model, weights, each))]


def check_layout(model: Transformer, layout: ParallelConfig) -> None:
    if layout.size > 1 and (cause := next(_obstacles(model, [*weights_of(model)], layout), None)):
        devices = next(n for n in range(layout.size, 0, -1) if workable_layouts(model, n))
        choices = " or ".join(f"`{each.flags}`" for each in workable_layouts(model, devices))
        raise FlashjaxError(
            f"`{layout.flags}` cannot divide this model: {cause}; on {devices} "
            f"device{'s' * (devices > 1)}, use {choices}"
        )


def _obstacles(model: Transformer, weights: list[Weight], layout: ParallelConfig) -> Iterator[str]:
    if (groups := model.config.o_groups) % layout.tensor:
        yield f"its {groups} output groups do not split {layout.tensor} ways"
    for variable, (name, *_), spec in weights:
        for size, axis in zip(variable.get_value().shape, variable.weight_spec.axes, strict=True):
            # A shard must hold whole scaled blocks.
            unit = BLOCK if spec.dtype == "F8_E4M3" else 1
            if axis != PADDED and (parts := layout.parts(axis)) > 1 and size % (parts * unit):
                yield f"the {axis} axis of {name} does not split {parts} ways in whole blocks"
