"""Feeding the engine a request's sequences a window at a time, so that others get their turn."""

import asyncio
import threading
from collections.abc import Sequence

from flashjax.engine.core import Engine
from flashjax.engine.output_processor import RequestState
from flashjax.engine.request import Request
from serving.metrics import RequestStats

_SHARE_BESIDE_A_STREAM = 0.25  # Of the slots. A fuller batch would slow each of its tokens.


class RequestGroup:
    """The sequences of one HTTP request."""

    def __init__(self, requests: Sequence[Request], streams: bool, arrived: float) -> None:
        self.requests, self.streams, self.arrived = requests, streams, arrived
        self.states: list[RequestState] = []  # Of those that the engine has been given.
        self.stats = [RequestStats.of(request, arrived) for request in requests]
        self.num_unfinished = len(requests)
        self.changed = asyncio.Event()

    @property
    def n(self) -> int:
        """The sequences of each prompt, which are next to one another."""
        return self.requests[0].params.n


class FairShare:
    """A request has at most as many sequences in the engine as there are slots, so a newcomer never
    queues behind thousands. While someone streams an ordinary reply, it has a share of that.

    The event loop opens and closes groups, and the engine's thread refills them.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._slots = engine.limits.ranks * engine.limits.max_num_seqs
        self._share = max(int(self._slots * _SHARE_BESIDE_A_STREAM), 1)
        self._holding: set[RequestGroup] = set()
        self._streams: set[RequestGroup] = set()

    @property
    def num_held(self) -> int:
        with self._lock:
            return sum(len(group.requests) - len(group.states) for group in self._holding)

    def open(self, group: RequestGroup) -> None:
        with self._lock:
            if group.streams and len(group.requests) <= self._share:
                self._streams.add(group)
            self._feed(group)

    def refill(self) -> None:
        with self._lock:
            for group in list(self._holding):
                self._feed(group)

    def close(self, group: RequestGroup) -> None:
        """Abort its unfinished sequences. The engine reports each, those that were held too."""
        with self._lock:
            self._streams.discard(group)
            if group in self._holding:
                self._holding.remove(group)
                group.states += self._engine.add_requests(group.requests[len(group.states) :])
        if group.num_unfinished:
            self._engine.abort(state.id for state in group.states)

    def _feed(self, group: RequestGroup) -> None:
        window = self._share if any(each.num_unfinished for each in self._streams) else self._slots
        start, end = len(group.states), len(group.requests) - group.num_unfinished + window
        if start < end:
            group.states += self._engine.add_requests(group.requests[start:end])
        if len(group.states) < len(group.requests):
            self._holding.add(group)
        else:
            self._holding.discard(group)
