"""Streaming a layer's experts through the device, for a step that is too large for the host."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax

from flashjax.engine.runner.host_experts.programs import Slots
from flashjax.engine.runner.host_experts.uploads import ExpertUploader
from flashjax.planning.experts import GROUPS_AHEAD, group_slots

_UPLOADERS = 2  # One gathers a group while the other's crosses the link.


class _Group(NamedTuple):
    layer: int
    ids: Sequence[int]
    slots: Future[Slots]


class ExpertStream:
    """Uploads run ahead of the device, and from one layer into the next."""

    def __init__(self, upload: ExpertUploader) -> None:
        self._upload, self._threads = upload, ThreadPoolExecutor(_UPLOADERS, "experts")
        self._ahead: deque[_Group] = deque()

    def groups(
        self, layer: int, needed: Sequence[int], likeliest: Sequence[int]
    ) -> Iterator[Slots]:
        """Each needed expert is in just one group. Finish with each before taking the next.

        The next layer's routing is not known yet, so its `likeliest` experts go first.
        """
        if self._ahead and self._ahead[0].layer != layer:
            self.drop()
        started = {expert for group in self._ahead for expert in group.ids}
        waiting = deque(self._split(layer, [each for each in needed if each not in started]))
        if likeliest:
            waiting += self._split(layer + 1, likeliest)[:GROUPS_AHEAD]
        self._start(waiting)
        while self._ahead and self._ahead[0].layer == layer:
            slots = self._ahead.popleft().slots.result()
            self._start(waiting)
            yield slots

    def drop(self) -> None:
        """Forget the uploads of a step that did not go on."""
        while self._ahead:
            self._ahead.pop().slots.cancel()

    def _split(self, layer: int, ids: Sequence[int]) -> list[tuple[int, Sequence[int]]]:
        size = group_slots(self._upload.configs[layer])
        return [(layer, ids[start : start + size]) for start in range(0, len(ids), size)]

    def _start(self, waiting: deque[tuple[int, Sequence[int]]]) -> None:
        while waiting and len(self._ahead) < GROUPS_AHEAD:
            layer, ids = waiting.popleft()
            try:
                slots = self._threads.submit(self._uploaded, layer, ids)
            except RuntimeError:  # The main thread has ended, and the pool with it.
                slots = Future[Slots]()
                slots.set_result(self._uploaded(layer, ids))
            self._ahead.append(_Group(layer, ids, slots))

    def _uploaded(self, layer: int, ids: Sequence[int]) -> Slots:
        slots = group_slots(self._upload.configs[layer])
        return jax.block_until_ready(self._upload(layer, ids, slots))
