"""Safetensors files, read from their headers: the `safetensors` package cannot load FP8 types."""

import json
import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer, UInt8

from flashjax.checkpoint.config_file import read_json
from flashjax.errors import FlashjaxError, first_line

INDEX, SINGLE_SHARD = "model.safetensors.index.json", "model.safetensors"
ITEM_SIZES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1}
_MAX_HEADER = 100_000_000  # The format's own limit.


class TensorSpec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Tensor(NamedTuple):
    """Where a tensor's bytes are."""

    spec: TensorSpec
    path: Path
    start: int
    end: int

    def read_into(self, buffer: UInt8[np.ndarray, " bytes"], offset: int = 0) -> None:
        """Uses plain reads, as mapped pages would count a second time in the process's memory."""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.start + offset)
            while len(buffer):
                if not (count := file.readinto(buffer.data)):
                    raise corrupt_file_error(self.path, "was cut off while it was being read")
                buffer = buffer[count:]

    def mapped_rows(self) -> Any:
        """The tensor's rows of bytes, left on disk, to be indexed by an array of row numbers."""
        return RowsOnDisk(self)

    def mapped(self) -> UInt8[np.ndarray, " bytes"]:
        """The tensor's bytes, memory-mapped for random access."""
        return np.frombuffer(_map_at_random(self.path), np.uint8, self.end - self.start, self.start)


class RowsOnDisk:
    def __init__(self, tensor: Tensor) -> None:
        self._mapping, self._start = _map_at_random(tensor.path), tensor.start
        data = np.frombuffer(self._mapping, np.uint8, tensor.spec.size, tensor.start)
        self._rows = data.reshape(tensor.spec.shape[0], -1)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, ids: Integer[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape width"]:
        """Prefetches all the rows at once, as page faults would read them one at a time."""
        width = self._rows.shape[1]
        starts = self._start + np.unique(ids).astype(np.int64) * width
        for page in np.unique(np.append(starts, starts + width - 1) // mmap.PAGESIZE).tolist():
            self._mapping.madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, 1)
        return self._rows[ids]


def _map_at_random(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)
    return mapping


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return sorted(path.name for path in folder.glob("*.safetensors")) or [SINGLE_SHARD]
    return sorted(set(read_index(folder).values()))


def read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX
    weight_map: Any = read_json(path).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise corrupt_file_error(path, "has no weight_map from tensors to files in its folder")
    return weight_map


def read_headers(folder: Path, names: list[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in names:
        header = read_header(folder / name)
        if twice := min(header.keys() & tensors.keys(), default=None):
            raise FlashjaxError(
                f"tensor {twice} is in both {tensors[twice].path} and {name}; "
                "keep the shards of one checkpoint only"
            )
        tensors |= header
    return tensors


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
            if length > _MAX_HEADER or 8 + length > size:
                raise corrupt_file_error(path, "is cut off, or is not a safetensors file")
            header = file.read(length)
    except FileNotFoundError:
        raise corrupt_file_error(path, "is missing") from None
    except OSError as error:
        raise corrupt_file_error(path, f"cannot be read ({first_line(error)})") from error
    tensors = {}
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                spec = TensorSpec(entry["dtype"], tuple(entry["shape"]))
                start, end = (8 + length + offset for offset in entry["data_offsets"])
                if start < 8 + length or (spec.dtype in ITEM_SIZES and spec.size != end - start):
                    raise ValueError(entry)
                tensors[name] = Tensor(spec, path, start, end)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise corrupt_file_error(path, "has a damaged header") from error
    if (needed := max((tensor.end for tensor in tensors.values()), default=0)) > size:
        raise corrupt_file_error(path, f"is cut off at {size:,} of {needed:,} bytes")
    return tensors


def corrupt_file_error(path: Path, fault: str) -> FlashjaxError:
    kind = "shard" if path.suffix == ".safetensors" else "file"
    return FlashjaxError(f"the {kind} {path} {fault}; download or copy it again")
