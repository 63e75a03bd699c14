"""Converting DeepSeek's format to Orbax and back, a chunk at a time."""

import contextlib
import dataclasses
import gzip
import json
import logging
import math
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints_convert.reader import Checkpoint, digests
from checkpoints_convert.resumable import destination, write_whole
from flashjax.checkpoint.manifest import Weight, tensor_specs, weights_of
from flashjax.checkpoint.orbax_format import FORMAT_VERSION, HEADERS, MANIFEST, WEIGHTS, ArrayEntry
from flashjax.checkpoint.safetensors_format import INDEX, corrupt_file_error, shard_names
from flashjax.checkpoint.tensors import pieces_of
from flashjax.errors import FlashjaxError, first_line
from flashjax.utils.log import Advance, logger, progress, size_text

CHUNK_BYTES = 2**25
TABLE_CHUNK_BYTES = 2**28  # Larger, since a table on disk keeps all its chunks open.


def convert(source: str, folder: Path, to: str, revision: str | None = None) -> None:
    checkpoint = Checkpoint(source, revision)
    if checkpoint.converted == (to == "orbax"):
        other = "hf" if checkpoint.converted else "orbax"
        raise FlashjaxError(f"{source} is in that format already; did you mean --to {other}?")
    if folder.resolve().is_relative_to(checkpoint.folder.resolve()):
        raise FlashjaxError(f"{folder} is inside the source; name a folder elsewhere")
    if extra := checkpoint.tensors.keys() - tensor_specs(checkpoint.model).keys():
        raise FlashjaxError(
            f"{min(extra)} belongs to a part that config.json leaves out, and would be lost; "
            "use the checkpoint's own config.json"
        )
    if left := checkpoint.other_files():
        logger.warning("these are not copied: %s", ", ".join(left))
    job, size = f"{to} {FORMAT_VERSION} {checkpoint.fingerprint()}", checkpoint.size
    with destination(folder, job, size), progress("Converting", size, in_bytes=True) as advance:
        (_to_orbax if to == "orbax" else _to_safetensors)(checkpoint, folder, advance)
        for name, path in checkpoint.side_files().items():
            write_whole(folder / name, [path.read_bytes()])
    logger.info("wrote %s to %s", size_text(size), folder)


def _to_orbax(checkpoint: Checkpoint, folder: Path, advance: Advance) -> None:
    weights = {
        w.names[0].replace(".experts.0.", ".experts."): w for w in weights_of(checkpoint.model)
    }
    if not (folder / WEIGHTS).exists():
        _start_orbax(folder, weights)
    entries = {
        name: _write_array(checkpoint, weight, folder / WEIGHTS / name, advance)
        for name, weight in weights.items()
    }
    for name in shard_names(checkpoint.folder):
        with (checkpoint.folder / name).open("rb") as file:
            header = (length := file.read(8)) + file.read(int.from_bytes(length, "little"))
        write_whole(folder / HEADERS / f"{name}.gz", [gzip.compress(header, mtime=0)])
    if (index := checkpoint.folder / INDEX).exists():
        write_whole(folder / HEADERS / f"{INDEX}.gz", [gzip.compress(index.read_bytes(), mtime=0)])
    arrays = {name: dataclasses.asdict(entry) for name, entry in entries.items()}
    manifest = {"format_version": FORMAT_VERSION, "arrays": arrays, "digests": digests(folder)}
    write_whole(folder / MANIFEST, [json.dumps(manifest).encode()])


def _start_orbax(folder: Path, weights: dict[str, Weight]) -> None:
    """Orbax saves only whole arrays, so have it save placeholders, which are then replaced."""
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns that there is nothing to merge.
    for leftover in folder.glob("start*"):
        shutil.rmtree(leftover)
    start = folder.resolve() / "start"
    placeholders = {name: np.zeros(1, weight.variable.dtype) for name, weight in weights.items()}
    with _as_os_error():
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(start, placeholders)
    for name in weights:
        shutil.rmtree(start / name)
    start.rename(folder / WEIGHTS)


def _write_array(
    checkpoint: Checkpoint, weight: Weight, path: Path, advance: Advance
) -> ArrayEntry:
    import tensorstore

    abstract, leading = weight.variable.get_value(), weight.variable.weight_spec.axes[0]
    length, row_bytes = abstract.shape[0], weight.size // abstract.shape[0]
    most = max((TABLE_CHUNK_BYTES if leading == "engram_rows" else CHUNK_BYTES) // row_bytes, 1)
    rows = math.ceil(length / math.ceil(length / most))  # Zarr pads the last chunk, so even them.
    experts = length if leading == "experts" else 0
    entry = ArrayEntry(*weight.spec, experts, rows * row_bytes)
    spec: Any = {
        "driver": "zarr",
        "kvstore": {"driver": "file", "path": str(path.resolve())},
        "metadata": {"chunks": [rows, *abstract.shape[1:]], "compressor": None},
        "store_data_equal_to_fill_value": True,
    }
    with _as_os_error():
        array = tensorstore.open(
            spec, open=True, create=True, dtype=abstract.dtype, shape=abstract.shape
        ).result()
    for leftover in path.glob("*.__lock"):
        leftover.unlink()

    for index, start in enumerate(range(0, length, rows)):
        count = min(rows, length - start)
        if not entry.chunk_path(path, index).exists():  # A chunk is written whole or not at all.
            raw = np.empty((count, row_bytes), np.uint8)
            if experts:
                for name, target in zip(weight.names[start:], raw, strict=False):
                    checkpoint.tensors[name].read_into(target)
            else:
                checkpoint.tensors[weight.names[0]].read_into(raw.reshape(-1), start * row_bytes)
            values = raw.view(abstract.dtype).reshape(count, *abstract.shape[1:])
            with _as_os_error():
                array[start : start + count].write(values).result()
        advance(count * row_bytes)
    return entry


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """TensorStore reports a full disk as a ValueError."""
    try:
        yield
    except ValueError as error:
        raise OSError(first_line(error)) from error


def _to_safetensors(checkpoint: Checkpoint, folder: Path, advance: Advance) -> None:
    def shard(header: bytes, names: list[str]) -> Iterator[Any]:
        yield header
        for name in names:
            for piece in pieces_of(checkpoint.tensors[name]):
                yield piece.data
                advance(len(piece))

    unwritten = set(checkpoint.tensors)
    for path in sorted((checkpoint.folder / HEADERS).glob("*.gz")):
        try:
            content = gzip.decompress(path.read_bytes())
        except (OSError, EOFError, zlib.error):
            raise corrupt_file_error(path, "is damaged") from None
        entries = {} if path.stem == INDEX else json.loads(content[8:])
        entries.pop("__metadata__", None)
        names = sorted(entries, key=lambda name: entries[name]["data_offsets"])
        if (folder / path.stem).exists():
            advance(sum(checkpoint.tensors[name].spec.size for name in names))
        else:
            write_whole(folder / path.stem, shard(content, names))
        unwritten -= set(names)
    if unwritten:
        raise corrupt_file_error(checkpoint.folder / HEADERS, f"has no header for {min(unwritten)}")
