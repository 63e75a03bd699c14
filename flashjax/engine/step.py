"""What the books ask of the device between steps. Each is done in its turn."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from flashjax.cache.serialization import HostKV


class CopySnapshot(NamedTuple):
    """Between a slot's rings and a snapshot of the window that ends at `border`."""

    slot: int
    border: int
    entry: int
    saves: bool
    rank: int = 0


class SetPageTable(NamedTuple):
    slot: int
    pages: list[int]
    rank: int = 0


class CopyToHost(NamedTuple):
    """To the host: these pages, and the slot's window if that has an end."""

    slot: int
    pages: Sequence[int]
    window_end: int | None
    decoder_start: int
    result: Future[HostKV] | None
    rank: int = 0


class CopyFromHost(NamedTuple):
    """From the host, into these pages and the slot's rings."""

    slot: int
    pages: Sequence[int]
    state: HostKV
    rank: int = 0


type CacheOp = CopySnapshot | SetPageTable | CopyToHost | CopyFromHost
