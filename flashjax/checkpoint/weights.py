"""Filling an abstract model with a checkpoint's bytes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jaxtyping import Integer, UInt8

from flashjax.checkpoint.manifest import weights_of
from flashjax.checkpoint.reading import bytes_to_read, read_arrays, read_table
from flashjax.checkpoint.tensors import AnyTensor
from flashjax.model.transformer import Transformer
from flashjax.utils.log import progress
from pallas_kernels.formats import QuantizedArray
from sharding.mesh import DeviceMesh

type Place = Literal["device", "host", "disk"]


@dataclasses.dataclass(frozen=True, eq=False)
class EngramTable:
    """An Engram table in host memory, or mapped from its file."""

    data: UInt8[np.ndarray, "rows width"]
    scale: UInt8[np.ndarray, "rows blocks"]

    def __call__(self, ids: Integer[np.ndarray, "*shape"]) -> QuantizedArray:
        rows: Any = (array[np.asarray(ids)] for array in (self.data, self.scale))
        return QuantizedArray(*rows)


def read_weights(
    model: Transformer, tensors: Mapping[str, AnyTensor], engram: Place
) -> dict[int, EngramTable]:
    """Fill in the model. Engram tables that stay off the device leave it, and are returned."""
    off_device = {}
    for layer in model.config.engram_layer_ids if engram != "device" else ():
        del model.layers[layer].engram.embed
        name = f"layers.{layer}.engram.embed"
        off_device[layer] = f"{name}.weight", f"{name}.scale"
    weights, mesh = list(weights_of(model)), model.execution.mesh
    total = bytes_to_read(weights, mesh)
    if engram == "host":
        total += sum(tensors[name].spec.size for pair in off_device.values() for name in pair)

    with progress("Loading", total, in_bytes=True) as advance:
        arrays = read_arrays(weights, tensors, mesh, advance)
        for weight, array in zip(weights, arrays, strict=True):
            weight.variable.set_value(array)

        def host_array(name: str) -> Any:
            tensor = tensors[name]
            return tensor.mapped_rows() if engram == "disk" else read_table(name, tensor, advance)

        return {layer: EngramTable(*map(host_array, pair)) for layer, pair in off_device.items()}


def spread_weights(model: Transformer) -> None:
    """Move a loaded module onto its mesh. An array that is already there is shared."""
    mesh = model.execution.mesh
    for variable in _variables_of(model):
        array, spec = variable.get_value(), mesh.spec_of(variable)
        variable.set_value(placed(mesh, array, spec, _padded_shape(mesh, variable)))


def placed(
    mesh: DeviceMesh, array: Any, spec: jax.P, shape: tuple[int, ...], copy: bool = False
) -> jax.Array:
    """A table's padding is changed to give this shape, by way of the host."""
    if array.shape != shape:
        rows = np.asarray(array)[: shape[0]]
        array = np.pad(rows, [(0, shape[0] - len(rows)), (0, 0)])
    return mesh.place(array, spec, copy)


def spread_abstract_weights(model: Transformer) -> None:
    """Give a model that has no weights the shapes and shardings that they would have."""
    mesh = model.execution.mesh
    for variable in _variables_of(model):
        shape, dtype = _padded_shape(mesh, variable), variable.get_value().dtype
        variable.set_value(
            mesh.abstract(jax.ShapeDtypeStruct(shape, dtype), mesh.spec_of(variable))
        )


def _variables_of(model: Transformer) -> list[nnx.Variable[Any]]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]


def _padded_shape(mesh: DeviceMesh, variable: nnx.Variable[Any]) -> tuple[int, ...]:
    shape, weight_spec = np.shape(variable.get_value()), getattr(variable, "weight_spec", None)
    return mesh.parallel.padded_shape(shape, weight_spec.axes) if weight_spec else shape
