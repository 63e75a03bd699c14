"""The server's state, from loading to shutdown."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request

from flashjax.engine.core import Engine
from flashjax.runtime.profiling import profile
from serving.async_engine import AsyncEngine
from serving.errors import ApiError
from serving.http.auth import read_body
from serving.http.responses import GenerationResponse
from serving.kv_transfer.connector import KVConnector
from serving.metrics import Metrics
from serving.protocols import RequestHandler
from serving.protocols.schemas import Object, parse_json
from serving.protocols.served_model import ServedModel
from serving.settings import ServerConfig

_INPUT_THREADS = 8
_WATCH_SECONDS = 0.5
_LINGER_SECONDS = 3  # So that probes and routers see a dead engine's 503.


class Service:
    """Owns the served model, its `AsyncEngine` and the input threads. The routes call it."""

    def __init__(self, settings: ServerConfig) -> None:
        self.settings, self.metrics = settings, Metrics(settings.names[0])
        self._running: tuple[ServedModel, AsyncEngine] | None = None
        self._inputs = ThreadPoolExecutor(_INPUT_THREADS, "input")
        self._connector: KVConnector | None = None
        self._preparing = 0
        self._profile: contextlib.ExitStack | None = None
        self._profile_lock = asyncio.Lock()

    def connect_kv_transfer(self, engine: Engine) -> None:
        """The slow part of starting, for the thread that loads."""
        if self.settings.kv_transfer:
            self._connector = KVConnector(engine, self.settings.kv_transfer, self.metrics)

    async def run(self, engine: Engine) -> None:
        """Serve with this model until cancelled, or until its engine has died."""
        served, settings = ServedModel(engine, self.settings), self.settings
        async_engine = AsyncEngine(served.engine, self.metrics, settings.step_timeout)
        self._running, logged = (served, async_engine), time.monotonic()
        try:
            while time.monotonic() < async_engine.died_at + _LINGER_SECONDS:
                await asyncio.sleep(_WATCH_SECONDS)
                async_engine.alarm()
                if self._connector:
                    self._connector.transport.sweep()
                if time.monotonic() - logged >= settings.log_seconds:
                    self.metrics.log()
                    logged = time.monotonic()
        finally:
            async_engine.stop(seconds=5)
            self.metrics.close()
            if self._profile:
                self._profile.close()

    @property
    def served(self) -> ServedModel:
        return self._loaded()[0]

    def check(self) -> None:
        self._loaded()[1].check()

    async def prepare[T](self, request: Request, read: Callable[[ServedModel, Object], T]) -> T:
        return (await self._read(request, read, generates=False))[0]

    async def generate(
        self, request: Request, protocol: type[RequestHandler]
    ) -> GenerationResponse:
        async_engine, arrived = self._loaded()[1], time.monotonic()
        async_engine.check()
        if async_engine.waiting + self._preparing >= (most := self.settings.max_queued_requests):
            raise ApiError(429, f"the queue is full, with {most} requests; try again shortly")
        self._preparing += 1
        try:
            handler, params = await self._read(request, protocol, generates=True)
            finish_hook = None
            if self._connector and params:
                handler.requests, finish_hook = await self._connector.begin(
                    handler.requests, params, handler.body.stream
                )
            return GenerationResponse(handler, async_engine, arrived, finish_hook)
        finally:
            self._preparing -= 1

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

    async def _read[T](
        self, request: Request, read: Callable[[ServedModel, Object], T], generates: bool
    ) -> tuple[T, Object | None]:
        """Parse, tokenise and decode on neither the event loop nor the engine's thread."""
        served, raw = self.served, await read_body(request, self.settings.max_body_bytes)

        def job() -> tuple[T, Object | None]:
            content = parse_json(raw)
            params = self._connector.take_params(content, generates) if self._connector else None
            return read(served, content), params

        return await asyncio.get_running_loop().run_in_executor(self._inputs, job)

    def _loaded(self) -> tuple[ServedModel, AsyncEngine]:
        if self._running is None:
            raise ApiError(503, "the model is still loading; try again once /health answers 200")
        return self._running
