"""Writing a response's JSON in pieces, so that its long lists and texts are never held whole."""

import dataclasses
import itertools
import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

_HOLE = secrets.token_hex(12)


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A list whose items are made and written this many at a time."""

    items: Iterable[Any]
    batch: int = 4096

    def pieces(self) -> Iterator[str]:
        yield "["
        for index, batch in enumerate(itertools.batched(self.items, self.batch)):
            yield "," * bool(index)
            yield from json_pieces(batch, kept=slice(1, -1))
        yield "]"


@dataclasses.dataclass(frozen=True)
class LazyText:
    """A string, given as its parts."""

    parts: Iterable[str]

    def pieces(self) -> Iterator[str]:
        return itertools.chain('"', (json.dumps(part)[1:-1] for part in self.parts), '"')


@dataclasses.dataclass(frozen=True)
class Verbatim:
    """JSON whose numbers must keep every digit."""

    text: str

    def pieces(self) -> Iterator[str]:
        yield self.text.replace("\n", " ").replace("\r", " ")  # A batch's record is one line.


def json_pieces(
    content: Any, separators: tuple[str, str] | None = (",", ":"), kept: slice = slice(None)
) -> Iterator[str]:
    later: list[Lazy | LazyText | Verbatim] = []

    def leave_a_hole(value: Lazy | LazyText | Verbatim) -> str:
        later.append(value)
        return _HOLE

    # ASCII only: some clients split lines at U+2028 and its kin.
    text = json.dumps(content, separators=separators, default=leave_a_hole)[kept]
    first, *rest = text.split(f'"{_HOLE}"') if later else [text]
    yield first
    for value, following in zip(later, rest, strict=True):
        yield from value.pieces()
        yield following
