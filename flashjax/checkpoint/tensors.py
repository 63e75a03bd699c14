"""A checkpoint's tensors, in either format."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from flashjax.checkpoint import orbax_format
from flashjax.checkpoint.safetensors_format import Tensor, read_headers, shard_names

type AnyTensor = Tensor | orbax_format.ChunkedTensor

_PIECE = 2**24


def is_converted(folder: Path) -> bool:
    return (folder / orbax_format.MANIFEST).exists()


def open_tensors(folder: Path) -> Mapping[str, AnyTensor]:
    if is_converted(folder):
        return orbax_format.read_tensors(folder)
    return read_headers(folder, shard_names(folder))


def read_piece(tensor: AnyTensor, offset: int, most: int) -> UInt8[np.ndarray, " bytes"]:
    piece = np.empty(min(most, tensor.spec.size - offset), np.uint8)
    tensor.read_into(piece, offset)
    return piece


def pieces_of(tensor: AnyTensor) -> Iterator[UInt8[np.ndarray, " bytes"]]:
    return (read_piece(tensor, offset, _PIECE) for offset in range(0, tensor.spec.size, _PIECE))
