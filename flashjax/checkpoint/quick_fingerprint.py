"""A fingerprint that tells models apart without reading all of a large checkpoint."""

import hashlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from flashjax.checkpoint.config_file import read_json
from flashjax.checkpoint.fingerprint import file_stamp, remembered
from flashjax.checkpoint.safetensors_format import ITEM_SIZES
from flashjax.checkpoint.source import CONFIG, TOKENIZER
from flashjax.checkpoint.tensors import AnyTensor, open_tensors, pieces_of, read_piece
from flashjax.errors import explaining
from flashjax.utils.log import progress

# Batch results store the hash, so these are part of their format.
_WHOLE_CHECKPOINT, _WHOLE_TENSOR, _STRETCH, _SAMPLE = 2**28, 2**16, 2**26, 2**12
_THREADS, _TENSORS_AT_ONCE = 16, 1024  # The reads are small, so they wait on latency.


class QuickFingerprint(NamedTuple):
    content: str
    """The same for a copy or a conversion, wherever it lies."""
    files: str = ""
    """If the weights were only sampled, a hash of their files' paths, sizes and times."""


def quick_fingerprint(folder: Path) -> QuickFingerprint:
    with explaining(f"cannot read {folder}", "check its files", OSError):
        stamp, size = file_stamp(folder)
        if sampled := size > _WHOLE_CHECKPOINT:
            weights = remembered(f"{stamp}-sample-1", lambda: _hash_weights(folder, sampled))
        else:
            weights = _hash_weights(folder, sampled)
    text = json.dumps([read_json(folder / name) for name in (CONFIG, TOKENIZER)], sort_keys=True)
    content = hashlib.sha256(text.encode() + weights).hexdigest()
    return QuickFingerprint(content[:16], stamp[:8] if sampled else "")


def _hash_weights(folder: Path, sampled: bool) -> bytes:
    tensors, whole = open_tensors(folder), hashlib.sha256()
    # A tensor of another type belongs to a part that cannot be loaded.
    names = sorted(name for name in tensors if tensors[name].spec.dtype in ITEM_SIZES)
    with ThreadPoolExecutor(_THREADS) as threads, progress("Fingerprinting", len(names)) as advance:
        for start in range(0, len(names), _TENSORS_AT_ONCE):
            some = names[start : start + _TENSORS_AT_ONCE]
            digests = threads.map(lambda name: _hash_tensor(tensors[name], sampled), some)
            for name, digest in zip(some, digests, strict=True):
                whole.update(ascii(name).encode() + digest)
            advance(len(some))
    return whole.digest()


def _hash_tensor(tensor: AnyTensor, sampled: bool) -> bytes:
    """A sample is the end of each of the tensor's equal stretches."""
    pieces, digest = pieces_of(tensor), hashlib.sha256()
    if sampled and (size := tensor.spec.size) > _WHOLE_TENSOR:
        count = math.ceil(size / _STRETCH)
        ends = (size * (index + 1) // count for index in range(count))
        pieces = (read_piece(tensor, end - _SAMPLE, _SAMPLE) for end in ends)
    for piece in pieces:
        digest.update(piece.data)
    return digest.digest()
