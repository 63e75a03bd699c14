"""Converted checkpoints: an Orbax checkpoint in `weights/`, beside the config and the tokenizer.

Each array is one of the model's variables, with a layer's experts stacked. It is an uncompressed
Zarr array whose chunks split the first axis only. So Orbax restores it onto any mesh, and here its
chunks are read, or mapped, as plain runs of bytes.
"""

import dataclasses
import math
import resource
from pathlib import Path

import numpy as np
from jaxtyping import Integer, UInt8

from flashjax.checkpoint.config_file import read_json
from flashjax.checkpoint.safetensors_format import Tensor, TensorSpec, corrupt_file_error
from flashjax.errors import FlashjaxError

FORMAT_VERSION = 1
MANIFEST, WEIGHTS = "flashjax.json", "weights"
# The shards' headers and their index, so that converting back gives the very same files.
HEADERS = "headers"


@dataclasses.dataclass(frozen=True)
class ArrayEntry:
    """An array, as the manifest describes it, with safetensors' dtype names."""

    dtype: str
    shape: tuple[int, ...]  # Of one tensor.
    experts: int  # How many such tensors are stacked; 0 for a lone one.
    chunk_bytes: int

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, tuple(self.shape))

    @property
    def chunks(self) -> int:
        return math.ceil(self.spec.size * max(self.experts, 1) / self.chunk_bytes)

    def tensor_names(self, name: str) -> list[str]:
        stacked = (name.replace(".experts.", f".experts.{e}.") for e in range(self.experts))
        return list(stacked) or [name]

    def chunk_path(self, array: Path, index: int) -> Path:
        return array / (str(index) + ".0" * (len(self.shape) + bool(self.experts) - 1))


@dataclasses.dataclass(frozen=True)
class ChunkedTensor:
    """A tensor inside a chunked array, with the interface of a safetensors `Tensor`."""

    folder: Path
    entry: ArrayEntry
    start: int  # In the array's bytes.

    @property
    def spec(self) -> TensorSpec:
        return self.entry.spec

    def read_into(self, buffer: UInt8[np.ndarray, " bytes"], offset: int = 0) -> None:
        done = 0
        while done < len(buffer):
            index, within = divmod(self.start + offset + done, self.entry.chunk_bytes)
            part = buffer[done : done + self.entry.chunk_bytes - within]
            self.chunk(index).read_into(part, within)
            done += len(part)

    def chunk(self, index: int) -> Tensor:
        path = self.entry.chunk_path(self.folder, index)
        return Tensor(self.spec, path, 0, self.entry.chunk_bytes)

    def mapped_rows(self) -> "MappedRows":
        # Each mapping keeps a file open, and the full checkpoint's tables have 760 chunks.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 8192 if hard < 0 else min(8192, hard)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        rows, width = self.spec.shape
        chunks = [self.chunk(i).mapped().reshape(-1, width) for i in range(self.entry.chunks)]
        return MappedRows(chunks, rows)


@dataclasses.dataclass(frozen=True)
class MappedRows:
    chunks: list[UInt8[np.ndarray, "rows width"]]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, ids: Integer[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape width"]:
        chunk, row = np.divmod(ids.reshape(-1), len(self.chunks[0]))
        found = np.empty((len(row), self.chunks[0].shape[1]), np.uint8)
        order = np.argsort(chunk)
        for places in np.split(order, np.flatnonzero(np.diff(chunk[order])) + 1):
            found[places] = self.chunks[chunk[places[0]]][row[places]]
        return found.reshape(*ids.shape, -1)


def read_arrays(folder: Path) -> dict[str, ArrayEntry]:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise FlashjaxError(
            f"{folder} is in format {version}, and this flashjax reads {FORMAT_VERSION}; upgrade it"
        )
    try:
        entries = {name: ArrayEntry(**fields) for name, fields in manifest["arrays"].items()}
        if all(entry.chunks > 0 for entry in entries.values()):
            return entries
    except (KeyError, TypeError, AttributeError, ZeroDivisionError):
        pass
    raise corrupt_file_error(folder / MANIFEST, "is damaged")


def read_tensors(folder: Path) -> dict[str, ChunkedTensor]:
    """The tensors, by their names in DeepSeek's format."""
    tensors = {}
    for name, entry in read_arrays(folder).items():
        array = folder / WEIGHTS / name
        for path in (entry.chunk_path(array, index) for index in range(entry.chunks)):
            if not path.is_file() or path.stat().st_size != entry.chunk_bytes:
                raise corrupt_file_error(path, "is missing or cut off")
        for index, tensor in enumerate(entry.tensor_names(name)):
            tensors[tensor] = ChunkedTensor(array, entry, index * entry.spec.size)
    return tensors
