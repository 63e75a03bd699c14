"""Waking the streams that have new tokens, while leaving the engine its share of the GIL.

A few streams are woken after every step. With many on a fast device, writing an event for each
would take longer than the step, so each event then carries the tokens of two or three.
"""

import asyncio
import time
from collections.abc import Iterable

from serving.fair_share import RequestGroup

_REST_FOR_EACH_SECOND_OF_WORK = 3
_LONGEST_REST_SECONDS = 0.025


class StreamPacer:
    """It lives on the event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_resting = loop, False
        self._due: set[RequestGroup] = set()

    def wake(self, urgent: Iterable[RequestGroup], streams: Iterable[RequestGroup] = ()) -> None:
        """A first token, an end or an error is `urgent`, and never waits."""
        for group in urgent:
            group.changed.set()
        self._due.update(streams)
        if not self._is_resting:
            self._take_a_turn()

    def _take_a_turn(self) -> None:
        due, self._due, self._is_resting = self._due, set(), bool(self._due)
        if due:
            began = time.thread_time()
            for group in due:
                group.changed.set()
            self._loop.call_soon(self._rest, began)  # The loop runs their tasks first.

    def _rest(self, began: float) -> None:
        seconds = _REST_FOR_EACH_SECOND_OF_WORK * (time.thread_time() - began)
        self._loop.call_later(min(seconds, _LONGEST_REST_SECONDS), self._take_a_turn)
