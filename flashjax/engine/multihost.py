"""Several hosts: the first schedules, and the others run its steps on copies of its requests."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flashjax.engine.interrupts import uninterrupted
from flashjax.engine.request import Request, RunnerOutput
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.scheduler.scheduler import ScheduledRequest
from flashjax.engine.step import CacheOp, CopyToHost
from flashjax.inputs.structured_output import Mask
from sharding.multihost import Hosts

_RESET = "reset"


class _Update(NamedTuple):
    """A chunk, and what has changed in its request since the last. A long one is sent only once."""

    place: tuple[int, int]  # Rank and slot.
    fresh: Request | None
    token_ids: list[int]
    pages: list[int]
    scored: int
    fields: dict[str, Any]
    start: int
    end: int


class _Masks(NamedTuple):
    """Stands in for a guide."""

    ready: list[Mask | None]

    def masks(self, _: Sequence[int]) -> Iterator[Mask | None]:
        return iter(self.ready)


class BroadcastingRunner(ModelRunner):
    def lead(self, hosts: Hosts) -> None:
        self._hosts, hosts.serving = hosts, True
        # By place: the list of pages, which is new at each admission, and how much has been sent.
        self._sent: dict[tuple[int, int], tuple[list[int], int, int]] = {}

    def reset(self) -> None:
        if hasattr(self, "_hosts"):
            self._hosts.send(_RESET)
        super().reset()

    def run(
        self, chunks: Sequence[ScheduledRequest], copies: Sequence[CacheOp]
    ) -> list[RunnerOutput]:
        # The others take the whole step once they are told of it, so this one has to as well.
        with uninterrupted():
            shared = [c._replace(result=None) if isinstance(c, CopyToHost) else c for c in copies]
            self._hosts.send((list(map(self._update, chunks)), shared))
            return super().run(chunks, copies)

    def _update(self, chunk: ScheduledRequest) -> _Update:
        request, fresh = chunk.request, None
        place = request.rank, request.slot
        own_pages, tokens, pages = self._sent.get(place, (None, 0, 0))
        if own_pages is not request.pages:
            fresh, tokens, pages = copy.copy(request), 0, 0
            fresh.text = fresh.guide = fresh.outgoing = None
            fresh.token_ids, fresh.pages, fresh.page_hashes = [], [], []
            fresh.logprobs, fresh.prompt_scores = [], []
        self._sent[place] = request.pages, len(request.token_ids), len(request.pages)
        guide = None
        if request.guide and chunk.samples:
            guide = _Masks(
                list(request.guide.masks(request.inputs(len(request.token_ids), chunk.end)))
            )
        return _Update(
            place,
            fresh,
            request.token_ids[tokens:],
            request.pages[pages:],
            len(request.prompt_scores),
            {"drafts": request.drafts, "guide": guide},
            chunk.start,
            chunk.end,
        )


def run_follower(runner: ModelRunner, hosts: Hosts) -> None:
    """Until the first host leaves."""
    requests: dict[tuple[int, int], Request] = {}
    while (message := hosts.receive()) is not None:
        if message == _RESET:
            runner.reset()
            continue
        updates, copies = message
        chunks = []
        for update in updates:
            request = requests[update.place] = update.fresh or requests[update.place]
            request.token_ids += update.token_ids
            request.pages += update.pages
            request.prompt_scores += [{}] * (update.scored - len(request.prompt_scores))
            vars(request).update(update.fields)
            chunks.append(ScheduledRequest(request, update.start, update.end))
        runner.run(chunks, copies)
