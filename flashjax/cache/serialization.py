"""A sequence's KV cache on the host, and its format for offloading and KV transfer.

Format 1 is a header, the pages, the window, and the SHA-256 of all that. The header holds a content
tag, which is a hash of the model's fingerprint and of the tokens.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

FORMAT_VERSION = 1
_MAGIC, _CHECKSUM_BYTES, _ALIGNMENT = b"FJKV", 32, 64
# Magic, version, tag; page count, bytes per page; the window's end, decoder_start and bytes.
_HEADER = struct.Struct("<4sI32s5Q")

type Bytes = UInt8[np.ndarray, " bytes"]


class Window(NamedTuple):
    """A slot's sliding windows and open groups, for the positions before `end`."""

    end: int
    decoder_start: int  # The decoder's windows hold nothing from before this position.
    rows: Bytes  # The half-filled groups, each layer's window, and last the drafter's.


class HostKV(NamedTuple):
    pages: Sequence[Bytes] = ()  # Each has every KV source's rows and then its index keys.
    window: Window | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.pages)) + (len(self.window.rows) if self.window else 0)


class Unreadable(ValueError):
    """These bytes are not the KV cache that was asked for."""


def content_tag(fingerprint: bytes, name: bytes) -> bytes:
    return hashlib.sha256(fingerprint + name).digest()


def encode(kv: HostKV, tag: bytes) -> Bytes:
    pages, window = kv.pages, kv.window or Window(0, 0, np.empty(0, np.uint8))
    sizes = len(pages), len(pages[0]) if len(pages) else 0, *window[:2], len(window.rows)
    header = np.frombuffer(_HEADER.pack(_MAGIC, FORMAT_VERSION, tag, *sizes), np.uint8)
    data = _aligned(_HEADER.size + kv.size + _CHECKSUM_BYTES)
    np.concatenate([header, *pages, window.rows], out=data[:-_CHECKSUM_BYTES])
    data[-_CHECKSUM_BYTES:] = list(_checksum(data))
    return data


def decode(data: Bytes, tag: bytes) -> HostKV:
    """The result's arrays are views of `data`."""
    if len(data) < _HEADER.size + _CHECKSUM_BYTES:
        raise Unreadable("it is cut off")
    magic, version, its_tag, count, page_bytes, end, decoder_start, window_bytes = (
        _HEADER.unpack_from(data.data)
    )
    if (magic, version) != (_MAGIC, FORMAT_VERSION):
        raise Unreadable(f"it is not in format {FORMAT_VERSION}")
    body = data[_HEADER.size : -_CHECKSUM_BYTES]
    if len(body) != count * page_bytes + window_bytes:
        raise Unreadable("it has the wrong length")
    if _checksum(data) != data[-_CHECKSUM_BYTES:].tobytes():
        raise Unreadable("its checksum is wrong")
    if its_tag != tag:
        raise Unreadable("it is of another model or other tokens")
    pages, rows = np.split(body, [count * page_bytes])
    window = Window(end, decoder_start, rows) if window_bytes else None
    return HostKV(list(pages.reshape(count, page_bytes)), window)


def _aligned(size: int) -> Bytes:
    """An aligned buffer, which JAX can use without a copy."""
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return np.frombuffer(room.data, np.uint8, size, -room.ctypes.data % _ALIGNMENT)


def _checksum(data: Bytes) -> bytes:
    return hashlib.sha256(data[:-_CHECKSUM_BYTES].data).digest()
