"""Finding stop strings in a text as it arrives, in time that does not depend on their length."""

import bisect
from collections.abc import Sequence


class StopChecker:
    """Holds back the end of the text for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._stops, self._keeps_stop = sorted(stops), keeps_stop
        self._longest = max(map(len, stops), default=0)
        self.held = ""
        self.stopped_by: str | None = None

    def feed(self, piece: str, may_stop: bool) -> str:
        """The text that this piece settles. It ends at the first stop string to be completed."""
        known, text = len(self.held), self.held + piece
        found = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(known - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start, self.stopped_by = min(found)
            self.held = ""
            return text[: end if self._keeps_stop else start]
        # Each position is ruled out once, and is never looked at again.
        starts = range(max(len(text) - self._longest, 0), len(text))
        cut = next((at for at in starts if self._starts_a_stop(text[at:])), len(text))
        self.held = text[cut:]
        return text[:cut]

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
