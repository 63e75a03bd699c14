"""A checkpoint's fingerprint: a hash of all that its answers depend on, in either format."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flashjax.checkpoint.orbax_format import WEIGHTS
from flashjax.checkpoint.safetensors_format import shard_names
from flashjax.checkpoint.source import CONFIG, TOKENIZER
from flashjax.checkpoint.tensors import AnyTensor, is_converted, open_tensors, read_piece
from flashjax.utils.log import logger, progress, size_text
from flashjax.utils.paths import cache_folder

_PIECE = 2**24  # Part of the hash's definition.
_WORTH_REMEMBERING = 2**28


def checkpoint_fingerprint(folder: Path) -> bytes:
    config, tokenizer = (json.loads((folder / name).read_bytes()) for name in (CONFIG, TOKENIZER))
    text = json.dumps([config, tokenizer], sort_keys=True)
    if not config["text_config"].get("rope_scaling") and "yarn" in json.dumps(config):
        text += "yarn"  # An older flashjax ran such a file without it, and saved wrong KV.
    return hashlib.sha256(text.encode() + _weights(folder)).digest()


def file_stamp(folder: Path) -> tuple[str, int]:
    """A hash that changes whenever a file of weights is written or moved, and their total size."""
    if is_converted(folder):
        paths = sorted((folder / WEIGHTS).glob("*/*"))
    else:
        paths = [folder / name for name in shard_names(folder)]
    stats = [(os.fspath(path.resolve()), path.stat()) for path in paths]
    facts = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return hashlib.sha256(ascii(facts).encode()).hexdigest(), sum(s.st_size for _, s in stats)


def remembered(name: str, compute: Callable[[], bytes]) -> bytes:
    """A SHA-256 digest that is kept on disk. A full disk may cut it off, and a crash zero it."""
    saved = cache_folder() / "identities" / name
    with contextlib.suppress(OSError):
        if len(digest := saved.read_bytes()) == hashlib.sha256().digest_size and any(digest):
            return digest
    digest = compute()
    with contextlib.suppress(OSError):
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_bytes(digest)
    return digest


def _weights(folder: Path) -> bytes:
    """Hashes every byte, as a fine-tune may change only a few rows."""
    stamp, size = file_stamp(folder)

    def compute() -> bytes:
        logger.info("hashing %s of weights, to fingerprint their KV cache", size_text(size))
        return _hash_tensors(folder)

    return _hash_tensors(folder) if size < _WORTH_REMEMBERING else remembered(stamp, compute)


def _hash_tensors(folder: Path) -> bytes:
    tensors, whole = open_tensors(folder), hashlib.sha256()
    pieces = [(n, at) for n in sorted(tensors) for at in range(0, tensors[n].spec.size, _PIECE)]
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads,
        progress("Hashing", len(pieces)) as advance,
    ):
        digests = threads.map(lambda piece: _hash_piece(tensors[piece[0]], piece[1]), pieces)
        for (name, _), digest in zip(pieces, digests, strict=True):
            whole.update(name.encode() + digest)
            advance(1)
    return whole.digest()


def _hash_piece(tensor: AnyTensor, offset: int) -> bytes:
    return hashlib.sha256(read_piece(tensor, offset, _PIECE).data).digest()
