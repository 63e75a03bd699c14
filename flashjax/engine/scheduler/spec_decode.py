"""Speculative decoding: which drafts to verify next. This changes speed, never the answer.

Draft acceptance is in `runner/sampler.py`.
"""

import bisect
import itertools
import operator
import statistics
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

from flashjax.engine.request import Request
from flashjax.engine.step import DraftTokens, ScheduledRequest
from flashjax.planning.limits import SchedulerConfig

_LONGEST_NGRAM, _SHORTEST_NGRAM = 4, 2
_LOOKUP_TOKENS = 65_536
_STEPS_BEFORE_EXPLORING = (
    32  # Trying another bucket may compile it, which a short reply would feel.
)
_TIMINGS_KEPT, _TIMINGS_TRUSTED = 9, 3  # One alone may be a compile of some other part.
_TIMINGS_LAST = 512  # Steps.
_WORTH_A_PROMPT_ROW = 0.5  # Beside a prefill, a draft takes the place of a prompt token.


def propose_ngram(request: Request, count: int) -> DraftTokens:
    """What followed the latest earlier use of the sequence's last few tokens."""
    tokens = request.token_ids[-_LOOKUP_TOKENS:]
    text, width = array("i", tokens).tobytes(), array("i").itemsize
    for length in range(min(_LONGEST_NGRAM, len(tokens) - 1), _SHORTEST_NGRAM - 1, -1):
        ending, limit = text[-length * width :], len(text) - width
        while (found := text.rfind(ending, 0, limit)) > 0 and found % width:
            limit = found + len(ending) - 1
        if found >= 0:
            # A match near the end means a short loop, which is taken to go on.
            following = itertools.cycle(tokens[found // width + length :][:count])
            prob = (request.num_accepted_tokens + 1) / (request.num_draft_tokens + 2)
            return DraftTokens(list(itertools.islice(following, count)), [prob**0.5] * count)
    return DraftTokens()


class StepTimes:
    """How long a decoding step takes, for each batch bucket."""

    def __init__(self, sizes: Sequence[int], ranks: int = 1) -> None:
        self._sizes = [size * ranks for size in sizes]  # As if the ranks were evenly loaded.
        self._seconds: dict[int, deque[float]] = {}
        self._last_timed: dict[int, int] = {}
        self.steps = 0

    def record(self, rows: int, seconds: float) -> None:
        self.steps += 1
        if (size := self._size(rows)) in self._seconds:
            self._seconds[size].append(seconds)
        else:  # The first may include a compile.
            self._seconds[size] = deque(maxlen=_TIMINGS_KEPT)
        self._last_timed[size] = self.steps
        for other, step in self._last_timed.items():
            if (
                self.steps - step > _TIMINGS_LAST
            ):  # Or a slow spell would rule a bucket out for good.
                self._seconds[other].clear()

    def estimate(self, rows: int) -> float:
        """An untimed bucket gets the best that it could do, so that it is tried if it may win."""
        size = self._size(rows)
        trusted = (
            (s, times) for s, times in self._seconds.items() if len(times) >= _TIMINGS_TRUSTED
        )
        medians = {other: statistics.median(times) for other, times in trusted}
        if size in medians:
            return medians[size]
        known = medians.items()
        return max((seconds * min(size / other, 1) for other, seconds in known), default=1.0)

    def _size(self, rows: int) -> int:
        return self._sizes[min(bisect.bisect_left(self._sizes, rows), len(self._sizes) - 1)]


class DraftPlanner:
    """Chooses, over all the ranks, the drafts to verify. The scheduler calls it in each step."""

    def __init__(
        self,
        limits: SchedulerConfig,
        drafter: Callable[[Request, int], DraftTokens] | None,
        times: StepTimes | None,
    ) -> None:
        """Without a `drafter`, drafts come from the last step. Without `times`, all are kept."""
        self.count, self._max_model_len = limits.num_drafts, limits.max_model_len
        self.drafter, self.times = drafter, times
        self._timed_rows, self._started = 0, 0.0

    def plan(self, running: Sequence[Request]) -> None:
        """Leave each request with the drafts that it should verify."""
        decoding = [r for r in running if r.num_uncomputed_tokens == 1 and r.num_output_tokens]
        for request in decoding:
            drafts = self.drafter(request, self.count) if self.drafter else request.drafts
            # Drafts may run past the reply's end: trimming them would call for other batch buckets.
            room = self._max_model_len - len(request.token_ids)
            request.drafts = drafts.first(min(self.count, room))
        if self.times:
            self._keep_the_profitable(self.times, decoding, alone=len(decoding) == len(running))

    def start_timing(
        self, scheduled: Sequence[ScheduledRequest], requests: Mapping[int, Request]
    ) -> None:
        """Only steps that do nothing but decode are timed."""
        decodes = self.times and all(requests[s.id].num_uncomputed_tokens == 1 for s in scheduled)
        self._timed_rows = sum(s.end - s.start for s in scheduled) if decodes else 0
        self._started = time.perf_counter()

    def stop_timing(self) -> None:
        if self.times and self._timed_rows:
            self.times.record(self._timed_rows, time.perf_counter() - self._started)

    def _keep_the_profitable(self, times: StepTimes, requests: list[Request], alone: bool) -> None:
        """Verify the likeliest drafts, as many as give the most expected tokens a second."""
        survivals = (
            (prob, index)
            for index, request in enumerate(requests)
            for prob in itertools.accumulate(request.drafts.accept_probs, operator.mul)
        )
        ranked = sorted(survivals, key=lambda pair: -pair[0])
        if not alone:
            ranked = [pair for pair in ranked if pair[0] >= _WORTH_A_PROMPT_ROW]
        elif ranked and times.steps >= _STEPS_BEFORE_EXPLORING:
            gains = list(itertools.accumulate((prob for prob, _ in ranked), initial=len(requests)))
            rates = [gain / times.estimate(len(requests) + n) for n, gain in enumerate(gains)]
            ranked = ranked[: rates.index(max(rates))]
        kept = Counter(index for _, index in ranked)
        for index, request in enumerate(requests):
            request.drafts = request.drafts.first(kept[index])
