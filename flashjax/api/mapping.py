"""`LLM.map`: reading an iterable only as far ahead as keeps the engine full."""

import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from flashjax.api.jobs import naming
from flashjax.completion import Completion
from flashjax.engine.core import Engine
from flashjax.engine.interrupts import routing_signals
from flashjax.engine.output_processor import RequestState
from flashjax.engine.replies import Job, Reply
from flashjax.utils.log import progress

_QUEUED_PER_SLOT = 2  # One runs, and one waits to take its place.
# Finished replies wait for a slow one before them. Past either limit, no more items are read.
_MOST_HELD_PER_SLOT, _MOST_HELD_TOKENS = 256, 2**23


class _Window:
    """The replies that have been begun and not yet yielded, in order."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._slots = engine, engine.limits.ranks * engine.limits.max_num_seqs
        self.replies: deque[Reply] = deque()
        self._unfinished: list[RequestState] = []
        self._held_tokens = 0

    @property
    def has_room(self) -> bool:
        return not self.replies or (
            len(self._unfinished) < _QUEUED_PER_SLOT * self._slots
            and len(self.replies) < _MOST_HELD_PER_SLOT * self._slots
            and self._held_tokens < _MOST_HELD_TOKENS
        )

    def add(self, jobs: list[Job]) -> None:
        states = self._engine.add_requests([job.request for job in jobs])
        self._unfinished += states
        self.replies += (
            Reply(self._engine, state, job.chat) for job, state in zip(jobs, states, strict=True)
        )

    def step(self) -> None:
        self._engine.step()
        self._count_finished()

    def take_finished(self) -> Iterator[Completion]:
        while self.replies and (state := self.replies[0].state).finish_reason:
            self._held_tokens -= _tokens(state)
            yield self.replies.popleft().completion()

    def abort(self) -> None:
        self._engine.abort(state.id for state in self._unfinished)

    def _count_finished(self) -> None:
        if finished := {state for state in self._unfinished if state.finish_reason}:
            self._held_tokens += sum(map(_tokens, finished))
            self._unfinished = [state for state in self._unfinished if state not in finished]


def _tokens(state: RequestState) -> int:
    return state.prompt_length + len(state.token_ids)


def map_items(
    engine: Engine, items: Iterable[Any], jobs_for: Callable[[Any], list[Job]], n: int
) -> Generator[Completion]:
    """An error is raised once every item before it has been yielded, and none after it is read."""
    length = operator.length_hint(items)  # Grain's endless datasets give the largest integer.
    total = n * length if 0 < length < sys.maxsize else None
    source, indices, window = iter(items), itertools.count(), _Window(engine)
    failure: Exception | None = None
    is_open = True
    with progress("Generating", total) as advance:
        try:
            while is_open or window.replies:
                with routing_signals():  # Or each item and each step would take system calls.
                    while is_open and window.has_room:
                        name = f"item {next(indices)}"
                        try:
                            item = next(source)
                            with naming(name):
                                window.add(jobs_for(item))
                        except StopIteration:
                            is_open = False
                        except Exception as error:  # The iterable's own errors too.
                            is_open, failure = False, error
                            if not str(error).startswith(name):
                                error.add_note(f"This was raised for {name} of map.")
                    window.step()
                for completion in window.take_finished():
                    advance(1)
                    yield completion
        finally:
            window.abort()
    if failure:
        raise failure
