"""What the books ask of the device between steps. Each is done in its turn."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from flashjax.cache.serialization import State


class WindowCopy(NamedTuple):
    """Between a slot's rings and a snapshot of the window that ends at `border`."""

    slot: int
    border: int
    entry: int
    saves: bool
    rank: int = 0


class TableRow(NamedTuple):
    slot: int
    pages: list[int]
    rank: int = 0


class StateRead(NamedTuple):
    """To the host: these pages, and the slot's window if that has an end."""

    slot: int
    pages: Sequence[int]
    window_end: int | None
    decoder_start: int
    result: Future[State] | None
    rank: int = 0


class StateWrite(NamedTuple):
    """From the host, into these pages and the slot's rings."""

    slot: int
    pages: Sequence[int]
    state: State
    rank: int = 0


type Copy = WindowCopy | TableRow | StateRead | StateWrite
