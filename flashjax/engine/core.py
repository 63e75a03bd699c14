"""The engine loop: schedule, execute, sample, update.

With `async_scheduling`, the next step is scheduled and launched before this one's tokens are read.
"""

import contextlib
import functools
import gc
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from flashjax.engine.build import AnyRunner, EngineParts, ModelSource, build_parts
from flashjax.engine.drain import Drain
from flashjax.engine.input_processor import InputProcessor
from flashjax.engine.interrupts import uninterrupted
from flashjax.engine.multihost import BroadcastingRunner
from flashjax.engine.output_processor import OutputProcessor, RequestState
from flashjax.engine.request import Request
from flashjax.engine.runner.kv_copy import warmup_copies
from flashjax.engine.scheduler.scheduler import SchedulerStats
from flashjax.engine.step import SchedulerOutput, StepOutput
from flashjax.engine.weight_update import WeightUpdater
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer
from flashjax.options import Options

if TYPE_CHECKING:
    from flashjax.inputs.chat import ChatTemplate

_IDLE_SECONDS = 0.01


def _no_fingerprint() -> bytes:
    raise FlashjaxError("this LLM's weights have been updated, so no files vouch for its KV cache")


class EngineStats(NamedTuple):
    ranks: list[SchedulerStats]
    total: SchedulerStats


class Engine:
    """Owns the scheduler, the model runner and the output processor. `from_options` makes one.

    Any thread may call it, and whoever takes a step advances every request. `step` and `abort`
    never queue for the lock: it is not fair, and a thread that steps in a loop would keep it.
    """

    def __init__(self, parts: EngineParts) -> None:
        self.input_processor, self.scheduler = parts.input_processor, parts.scheduler
        self.limits, self.cache_layout = parts.scheduler.limits, parts.cache_layout
        self.description, self.offload = parts.description, parts.offload
        self._runner: AnyRunner | None = parts.runner
        self.checkpoint_folder = parts.checkpoint_folder
        self._kv_fingerprint = parts.kv_fingerprint
        self._output_processor = OutputProcessor(parts.input_processor.vocabulary)
        self._inbox: deque[Request | Drain | int] = deque()  # An int is an aborted request's id.
        self._drain: Drain | None = None
        self._updater: WeightUpdater | None = parts.updater
        self._updating = threading.Lock()
        self._outputs: list[StepOutput] = []
        self._runs_ahead = parts.async_scheduling
        self._lock, self._unlocked = threading.Lock(), threading.Condition()
        self._closing = self._step_was_cut_short = False

    @classmethod
    def from_options(
        cls,
        model: ModelSource,
        options: Options,
        check: Callable[[InputProcessor], object] = lambda _: None,
    ) -> Self:
        """`check` gets the input processor before any weight is read, so bad input fails early.

        On every host but the first, this follows the first one's steps and then exits.
        """
        return cls(build_parts(model, options, check))

    @property
    def runner(self) -> AnyRunner:
        self.check_open()
        return cast(AnyRunner, self._runner)

    @property
    def chat_template(self) -> "ChatTemplate":
        return self.input_processor.chat_template

    @property
    def kv_fingerprint(self) -> bytes:
        """Equal for engines that can use each other's KV cache. It may hash the weights."""
        return self._kv_fingerprint()

    def check_open(self) -> None:
        if self._runner is None:
            raise FlashjaxError("this LLM has been closed; make a new one")

    def add_requests(self, requests: Sequence[Request]) -> list[RequestState]:
        """Queue them for the next step. Their outputs are merged into the returned states."""
        self.check_open()
        with uninterrupted():
            states = list(map(self._output_processor.add, requests))
            self._inbox.extend(requests)
        return states

    def abort(self, ids: Iterable[int]) -> None:
        """End those that have not finished. The next step reports them.

        It never waits, since a dropped stream may be collected during this thread's own step.
        """
        with uninterrupted():
            self._inbox.extend(ids)
            with self._try_lock() as locked:
                if locked:  # Otherwise the step that is running frees them.
                    self._process_inbox()

    def step(self) -> list[StepOutput]:
        """Take a step, and return what has been reported since the last, aborts included.

        If another thread is taking one, wait for it, and return nothing.
        """
        with uninterrupted(), self._try_lock() as locked:
            if locked:
                try:
                    self._step(self._runs_ahead)
                except BaseException as error:
                    # A notebook keeps its last traceback, which would keep the old KV cache.
                    traceback.clear_frames(error.__traceback__)
                    raise
                outputs, self._outputs = self._outputs, []
                return outputs
        with self._unlocked:
            if self._lock.locked():
                self._unlocked.wait()
        return []

    def stats(self) -> EngineStats:
        ranks = [scheduler.stats() for scheduler in self.scheduler.ranks]
        return EngineStats(ranks, SchedulerStats(*map(sum, zip(*ranks, strict=True))))

    def update_weights(self, module: Transformer) -> None:
        """Requests that came earlier finish with the old weights, and later ones get the new."""
        with self._updating:
            if isinstance(runner := self.runner, BroadcastingRunner):
                raise FlashjaxError("weights cannot be updated on several hosts; start them again")
            updater = cast(WeightUpdater, self._updater)
            swap = runner.prepare_update(model := updater.updated(module))

            def work() -> None:
                swap()
                updater.model, self._kv_fingerprint = model, _no_fingerprint
                self._forget_prefixes(with_disk=True)

            self._when_drained(work)

    def forget_prefixes(self) -> None:
        """Empty the prefix cache and offloading's host memory, once earlier requests have ended."""
        with self._updating:
            self._when_drained(functools.partial(self._forget_prefixes, with_disk=False))

    def reset_prefix_cache(self, offloaded: bool = False) -> None:
        """Forget the device's KV cache, and perhaps host memory's. It preempts running requests."""
        with uninterrupted(), self._try_lock(blocking=True):
            self._finish_unread_step()  # Or the copies that follow it would be cancelled.
            self.scheduler.restart()
            if offloaded and self.offload:
                self.offload.forget(with_disk=False)

    def warm_up_kv_copies(self) -> None:
        """Compile the copies between the device and the host."""
        # The runner lifts the inner hold on Ctrl-C, and the outer one must remain.
        with uninterrupted(), self._try_lock(blocking=True), uninterrupted():
            self._finish_unread_step()
            self.runner.execute(SchedulerOutput(cache_ops=warmup_copies(self.cache_layout)))

    def close(self) -> None:
        """Free the weights and the KV cache. Requests that are still running end with `abort`."""
        self._closing = True
        while self._runner:
            self.step()
        gc.collect(0)  # JAX lets go of the host buffers that it adopted only at a collection.

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the module's globals may be gone already, so `sys` is bound above.
        if self._runner and not is_finalizing():
            self.close()

    def _when_drained(self, work: Callable[[], None]) -> None:
        drain = Drain(work)
        try:
            self._inbox.append(drain)
            while not drain.is_over:
                self.check_open()
                self.step()
        finally:
            drain.is_over = True
        self.check_open()

    def _forget_prefixes(self, with_disk: bool) -> None:
        self.scheduler.restart()
        if self.offload:
            self.offload.forget(with_disk)

    def _finish_unread_step(self) -> None:
        if self._runner and self.scheduler.unread:
            self._step(ahead=False)

    def _launch(self) -> None:
        self.runner.execute(self.scheduler.schedule())  # Dispatches, and does not wait.

    def _run_model(self, ahead: bool) -> bool:
        """Finish one step, and say whether there was any."""
        scheduler = self.scheduler
        if not scheduler.unread and scheduler.requests:
            self._launch()
        if not scheduler.unread:
            return False
        pending = self.runner.sample(scheduler.grammar_masks())  # Built while the device works.
        if ahead:
            self._process_inbox()
            self._launch()
        self._report(scheduler.update(pending.result()))
        self._process_inbox()
        return True

    def _step(self, ahead: bool) -> None:
        """Ctrl-C can land only inside the runner."""
        scheduler, closing = self.scheduler, self._closing  # Read first, or a request may be left.
        self._process_inbox()
        if closing:
            scheduler.restart()  # This cancels the pending copies to the host.
            was_open, self._runner, self._updater = self._runner, None, None
            if was_open:
                was_open.close()
            if was_open and self.offload:
                self.offload.close()
            return
        if self._step_was_cut_short:  # It donated the KV cache and got none back.
            scheduler.restart()
            scheduler.unread.clear()
            self.runner.reset()
        self._step_was_cut_short = True
        dropped = scheduler.drop_wasted_step()
        has_run = self._run_model(ahead)
        # This may be the last step for some time, and the host may be waiting for a copy.
        dropped |= scheduler.drop_wasted_step()
        if not scheduler.requests:
            self._run_model(ahead=False)
        if not scheduler.unread and (any(leftovers := scheduler.take_cache_ops()) or dropped):
            with uninterrupted():
                self.runner.execute(leftovers)
        self._step_was_cut_short = False
        if (drain := self._drain) and not (drain.is_over or scheduler.requests or scheduler.unread):
            drain.work()
            drain.is_over = True
        if self.offload and not has_run:
            self.offload.wait(_IDLE_SECONDS)

    def _process_inbox(self) -> None:
        aborted = list(self.scheduler.requests) if self._closing else []
        while self._inbox or (self._drain and (self._drain.is_over or self._closing)):
            if (drain := self._drain) and (drain.is_over or self._closing):
                self._inbox.extendleft(reversed(drain.held.values()))
                self._drain = None
            elif isinstance(item := self._inbox.popleft(), Drain):
                self._drain = item if not item.is_over else drain
            elif isinstance(item, int):
                aborted.append(item)
                if drain and item in drain.held:
                    self.scheduler.add(drain.held.pop(item))
            elif drain:
                drain.held[item.id] = item
            else:
                self.scheduler.add(item)
                aborted += [item.id] * self._closing
        if aborted or self.scheduler.unreported:
            self._report(StepOutput(others=self.scheduler.abort(aborted)))
        self.scheduler.free_finished()

    def _report(self, output: StepOutput) -> None:
        processed, stopped = self._output_processor.process(output)
        self.scheduler.acknowledge(stopped)
        self._outputs.append(processed)

    @contextlib.contextmanager
    def _try_lock(self, blocking: bool = False) -> Iterator[bool]:
        """Holds the lock if it is free, and says whether it was."""
        locked = self._lock.acquire(blocking)
        try:
            yield locked
        finally:
            if locked:
                self._lock.release()
                with self._unlocked:
                    self._unlocked.notify_all()
