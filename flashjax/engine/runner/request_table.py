"""The model runner's own copy of each admitted request, kept up to date from `SchedulerOutput`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flashjax.engine.runner.padding import RankRows, bucket_for, max_rows_per_rank, row_offsets
from flashjax.engine.step import NewRequest, SchedulerOutput
from flashjax.engine.token_ids import TokenIds


class CachedRequestState:
    """A slot's request, from its admission to its end or its preemption."""

    def __init__(self, new: NewRequest) -> None:
        self.id, self.rank, self.slot, self.params = new.id, new.rank, new.slot, new.params
        self.token_ids = TokenIds(new.prompt_token_ids, new.output_token_ids)
        self.prompt_length = len(new.prompt_token_ids)
        self.seed, self.end_tokens, self.images = new.seed, new.end_tokens, new.images
        self.replay_plan, self.capture = new.replay_plan, new.capture
        self.pages: list[int] = []
        self.draft_token_ids: Sequence[int] = ()  # Those that this step verifies.
        # What the parts of the runner keep for it between steps.
        self.has_penalty_state = False
        self.engram_rows: Any = None
        self.open_images: dict[bytes, Any] = {}
        self.trace: dict[int, dict[str, Any]] = {}

    def input_ids(self, start: int, end: int) -> list[int]:
        """The known tokens at these positions, and past them the drafts."""
        drafts = self.draft_token_ids[: max(end - len(self.token_ids), 0)]
        return [*self.token_ids[start:end], *drafts]


class Segment(NamedTuple):
    """One request's positions in a batch, where they take adjacent rows."""

    request: CachedRequestState
    start: int
    end: int


class RequestTable:
    def __init__(self) -> None:
        self._by_slot: dict[tuple[int, int], CachedRequestState] = {}  # By rank and slot.
        self._slot_of: dict[int, tuple[int, int]] = {}

    def __getitem__(self, request_id: int) -> CachedRequestState:
        return self._by_slot[self._slot_of[request_id]]

    def update(self, plan: SchedulerOutput) -> list[Segment]:
        """Returns a segment for each scheduled request."""
        for request_id in plan.released_ids:
            if request_id in self._slot_of:  # A reset may have come between.
                del self._by_slot[self._slot_of.pop(request_id)]
        for new in plan.new_requests:
            self._slot_of[new.id] = new.rank, new.slot
            self._by_slot[new.rank, new.slot] = CachedRequestState(new)
        segments = []
        for scheduled in plan.scheduled:
            request = self[scheduled.id]
            request.token_ids.output += scheduled.new_token_ids
            request.pages += scheduled.new_pages
            request.draft_token_ids = scheduled.draft_token_ids
            segments.append(Segment(request, scheduled.start, scheduled.end))
        return segments


def _rank_rows(segments: Sequence[Segment]) -> list[RankRows]:
    return [(request.rank, end - start) for request, start, end in segments]


def bucket_of(segments: Sequence[Segment], buckets: Sequence[int]) -> int:
    return bucket_for(max_rows_per_rank(_rank_rows(segments)), buckets)


def first_rows(segments: Sequence[Segment], size: int) -> list[int]:
    """Where each segment starts, in a batch of `size` rows for each rank."""
    return row_offsets(_rank_rows(segments), size)
