"""Writing safetensors shards from a stream of bytes, so that no tensor has to fit in memory."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from flashjax.checkpoint.safetensors_format import INDEX, ITEM_SIZES, TensorSpec
from flashjax.checkpoint.source import CONFIG
from flashjax.errors import FlashjaxError, explaining
from flashjax.utils.log import progress, size_text

_SHARD_SIZE = 2**31


type Pieces = Callable[[str, TensorSpec], Iterable[np.ndarray | int]]
"""Gives a tensor's bytes, in order. A number stands for a hole of that many."""


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FlashjaxError(f"{folder} exists and is not an empty folder; name a new one")


def write_checkpoint(
    folder: Path,
    specs: Mapping[str, TensorSpec],
    pieces: Pieces,
    files: Mapping[str, bytes],
    sparse: bool = False,
) -> None:
    """Write a checkpoint into a new or empty folder, which a failure leaves empty."""
    require_empty(folder)
    size = 0 if sparse else sum(spec.size for spec in specs.values())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(f"it takes {size_text(size)}, and {size_text(free)} of the disk is free")
        write_shards(folder, specs, pieces)
        # The config is last, so that a folder with one is complete even after a kill.
        for name in sorted(files, key=lambda name: name == CONFIG):
            (folder / name).write_bytes(files[name])
    except BaseException:
        for pattern in ("model*.safetensors*", *files):
            for path in folder.glob(pattern):
                path.unlink()
        with explaining(f"cannot write to {folder}", "choose another place", OSError):
            raise


def write_shards(folder: Path, specs: Mapping[str, TensorSpec], pieces: Pieces) -> None:
    """Write the shards and their index."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, spec in specs.items():
        if filled and filled + spec.size > _SHARD_SIZE:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += spec.size

    total = sum(spec.size for spec in specs.values())
    weight_map: dict[str, str] = {}
    with progress("Writing", total, in_bytes=True) as advance:
        for number, names in enumerate(shards, 1):
            path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
            names.sort(key=lambda name: -ITEM_SIZES[specs[name].dtype])  # Keeps each one aligned.
            weight_map |= dict.fromkeys(names, path.name)
            with path.open("wb") as file:
                file.write(encode_header({name: specs[name] for name in names}))
                for name in names:
                    for piece in pieces(name, specs[name]):
                        if isinstance(piece, int):
                            file.seek(piece, os.SEEK_CUR)
                            advance(piece)
                        else:
                            advance(file.write(piece.view(np.uint8).data))
                file.truncate()
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))


def encode_header(specs: Mapping[str, TensorSpec]) -> bytes:
    """The safetensors header for these tensors, laid end to end."""
    entries, offset = {}, 0
    for name, spec in specs.items():
        entries[name] = {**spec._asdict(), "data_offsets": [offset, offset + spec.size]}
        offset += spec.size
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header
