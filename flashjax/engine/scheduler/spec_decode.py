"""Speculative decoding: how many drafts to verify next. This changes speed, never the answer.

The device chooses which, in `runner/prepare.py`, and accepts them in `runner/sampler.py`.
"""

import bisect
import itertools
import operator
import statistics
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from flashjax.engine.request import Request
from flashjax.engine.scheduler.decode_slots import DecodeSlots, SlotMask, UnreadStep
from flashjax.engine.scheduler.scheduler import Scheduler
from flashjax.engine.step import DecodeBatch, DraftTokens, HostDrafts, SampledTokens
from flashjax.planning.limits import SchedulerConfig

_LONGEST_NGRAM, _SHORTEST_NGRAM = 4, 2
_LOOKUP_TOKENS = 65_536
# Trying another bucket may compile it, which a short reply would feel.
_STEPS_BEFORE_EXPLORING = 32
_TIMINGS_KEPT, _TIMINGS_TRUSTED = 9, 3  # One alone may be a compile of some other part.
_TIMINGS_LAST = 512  # Steps.
_PRIOR_DISCOUNT = 0.85  # Neighbouring tokens share more experts than a prior expects.
_WORTH_A_PROMPT_ROW = 0.5  # Beside a prefill, a draft takes the place of a prompt token.
_WEIGHT_OF_THE_LATEST = (
    0.25  # Older drafts only hint at the next ones' chances, so they are averaged.
)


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
    """How long a decoding step takes, for each of some numbers of rows."""

    def __init__(self, sizes: Sequence[int], prior: Callable[[int], float] | None = None) -> None:
        """`prior` estimates the seconds for some rows, where that is known to grow steeply."""
        self._sizes, self.sizes, self.steps = sizes, np.array(sizes), 0
        self._seconds: dict[int, deque[float]] = {}
        self._medians = np.zeros(len(sizes))  # 0 where there are too few timings.
        self._last_timed = np.zeros(len(sizes), np.int64)
        self._least_ratios = np.minimum(self.sizes[:, None] / self.sizes, 1)
        self._prior = np.array([*map(prior, sizes)]) if prior else None

    @property
    def can_choose(self) -> bool:
        """With a prior, verifying every draft meanwhile would cost more than a compile."""
        return self._prior is not None or self.steps >= _STEPS_BEFORE_EXPLORING

    def record(self, rows: int, seconds: float) -> None:
        self.steps += 1
        if (bucket := bisect.bisect_left(self._sizes, rows)) not in self._seconds:
            self._seconds[bucket] = deque(maxlen=_TIMINGS_KEPT)  # The first may include a compile.
            return
        timings = self._seconds[bucket]
        if self.steps - self._last_timed[bucket] > _TIMINGS_LAST:
            timings.clear()
        timings.append(seconds)
        self._last_timed[bucket] = self.steps
        self._medians[bucket] = statistics.median(timings) * (len(timings) >= _TIMINGS_TRUSTED)

    def estimates(self) -> Float[np.ndarray, " buckets"]:
        """An untimed bucket gets the best that it could do, so that it is tried if it may win."""
        # Old timings lapse, or a slow spell would rule a bucket out for good.
        medians = self._medians * (self._last_timed >= self.steps - _TIMINGS_LAST)
        if self._prior is not None:
            scale = (medians / self._prior)[medians > 0].min(initial=np.inf) * _PRIOR_DISCOUNT
            return np.where(medians, medians, self._prior * (scale if medians.any() else 1))
        return np.where(medians, medians, (self._least_ratios * medians).max(1, initial=1e-9))


class DraftPlanner:
    """Chooses how many drafts each rank verifies. The scheduler calls it in each step."""

    def __init__(
        self,
        limits: SchedulerConfig,
        drafter: Callable[[Request, int], DraftTokens | None] | None,
        times: StepTimes | None,
    ) -> None:
        """Where `drafter` gives none, the device's are used. Without `times`, all are kept."""
        self.count, self.drafter, self.times = limits.num_drafts, drafter, times
        self._shape = limits.ranks, limits.max_num_seqs
        self._depths = np.arange(self.count)
        # What is expected of each slot's next drafts, and the latest that were read.
        self._survival = np.ones((limits.ranks * limits.max_num_seqs, self.count), np.float32)
        self._drafts = np.zeros(self._survival.shape, np.int32)
        self._last_read = 0.0

    def plan(
        self, decoding: DecodeSlots, going: SlotMask, ranks: Sequence[Scheduler]
    ) -> DecodeBatch:
        slots = going.reshape(self._shape)
        sequences = slots.sum(1).tolist()
        if not (self.count and any(sequences)):
            return DecodeBatch(slots, sequences, [0] * len(ranks))
        room = (decoding.capacity - decoding.length - (decoding.ahead > 0)) * going
        survival, host_drafts = self._survival, {}
        if self.drafter:
            survival = survival.copy()
            for index in going.nonzero()[0].tolist():
                request, ahead = decoding.requests[index], int(decoding.ahead[index])
                if (drafts := self.drafter(request, ahead + self.count)) is not None:
                    own = [*itertools.accumulate(drafts.accept_probs[: self.count], operator.mul)]
                    host_drafts[index] = HostDrafts(len(request.token_ids), drafts.tokens, own)
                    survival[index, : len(own)], room[index] = own, min(room[index], len(own))
        fits = (self._depths < room[:, None]).reshape(len(ranks), -1)
        most = np.minimum(fits.sum(1), [*map(Scheduler.room_for_drafts, ranks, sequences)])
        if self.times:
            survival = survival.reshape(fits.shape) * fits
            if any(rank.prefilling for rank in ranks):
                most = np.minimum(most, (survival >= _WORTH_A_PROMPT_ROW).sum(1))
            elif self.times.can_choose:
                most = _most_profitable(self.times, survival, np.array(sequences), most)
        return DecodeBatch(slots, sequences, most.tolist(), host_drafts)

    def observe(self, step: UnreadStep, sampled: SampledTokens | None, is_stale: bool) -> None:
        """A step has been read. Its drafts are stale if the next one is already scheduled."""
        if sampled:
            self._drafts = sampled.drafts
        if not self.times:
            return
        began, self._last_read = max(step.scheduled_at, self._last_read), time.monotonic()
        if step.only_decodes:
            self.times.record(step.rows, self._last_read - began)
        if sampled:
            weights = (sampled.num_tokens > 0) * np.float32(
                _WEIGHT_OF_THE_LATEST if is_stale else 1
            )
            self._survival += weights[:, None] * (sampled.survival - self._survival)

    def drafts_of(self, request: Request, index: int, step: UnreadStep) -> Sequence[int]:
        """All that the oldest unread step may verify for a request."""
        if own := step.host_drafts.get(index):
            return own.tokens[len(request.token_ids) - own.start :][: step.most_drafts]
        return self._drafts[index, : step.most_drafts].tolist()


def _most_profitable(
    times: StepTimes,
    survival: Float[np.ndarray, "ranks drafts"],
    sequences: np.ndarray,
    most: np.ndarray,
) -> np.ndarray:
    """Each rank's drafts in the bucket that gives the most expected tokens a second."""
    gains = np.zeros((len(survival), survival.shape[1] + 1), np.float32)
    np.sort(survival)[:, ::-1].cumsum(1, out=gains[:, 1:])
    room = times.sizes[:, None] - sequences
    drafts = np.maximum(np.minimum(room, most), 0)
    tokens = (gains[np.arange(len(gains)), drafts] + sequences).sum(1)
    return drafts[(tokens * (room.min(1) >= 0) / times.estimates()).argmax()]
