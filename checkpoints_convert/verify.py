"""Comparing two checkpoints, byte for byte."""

import filecmp

import numpy as np

from checkpoints_convert.reader import Checkpoint, digests
from flashjax.checkpoint.config_file import read_json
from flashjax.checkpoint.orbax_format import MANIFEST
from flashjax.checkpoint.safetensors_format import corrupt_file_error
from flashjax.checkpoint.tensors import pieces_of
from flashjax.errors import FlashjaxError
from flashjax.utils.log import progress, size_text


def verify(first: str, second: str, revision: str | None = None) -> str:
    """Compare two checkpoints and return a summary, or raise at the first difference."""

    def differ(what: str) -> FlashjaxError:
        return FlashjaxError(f"{second} differs from {first} in {what}; convert or copy it again")

    one, other = Checkpoint(first, revision), Checkpoint(second)
    for folder in (each.folder for each in (one, other) if each.converted):
        recorded, found = read_json(folder / MANIFEST).get("digests", {}), digests(folder)
        if changed := recorded.items() ^ found.items():
            raise corrupt_file_error(folder / min(changed)[0], "has changed since it was written")
    copies = other.side_files()
    for name, path in one.side_files().items():
        if name not in copies or not filecmp.cmp(path, copies[name], shallow=False):
            raise differ(name)
    if lone := one.tensors.keys() ^ other.tensors.keys():
        raise differ(f"whether it has {min(lone)}")
    with progress("Verifying", one.size, in_bytes=True) as advance:
        for name, tensor in one.tensors.items():
            offset = 0
            for a, b in zip(pieces_of(tensor), pieces_of(other.tensors[name]), strict=True):
                if not np.array_equal(a, b):
                    raise differ(f"byte {offset + int(np.argmax(a != b)):,} of {name}")
                offset += len(a)
                advance(len(a))
    return f"All {len(one.tensors):,} tensors, {size_text(one.size)}, are the same."
