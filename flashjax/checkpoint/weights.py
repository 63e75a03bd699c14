"""Filling an abstract model with a checkpoint's bytes."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, cast

import jax
import numpy as np
from flax import nnx
from jaxtyping import Integer, UInt8

from flashjax.checkpoint.manifest import Weight, weights_of
from flashjax.checkpoint.mapping import MappedFiles
from flashjax.checkpoint.shards import Tensor
from flashjax.checkpoint.tensors import AnyTensor
from flashjax.model.moe import ExpertsInFiles, MoE, RoutedExperts
from flashjax.model.transformer import Transformer
from flashjax.report import progress
from pallas_kernels.experts.common import MappedExperts
from pallas_kernels.formats import Packed
from sharding.mesh import Mesh

type EngramPlace = Literal["device", "host", "disk"]

_ALIGNMENT = 64  # A CPU device adopts a buffer that is aligned so, instead of copying it.
_READ_SIZE = 2**24
_READERS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class EngramTable:
    """A table in host memory, or mapped from its file."""

    data: UInt8[np.ndarray, "rows width"]
    scale: UInt8[np.ndarray, "rows blocks"]

    def __call__(self, ids: Integer[np.ndarray, "*shape"]) -> Packed:
        rows: Any = (array[np.asarray(ids)] for array in (self.data, self.scale))
        return Packed(*rows)


def read_weights(
    model: Transformer, tensors: Mapping[str, AnyTensor], engram: EngramPlace
) -> dict[int, EngramTable]:
    """Fill in the model. Engram tables that stay off the device leave it, and are returned."""
    off_device = {}
    for layer in model.config.engram_layer_ids if engram != "device" else ():
        del model.layers[layer].engram.embed
        name = f"layers.{layer}.engram.embed"
        off_device[layer] = [tensors[f"{name}.weight"], tensors[f"{name}.scale"]]
    weights, mesh = list(weights_of(model)), model.numerics.mesh
    total = sum(_size(shard) for weight in weights for shard in _own_shards(weight, mesh))
    if engram == "host":
        total += sum(tensor.spec.size for pair in off_device.values() for tensor in pair)

    with progress("Loading", total, in_bytes=True) as advance, ThreadPoolExecutor(_READERS) as pool:
        for weight in weights:
            weight.variable.set_value(read_weight(weight, tensors, mesh, pool, advance))

        def host_array(tensor: AnyTensor) -> Any:
            if engram == "disk":
                return tensor.mapped_rows()
            rows, width = tensor.spec.shape
            return _read([tensor], range(rows), range(width), pool, advance).reshape(rows, width)

        return {layer: EngramTable(*map(host_array, pair)) for layer, pair in off_device.items()}


def map_experts(model: Transformer, tensors: Mapping[str, AnyTensor], cached: bool) -> None:
    """Leave the routed experts in the release's files. `cached` is whether memory can hold them."""
    stacks = {id(weight.variable): weight.names for weight in weights_of(model) if weight.is_stack}
    stored = {name: cast(Tensor, tensors[name]) for names in stacks.values() for name in names}
    files = MappedFiles(list(stored.values()))
    for moe in [node for _, node in nnx.iter_graph(model) if isinstance(node, MoE)]:
        experts = cast(RoutedExperts, moe.experts)
        parts = (
            v
            for matrix in (experts.w1, experts.w3, experts.w2)
            for v in (matrix.weight, matrix.scale)
        )
        places = np.stack(
            [files.places([stored[name] for name in stacks[id(v)]]) for v in parts], 1
        )
        table, width = jax.device_put(places.reshape(-1, 3, 2, 2)), experts.w1.weight.shape[1]
        moe.experts = ExpertsInFiles(
            MappedExperts(files.array, table, width, read_ahead=not cached)
        )
    if cached:
        with progress(
            "Mapping", sum(t.spec.size for t in stored.values()), in_bytes=True
        ) as advance:
            for tensor in sorted(stored.values(), key=lambda tensor: (tensor.path, tensor.start)):
                files.touch(tensor)
                advance(tensor.spec.size)


def read_weight(
    weight: Weight,
    tensors: Mapping[str, AnyTensor],
    mesh: Mesh,
    pool: Executor,
    advance: Callable[[int], None],
) -> jax.Array:
    """This host's shards, of which one is in host memory at a time."""
    abstract, axes = weight.variable.get_value(), weight.variable.declaration.axes
    shape, arrays = mesh.shard_shape(abstract.shape, axes), []
    for (names, rows, columns), devices in _own_shards(weight, mesh).items():
        raw = _read([tensors[name] for name in names], rows, columns, pool, advance)
        shard = raw.view(abstract.dtype).reshape(shape)
        arrays += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    if mesh.devices is None:
        return arrays[0]
    whole = mesh.padded_shape(abstract.shape, axes)
    return jax.make_array_from_single_device_arrays(whole, mesh.sharding(mesh.spec(axes)), arrays)


def spread_weights(model: Transformer) -> None:
    """Move a loaded module onto its mesh."""
    mesh = model.numerics.mesh
    for variable, _, _ in weights_of(model) if mesh.devices else ():
        array, axes = np.asarray(variable.get_value()), variable.declaration.axes
        if (shape := mesh.padded_shape(array.shape, axes)) != array.shape:
            array = np.pad(array, [(0, shape[0] - len(array)), (0, 0)])
        sharding = mesh.sharding(mesh.spec(axes))
        variable.set_value(jax.make_array_from_callback(shape, sharding, array.__getitem__))


def spread_abstract_weights(model: Transformer) -> None:
    """Give a model that has no weights the shapes and shardings that they would have."""
    mesh = model.numerics.mesh
    for variable, _, _ in weights_of(model):
        array, axes = variable.get_value(), variable.declaration.axes
        shape, sharding = mesh.padded_shape(array.shape, axes), mesh.sharding(mesh.spec(axes))
        variable.set_value(jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding))


class _Shard(NamedTuple):
    names: tuple[str, ...]
    rows: range  # May run past a table's end, into its padding.
    columns: range  # In bytes.


def _size(shard: _Shard) -> int:
    return math.prod(map(len, shard))


def _own_shards(weight: Weight, mesh: Mesh) -> dict[_Shard, list[Any]]:
    """Each with the devices that hold it. A vector is taken as a matrix of one column."""
    abstract, axes = weight.variable.get_value(), weight.variable.declaration.axes
    shape, itemsize = mesh.padded_shape(abstract.shape, axes), abstract.dtype.itemsize
    indices = {None: [slice(None)] * len(shape)}
    if mesh.devices:
        indices = mesh.sharding(mesh.spec(axes)).addressable_devices_indices_map(shape)
    shards: dict[_Shard, list[Any]] = {}
    for device, index in indices.items():
        ranges = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        names = [weight.names[i] for i in ranges.pop(0)] if axes[0] == "experts" else weight.names
        rows, columns = ranges if len(ranges) == 2 else (*ranges, range(1))
        in_bytes = range(columns.start * itemsize, columns.stop * itemsize)
        shards.setdefault(_Shard(tuple(names), rows, in_bytes), []).append(device)
    return shards


def _read(
    tensors: list[AnyTensor],
    rows: range,
    columns: range,
    pool: Executor,
    advance: Callable[[int], None],
) -> UInt8[np.ndarray, "tensors rows columns"]:
    """The same part of each of these tensors, which have one shape."""
    height, size = tensors[0].spec.shape[0], len(tensors) * len(rows) * len(columns)
    width = tensors[0].spec.size // height
    flat = np.zeros(size + _ALIGNMENT, np.uint8)
    buffer = flat[-flat.ctypes.data % _ALIGNMENT :][:size].reshape(len(tensors), len(rows), -1)
    step = max(_READ_SIZE // width, 1)

    def read_piece(piece: tuple[int, int]) -> int:
        index, row = piece
        target = buffer[index, row - rows.start :][: min(step, height - row)]
        whole = target if len(columns) == width else np.empty((len(target), width), np.uint8)
        tensors[index].read_into(whole.reshape(-1), row * width)
        if whole is not target:
            target[:] = whole[:, columns.start : columns.stop]
        return target.size

    pieces = itertools.product(range(len(tensors)), range(rows.start, min(rows.stop, height), step))
    for amount in (pool.map if size > _READ_SIZE else map)(read_piece, pieces):
        advance(amount)
    return buffer
