"""The engine's thread, and its bridge to the server's event loop."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence

from flashjax.engine.core import Engine
from flashjax.engine.output_processor import RequestState
from flashjax.engine.step import DecodedTokens, RequestOutput
from flashjax.errors import first_line
from flashjax.runtime.profiling import profile
from flashjax.sampling_params import SamplingParams
from flashjax.utils.log import current_stage, logger
from serving.engine_calls import EngineCalls
from serving.errors import ApiError, where_raised
from serving.fair_share import FairShare, RequestGroup
from serving.kv_transfer.connector import KVConnector
from serving.metrics import Metrics, RequestStats
from serving.protocols.served_model import ServedModel
from serving.settings import ServerConfig
from serving.stream_pacer import StreamPacer

_WATCH_SECONDS = 0.5
_LINGER_SECONDS = 3  # So that probes and routers see a dead engine's 503.


class AsyncEngine:
    """Owns the served model, the metrics, the KV connector and the thread that steps the engine.

    It exists before the model has loaded. The routes call it on the event loop, and after each
    step its thread wakes the responses that have new output.
    """

    def __init__(self, settings: ServerConfig) -> None:
        self.settings, self.metrics = settings, Metrics(settings.names[0])
        self.connector: KVConnector | None = None
        self._served: ServedModel | None = None
        # By request id. The event loop adds to it, and the engine thread removes what it has run.
        self._unfinished: dict[int, tuple[RequestGroup, RequestStats]] = {}
        self._open: set[RequestGroup] = set()  # Only the event loop touches this.
        self._wake, self._stopping = threading.Event(), False
        self._calls = EngineCalls(self._wake.set, self.check_health)
        self._step_began: float | None = None
        self._death: str | None = None
        self._died_at = math.inf
        self._num_running = 0
        self._profile: contextlib.ExitStack | None = None
        self._profile_lock = asyncio.Lock()

    def connect_kv_transfer(self, engine: Engine) -> None:
        """Start the KV connector, if there is one. It is slow, so the loading thread calls this."""
        if self.settings.kv_transfer:
            self.connector = KVConnector(engine, self.settings.kv_transfer, self.metrics)

    async def run(self, engine: Engine) -> None:
        """Serve with this engine until cancelled, or until it has died."""
        has_external_cache = bool(engine.offload or self.connector)
        self.metrics.start(engine.limits, has_external_cache)
        self.metrics.observe_engine(engine.stats())
        if engine.offload:
            self.metrics.watch_offload(engine.offload)
        self._fair_share = FairShare(engine)
        self._served, self._loop = ServedModel(engine, self.settings), asyncio.get_running_loop()
        self._pacer = StreamPacer(self._loop)
        thread = threading.Thread(target=self._step_loop, name="engine", daemon=True)
        thread.start()
        try:
            while time.monotonic() < self._died_at + _LINGER_SECONDS:
                await asyncio.sleep(_WATCH_SECONDS)
                self._wake_all_if_failed()
                if self.connector:
                    self.connector.transport.sweep()
                self.metrics.log_every(self.settings.log_seconds)
        finally:
            self._stopping = True
            self._wake.set()
            thread.join(5)
            self.metrics.close()
            if self._profile:
                self._profile.close()

    @property
    def has_loaded(self) -> bool:
        return self._served is not None

    @property
    def served(self) -> ServedModel:
        if self._served is None:
            doing = f"the model is still loading ({current_stage() or 'starting'})"
            raise ApiError(503, f"{doing}; try again once /health answers 200")
        return self._served

    @property
    def num_open_requests(self) -> int:
        return len(self._open)

    @property
    def num_waiting(self) -> int:
        """Sequences that had no slot after the last step, or have arrived since."""
        return len(self._unfinished) - self._num_running

    def check_health(self) -> None:
        """Raise a 503 if the engine cannot serve."""
        if self.served:
            self.check_alive()

    def check_alive(self) -> None:
        """Raise a 503 if the engine has died or hangs. One that was only slow recovers."""
        if self._death:
            raise ApiError(503, f"the engine has died ({self._death}); the server is exiting")
        began, timeout = self._step_began, self.settings.step_timeout
        if began is not None and time.monotonic() - began > timeout:
            raise ApiError(503, f"a step has been running for over {timeout:g} seconds")

    def check_room(self, num_preparing: int = 0) -> None:
        """Raise a 429 if the queue is full."""
        if self.num_waiting + num_preparing >= (most := self.settings.max_queued_requests):
            raise ApiError(429, f"the queue is full, with {most} requests; try again shortly")

    def check_admission(self, group: RequestGroup) -> None:
        """As `check_room`, and raise vLLM's 503 past its two limits. The event loop calls it."""
        self.check_room()
        most = self.settings.max_sequences_in_flight
        if most and (total := len(self._unfinished) + len(group.requests)) > most:
            limit = f"over the limit of {most} (--max-num-queued-reqs)"
            raise ApiError(503, f"{total} sequences would be in flight, {limit}")
        if most := self.settings.max_queued_tokens:
            unanswered = (s for each in self._open for s in each.stats if s.first_token is None)
            if sum(stats.prompt_length for stats in unanswered) >= most:
                limit = f"the limit of {most} tokens (--max-num-queued-tokens)"
                raise ApiError(503, f"the queued prompts have reached {limit}; try again shortly")

    @contextlib.contextmanager
    def running(self, group: RequestGroup) -> Iterator[list[RequestState]]:
        """Add the group's requests. Those unfinished when the block ends are aborted."""
        for request, stats in zip(group.requests, group.stats, strict=True):
            self._unfinished[request.id] = group, stats
        self._open.add(group)
        try:
            self._fair_share.open(group)
            self._wake.set()
            yield group.states
        finally:
            self._open.discard(group)
            self._fair_share.close(group)

    async def run_a_step(self) -> None:
        """Wait for the model to finish a step. An idle one is given a token to run."""

        def step() -> None:
            engine, states = self.served.engine, list[RequestState]()
            if not self._unfinished:
                params = SamplingParams(max_tokens=1, temperature=0)
                states = engine.add_requests(engine.input_processor.process([0], params))
            self._step(engine)
            while not all(state.finish_reason for state in states):
                self._step(engine)
            errors.extend(state.error for state in states if state.error)

        errors: list[Exception] = []
        await self._calls.make(step)
        if errors:
            raise ApiError(503, f"the model cannot generate, because {errors[0]}")

    async def reset_prefix_cache(self, preempts: bool, offloaded: bool) -> bool:
        """As in vLLM, it fails while requests are running, unless it may preempt them."""
        engine = self.served.engine
        if offloaded and engine.offload and engine.offload.folder:
            fix = "stop the server and delete the folder"
            raise ApiError(400, f"reset_external cannot empty --kv-offloading-dir; {fix}")

        def reset() -> bool:
            if engine.stats().total.num_running and not preempts:
                return False
            with self._watched():
                engine.reset_prefix_cache(offloaded)
            return True

        return await self._calls.make(reset)

    async def set_profiling(self, on: bool) -> None:
        assert self.settings.profile_dir is not None
        async with self._profile_lock:
            if on == (self._profile is not None):
                raise ApiError(409, f"a profile is {'already' if on else 'not'} running")
            stack, self._profile = self._profile or contextlib.ExitStack(), None
            if on:
                await asyncio.to_thread(stack.enter_context, profile(self.settings.profile_dir))
                self._profile = stack
            else:
                await asyncio.to_thread(stack.close)

    def _wake_all_if_failed(self) -> None:
        try:
            self.check_health()
        except ApiError:
            self._pacer.wake(self._open)

    def _step_loop(self) -> None:
        try:
            while not self._stopping:
                self._wake.clear()
                has_called = self._calls.run_next()
                if self._unfinished:
                    self._step(self.served.engine)
                elif not (has_called or self._stopping):
                    self._wake.wait()
        except BaseException as error:
            self._death, self._died_at = first_line(error)[:200], time.monotonic()
            logger.error("the engine has died: %s: %s", self._death, where_raised(error))
            self._loop.call_soon_threadsafe(self._wake_all_if_failed)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[float]:
        """Work that counts as hung after `step_timeout`."""
        self._step_began = began = time.monotonic()
        yield began
        self._step_began = None

    def _step(self, engine: Engine) -> None:
        with self._watched() as began:
            steps = engine.step()
        now = time.monotonic()
        stats, num_held = engine.stats(), self._fair_share.num_held
        urgent, streams = list[RequestGroup](), list[RequestGroup]()
        for step in steps:
            streams += self._observe_decoded(step.decoded, now)
            for group, is_urgent in self._observe_others(step.others, began, now):
                (urgent if is_urgent else streams).append(group)
        self.metrics.end_step()
        # Only now, or finished sequences would count as waiting, and idle gauges precede counters.
        self._num_running = stats.total.num_running
        self._fair_share.refill()
        self.metrics.observe_engine(stats, num_held)
        if (urgent or streams) and not self._stopping:
            self._loop.call_soon_threadsafe(self._pacer.wake, urgent, streams)

    def _observe_decoded(self, decoded: DecodedTokens, now: float) -> list[RequestGroup]:
        """Count these outputs, and return the groups that have something to send."""
        # A request has no entry if it was added before this server started.
        entries = [*map(self._unfinished.get, decoded.ids)]
        self.metrics.observe_decoded([each and each[1] for each in entries], decoded, now)
        return [each[0] for each in entries if each and each[0].streams]

    def _observe_others(
        self, outputs: Sequence[RequestOutput], began: float, now: float
    ) -> Iterator[tuple[RequestGroup, bool]]:
        """The same, and for each group whether it has a first token or an end."""
        for output in outputs:
            if output.id not in self._unfinished:
                continue
            group, request_stats = self._unfinished[output.id]
            self.metrics.observe(request_stats, output, began, now)
            if output.finish_reason:
                del self._unfinished[output.id]
                if group.num_unfinished == 1:
                    self.metrics.observe_choices(group.stats, group.n)
                group.num_unfinished -= 1
            if output.finish_reason or (group.streams and output.token_ids):
                yield group, bool(output.finish_reason) or request_stats.first_token == now
