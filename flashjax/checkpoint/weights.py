"""Filling an abstract model with a checkpoint's bytes."""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Integer, UInt8

from flashjax.checkpoint.manifest import weights_of
from flashjax.checkpoint.shards import Tensor
from flashjax.model.transformer import Transformer
from flashjax.report import progress
from pallas_kernels.formats import Packed

type EngramPlace = Literal["device", "host", "disk"]

_ALIGNMENT = 64  # A CPU device adopts a buffer that is aligned so, instead of copying it.
_READ_SIZE = 2**26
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
    model: Transformer, tensors: Mapping[str, Tensor], engram: EngramPlace
) -> dict[int, EngramTable]:
    """Fill in the model. Engram tables that stay off the device leave it, and are returned."""
    off_device = {}
    for layer in model.config.engram_layer_ids if engram != "device" else ():
        del model.layers[layer].engram.embed
        name = f"layers.{layer}.engram.embed"
        off_device[layer] = [tensors[f"{name}.weight"], tensors[f"{name}.scale"]]
    weights = list(weights_of(model))
    total = sum(weight.size for weight in weights)
    if engram == "host":
        total += sum(tensor.spec.size for pair in off_device.values() for tensor in pair)

    with progress("Loading", total, in_bytes=True) as advance, ThreadPoolExecutor(_READERS) as pool:
        for weight in weights:
            raw = _read([tensors[name] for name in weight.names], pool, advance)
            abstract = weight.variable.get_value()
            array = jax.device_put(raw.view(abstract.dtype).reshape(abstract.shape))
            # Waiting for the transfer keeps one weight in host memory at a time.
            weight.variable.set_value(array.block_until_ready())

        def host_array(tensor: Tensor) -> np.ndarray:
            raw = tensor.mapped() if engram == "disk" else _read([tensor], pool, advance)
            return raw.reshape(tensor.spec.shape)

        return {layer: EngramTable(*map(host_array, pair)) for layer, pair in off_device.items()}


def _read(
    tensors: list[Tensor], pool: Executor, advance: Callable[[int], None]
) -> UInt8[np.ndarray, " bytes"]:
    """Tensors of one size, end to end."""
    size = tensors[0].spec.size
    buffer = np.empty(len(tensors) * size + _ALIGNMENT, np.uint8)
    buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :][: len(tensors) * size]

    def read_piece(piece: tuple[int, int]) -> int:
        index, offset = piece
        target = buffer.reshape(-1, size)[index, offset : offset + _READ_SIZE]
        tensors[index].read_into(target, offset)
        return len(target)

    pieces = [(i, offset) for i in range(len(tensors)) for offset in range(0, size, _READ_SIZE)]
    for amount in (pool.map if len(buffer) > _READ_SIZE else map)(read_piece, pieces):
        advance(amount)
    return buffer
