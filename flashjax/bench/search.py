"""Finding good settings in few trials, since each may have to compile an engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

type Candidate = dict[str, int]

_MARGIN = 1.03  # A smaller gain is taken for noise.


class Score(NamedTuple):
    goodput: float
    slo_ratio: float  # The median request's worst latency, as a multiple of its target.

    def beats(self, other: "Score") -> bool:
        """Compare goodput. While both are zero, the one closer to its SLOs wins."""
        if self.goodput or other.goodput:
            return self.goodput > other.goodput * _MARGIN
        return self.slo_ratio * _MARGIN < other.slo_ratio


class Unordered(list[int]):
    """An axis on which a value says nothing of its neighbours, so all are tried."""


def ladder(start: int, least: int, most: int) -> list[int]:
    """List `start` with its repeated halves and doubles, within the bounds."""
    doubled = (start << shift for shift in range(most.bit_length()))
    halved = (start >> shift for shift in range(start.bit_length()))
    return sorted({start, *(value for value in (*doubled, *halved) if least <= value <= most)})


def coordinate_search(
    axes: Mapping[str, Sequence[int]], start: Candidate, trial: Callable[[Candidate], Score]
) -> Candidate:
    """Walk along one axis at a time while the score improves, until no neighbour is better.

    No settings are tried twice.
    """
    scores: dict[tuple[int, ...], Score] = {}

    def score(settings: Candidate) -> Score:
        if (key := tuple(settings.values())) not in scores:
            scores[key] = trial(settings)
        return scores[key]

    best, before = start, None
    score(best)
    while best != before:
        before = best
        for name, values in axes.items():
            if isinstance(values, Unordered):
                for value in values:
                    if score(other := best | {name: value}).beats(score(best)):
                        best = other
                continue
            for direction in 1, -1:
                while 0 <= (index := values.index(best[name]) + direction) < len(values):
                    neighbour = best | {name: values[index]}
                    if not score(neighbour).beats(score(best)):
                        break
                    best = neighbour
    return best
