"""Loading weights onto devices. A host reads each byte once, while earlier ones upload."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import UInt8

from flashjax.checkpoint.manifest import Weight
from flashjax.checkpoint.tensors import AnyTensor
from flashjax.errors import FlashjaxError
from flashjax.runtime import device
from flashjax.utils.log import progress
from pallas_kernels.aligned import aligned
from sharding.mesh import DeviceMesh

type Advance = Callable[[int], None]
type _Buffer = UInt8[np.ndarray, "tensors rows columns"]

_READ_SIZE = 2**24
_READERS = 16
_MOST_IN_FLIGHT = 2**35  # Bytes of host memory. Two of a table's shards fit.
_BATCHES_AHEAD = 16


class _Shard(NamedTuple):
    """The same part of each of some tensors. A vector is taken as a matrix of one column."""

    names: tuple[str, ...]
    rows: range  # May run past a table's end, into its padding.
    columns: range  # In bytes.

    @property
    def size(self) -> int:
        return math.prod(map(len, self))


type _Batch = dict[_Shard, list[Any]]
"""Shards that are cut from the same reads, each with the devices that hold it."""


class _Reading(NamedTuple):
    buffers: list[_Buffer]  # One for each shard.
    pieces: list[Future[None]]

    def result(self) -> list[_Buffer]:
        for piece in self.pieces:
            piece.result()
        return self.buffers


def bytes_to_read(weights: Sequence[Weight], mesh: DeviceMesh) -> int:
    return sum(shard.size for w in weights for batch in _batches(w, mesh) for shard in batch)


def read_arrays(
    weights: Sequence[Weight], tensors: Mapping[str, AnyTensor], mesh: DeviceMesh, advance: Advance
) -> list[jax.Array]:
    """Read this host's shards of each weight, and return the sharded arrays."""
    waiting = deque((i, batch) for i, w in enumerate(weights) for batch in _batches(w, mesh))
    reading: deque[tuple[int, _Batch, _Reading]] = deque()
    uploading: deque[tuple[int, list[jax.Array]]] = deque()
    shards: list[list[jax.Array]] = [[] for _ in weights]
    room = whole_room = min(_MOST_IN_FLIGHT, device.free_host_memory() // 4)
    with _readers() as pool:
        while waiting or reading:
            size = _size(waiting[0][1]) if waiting else 0
            can_read = waiting and len(reading) < _BATCHES_AHEAD
            if can_read and (size <= room or room == whole_room):
                index, batch = waiting.popleft()
                reading.append((index, batch, _read(list(batch), tensors, pool, advance)))
                room -= size
            elif can_read and uploading:  # An upload is waited for only to get its memory back.
                size, arrays = uploading.popleft()
                jax.block_until_ready(arrays)
                room += size
            else:
                index, batch, read = reading.popleft()
                shards[index] += (arrays := _upload(weights[index], batch, read.result(), mesh))
                uploading.append((_size(batch), arrays))
                del read
    arrays = [_assemble(weight, parts, mesh) for weight, parts in zip(weights, shards, strict=True)]
    return jax.block_until_ready(arrays)


def read_table(name: str, tensor: AnyTensor, advance: Advance) -> UInt8[np.ndarray, "rows width"]:
    """Read an Engram table into host memory."""
    shard = _Shard((name,), *map(range, tensor.spec.shape))
    with _readers() as pool:
        return _read([shard], {name: tensor}, pool, advance).result()[0][0]


def read_end_to_end(tensors: Sequence[AnyTensor]) -> UInt8[np.ndarray, " bytes"]:
    """Read many small tensors into one array in host memory."""
    *starts, size = itertools.accumulate((tensor.spec.size for tensor in tensors), initial=0)
    whole = np.empty(size, np.uint8)
    with progress("Loading", size, in_bytes=True) as advance, _readers() as pool:

        def read(tensor: AnyTensor, start: int) -> None:
            tensor.read_into(whole[start : start + tensor.spec.size])
            advance(tensor.spec.size)

        list(pool.map(read, tensors, starts))
    return whole


@contextlib.contextmanager
def _readers() -> Iterator[Executor]:
    pool = ThreadPoolExecutor(_READERS, "reader")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _size(batch: _Batch) -> int:
    return sum(shard.size for shard in batch)


def _batches(weight: Weight, mesh: DeviceMesh) -> list[_Batch]:
    """An expert is read whole. Any other tensor is read by rows, as a table would fill the host."""
    abstract, axes = weight.variable.get_value(), weight.variable.weight_spec.axes
    shape, itemsize = mesh.parallel.padded_shape(abstract.shape, axes), abstract.dtype.itemsize
    indices = {None: [slice(None)] * len(shape)}
    if mesh.devices:
        indices = mesh.sharding(mesh.spec(axes)).addressable_devices_indices_map(shape)
    batches: dict[Any, _Batch] = {}
    for holder, index in indices.items():
        ranges = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        names = [weight.names[i] for i in ranges.pop(0)] if weight.is_stack else weight.names
        rows, columns = ranges if len(ranges) == 2 else (*ranges, range(1))
        shard = _Shard(tuple(names), rows, range(columns.start * itemsize, columns.stop * itemsize))
        batch = batches.setdefault(shard.names if weight.is_stack else rows, {})
        batch.setdefault(shard, []).append(holder)
    return list(batches.values())


def _read(
    shards: list[_Shard], tensors: Mapping[str, AnyTensor], pool: Executor, advance: Advance
) -> _Reading:
    stored = [tensors[name] for name in shards[0].names]
    height = stored[0].spec.shape[0]
    width = stored[0].spec.size // height
    first, last = min(s.rows.start for s in shards), min(max(s.rows.stop for s in shards), height)
    buffers = [aligned(np.zeros, tuple(map(len, shard))) for shard in shards]
    step = max(_READ_SIZE // width, 1)
    is_fp8_matmul = stored[0].spec.dtype == "F8_E4M3" and ".embed." not in shards[0].names[0]

    def read_piece(index: int, start: int) -> None:
        end, whole, done = min(start + step, last), None, 0
        for shard, buffer in zip(shards, buffers, strict=True):
            low, high = max(start, shard.rows.start), min(end, shard.rows.stop)
            if low >= high:
                continue
            target = buffer[index, low - shard.rows.start : high - shard.rows.start]
            if len(shard.columns) == width:
                stored[index].read_into(target.reshape(-1), low * width)
            else:
                if whole is None:
                    whole = np.empty((end - start, width), np.uint8)
                    stored[index].read_into(whole.reshape(-1), start * width)
                columns = slice(shard.columns.start, shard.columns.stop)
                target[:] = whole[low - start : high - start, columns]
            if is_fp8_matmul:
                _refuse_nan(shard.names[index], target)
            done += target.size
        advance(done)

    pieces = itertools.product(range(len(stored)), range(first, last, step))
    return _Reading(buffers, [pool.submit(read_piece, *piece) for piece in pieces])


def _refuse_nan(name: str, codes: UInt8[np.ndarray, "rows columns"]) -> None:
    """The fast matmuls would read E4M3's two NaN codes as numbers. A table's lookup keeps them."""
    if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
        raise FlashjaxError(
            f"the tensor {name} holds NaN, so the checkpoint is damaged; download or make it again"
        )


def _upload(weight: Weight, batch: _Batch, buffers: list[_Buffer], mesh: DeviceMesh) -> list[Any]:
    abstract = weight.variable.get_value()
    shape = mesh.parallel.shard_shape(abstract.shape, weight.variable.weight_spec.axes)
    return [
        jax.device_put(buffer.view(abstract.dtype).reshape(shape), holder)
        for buffer, holders in zip(buffers, batch.values(), strict=True)
        for holder in holders
    ]


def _assemble(weight: Weight, shards: list[jax.Array], mesh: DeviceMesh) -> jax.Array:
    if mesh.devices is None:
        return shards[0]
    axes = weight.variable.weight_spec.axes
    shape = mesh.parallel.padded_shape(weight.variable.get_value().shape, axes)
    return jax.make_array_from_single_device_arrays(shape, mesh.sharding(mesh.spec(axes)), shards)
