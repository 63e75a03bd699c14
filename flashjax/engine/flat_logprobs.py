"""Logprobs in flat arrays, at 8 bytes for each where a dict takes about 100."""

from array import array
from collections.abc import Iterable, Iterator

from flashjax.engine.step import RankedLogprobs


class FlatLogprobs:
    """A list of each token's logprobs. One thread extends it, and any may read it."""

    def __init__(self) -> None:
        self._ids, self._values = array("i"), array("f")
        self._starts, self._ranks = array("q", [0]), array("i")

    def extend(self, rows: Iterable[RankedLogprobs]) -> None:
        for row in rows:
            self._ids += array("i", row)
            self._values += array("f", row.values())
            self._starts.append(len(self._ids))
            self._ranks.append(row.rank)  # Last, since it is what makes the row count.

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, index: int) -> RankedLogprobs:
        own = slice(self._starts[index], self._starts[index + 1])
        row = RankedLogprobs(zip(self._ids[own], self._values[own], strict=True))
        row.rank = self._ranks[index]
        return row

    def __iter__(self) -> Iterator[RankedLogprobs]:
        return map(self.__getitem__, range(len(self)))
