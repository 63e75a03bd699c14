"""The decoding requests of every rank, in arrays by slot, and the steps that are still unread.

A step may be scheduled while the one before it runs. The scheduler then knows each length only to
within that step's drafts, so it gives pages for the most that it could be.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Bool, Int

from flashjax.engine.request import Request
from flashjax.engine.step import NO_TOKEN, HostDrafts, SampledTokens, ScheduledRequest
from flashjax.planning.limits import SchedulerConfig

_END_BINS = 2**16  # End tokens are counted by their remainders, so a match is only a candidate.

type BySlot = Int[np.ndarray, " slots"]
type SlotMask = Bool[np.ndarray, " slots"]


@dataclasses.dataclass
class UnreadStep:
    """A scheduled step. A request that leaves its slot is struck from it, and gets no result."""

    most_tokens: BySlot  # That it can add; 0 where it does not sample.
    chunks: dict[int, ScheduledRequest]  # By request id.
    host_drafts: Mapping[int, HostDrafts]
    only_decodes: bool
    rows: int  # Of the busiest rank, for decoding.
    most_drafts: int  # That one request may verify.
    scheduled_at: float


class DecodeSlots:
    """Owns what the scheduler needs to run a decoding batch with no loop over its requests."""

    def __init__(self, limits: SchedulerConfig) -> None:
        self._limits, size = limits, limits.ranks * limits.max_num_seqs
        self.requests = np.full(size, None, object)
        self.ids = np.zeros(size, np.int64)
        self.length = np.zeros(size, np.int64)  # Of the tokens that have been read.
        self.max_length = np.zeros(size, np.int64)  # 0 if the slot does not decode.
        self.capacity = np.zeros(size, np.int64)  # The positions that its pages hold.
        self.has_grammar = np.zeros(size, bool)
        self._is_new = np.zeros(size, bool)  # Its first token has not been read.
        self.unread: deque[UnreadStep] = deque()  # Oldest first.
        self._nothing = np.zeros(size, np.int64)
        self._ends = np.zeros(_END_BINS, np.int32)
        self._ends[NO_TOKEN] = 1

    def add(self, request: Request, index: int, num_pages: int) -> None:
        """The latest step samples the request's first token."""
        self.requests[index], self.ids[index] = request, request.id
        self.length[index], self.max_length[index] = len(request.token_ids), request.max_length
        self.has_grammar[index] = request.grammar is not None
        self.unread[-1].most_tokens[index] = self._is_new[index] = 1
        self.set_pages(index, num_pages)
        self._count_ends(request, 1)

    def remove(self, request: Request, index: int) -> None:
        for step in self.unread:
            step.most_tokens[index] = 0
            step.chunks.pop(request.id, None)
        if self.requests[index] is request:
            self.requests[index], self.max_length[index] = None, 0
            self._count_ends(request, -1)

    def set_pages(self, index: int, num_pages: int) -> None:
        self.capacity[index] = min(num_pages * self._limits.block_size, self._limits.max_model_len)

    @property
    def ahead(self) -> BySlot:
        """The most tokens that each may have beyond its `length`."""
        return self.unread[-1].most_tokens if self.unread else self._nothing

    def going_on(self) -> SlotMask:
        """Those that are not yet sure to have reached their greatest length."""
        return self.length + (self.ahead > 0) < self.max_length

    def short_of_pages(self, going: SlotMask) -> Iterator[tuple[int, int, int]]:
        """Slot indexes, with the positions that each needs for one token, and with all drafts."""
        limits = self._limits
        needed = self._needed()
        # Drafts may run past the reply's end: trimming them would call for other batch buckets.
        wanted = np.minimum(needed + limits.num_drafts, limits.max_model_len)
        (short,) = (going & (wanted > self.capacity)).nonzero()
        return zip(short.tolist(), needed[short].tolist(), wanted[short].tolist(), strict=True)

    def have_pages(self) -> SlotMask:
        return self._needed() <= self.capacity

    def advance(self, step: UnreadStep, sampled: SampledTokens) -> tuple[BySlot, BySlot, BySlot]:
        """Add a step's tokens to the lengths.

        It returns the indexes of the slots that simply go on, those among them that have filled a
        page, and those of the rest, which are new, may have ended or have a grammar.
        """
        gained = sampled.num_tokens * (step.most_tokens > 0)
        self.length += gained
        may_end = self._ends[sampled.tokens % _END_BINS].any(1)
        is_special = may_end | self.has_grammar | self._is_new | (self.length >= self.max_length)
        has_gained = gained > 0
        self._is_new &= ~has_gained
        is_plain = has_gained & ~is_special
        fills_a_page = (self.length - 1) % self._limits.block_size < gained
        masks = is_plain, is_plain & fills_a_page, has_gained & is_special
        plain, filled, special = (mask.nonzero()[0] for mask in masks)
        return plain, filled, special

    def _needed(self) -> BySlot:
        return np.minimum(self.length + self.ahead, self.max_length - 1)

    def _count_ends(self, request: Request, change: int) -> None:
        np.add.at(self._ends, np.fromiter(request.end_tokens, np.int64) % _END_BINS, change)
