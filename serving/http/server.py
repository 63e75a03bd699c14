"""Loading, serving and draining."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Generator

import uvicorn

from flashjax.engine.core import Engine
from flashjax.utils.log import logger
from serving.async_engine import AsyncEngine
from serving.http.app import create_app
from serving.http.listeners import url_of
from serving.protocols.served_model import LoadEngine, warm_up_inputs
from serving.settings import ServerConfig

# Longer than clients keep an idle connection, so that none is closed as a request is being sent.
_IDLE_SECONDS = 120
_DRAIN_AFTER_DEATH_SECONDS = 5


class Server(uvicorn.Server):
    """Owns the event loop, the `AsyncEngine` and the thread that loads the model.

    It answers 503 until `load` returns. Once `should_exit` is set, it finishes its requests, for at
    most `drain` seconds.
    """

    def __init__(self, settings: ServerConfig, load: LoadEngine, drain: int | None = None) -> None:
        self.async_engine, self._load, self.died = AsyncEngine(settings), load, False
        self.loaded: concurrent.futures.Future[Engine] = concurrent.futures.Future()
        self._tracing = None
        if settings.http.traces_endpoint:
            from serving.tracing import Tracing

            self._tracing = Tracing(settings.http.traces_endpoint)
        config = uvicorn.Config(
            create_app(self.async_engine, self._tracing),
            access_log=False,
            log_config=None,
            log_level=settings.http.uvicorn_log_level,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=drain,
            **settings.http.tls or {},
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        engine = asyncio.create_task(self._run_engine(sockets or []))
        try:
            await super().serve(sockets)
        finally:
            if self._tracing:
                self._tracing.close()
            engine.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await engine  # Raises whatever stopped the model from loading.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watch = asyncio.create_task(self._drop_stalled_readers())
        try:
            await super().shutdown(sockets)
        finally:
            watch.cancel()

    async def _drop_stalled_readers(self) -> None:
        """A client that has stopped reading would keep a draining server alive for ever."""
        patience = self.async_engine.settings.stalled_reader_seconds
        seen: dict[asyncio.Transport, tuple[int, float]] = {}  # Bytes unsent; when some last left.
        while True:
            now = time.monotonic()
            for transport in [connection.transport for connection in self.server_state.connections]:
                unsent, (before, since) = (
                    transport.get_write_buffer_size(),
                    seen.get(transport, (0, now)),
                )
                seen[transport] = unsent, since if 0 < before <= unsent else now
                if self.config.is_ssl and not unsent and transport.is_closing():
                    _stop_reading(transport)
                if now - seen[transport][1] > patience:
                    logger.warning(
                        "a client has read nothing for %g s, so its reply ends", patience
                    )
                    transport.abort()
            await asyncio.sleep(patience / 50)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """A drained server has done as it was asked, so the signal is not raised again."""
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, self.handle_exit)
        yield

    async def _run_engine(self, sockets: list[socket.socket]) -> None:
        def load() -> None:
            try:
                self.async_engine.connect_kv_transfer(engine := self._load())
                self.loaded.set_result(engine)
            except BaseException as error:
                self.loaded.set_exception(error)

        self.loaded.set_running_or_notify_cancel()
        threading.Thread(target=load, name="loading", daemon=True).start()
        try:
            engine = await asyncio.wrap_future(self.loaded)
            for listener in sockets:
                logger.info("ready at %s", url_of(listener, self.config.is_ssl))
            await self.async_engine.run(engine)
            # The engine has died, so a client that does not read its error is not waited for.
            self.died, self.config.timeout_graceful_shutdown = True, _DRAIN_AFTER_DEATH_SECONDS
        finally:
            self.should_exit = True


def _stop_reading(transport: asyncio.Transport) -> None:
    """TLS waits 30 s for the client to close too, which an idle pool never does.

    Unlike `abort`, this still sends what is buffered.
    """
    with (
        contextlib.suppress(OSError, AttributeError),  # It may have closed by now.
        socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno())) as own,
    ):
        own.shutdown(socket.SHUT_RD)


def serve(
    listener: socket.socket, settings: ServerConfig, load: LoadEngine, drain_seconds: int | None
) -> int | None:
    """Returns a status if the process must exit abruptly."""

    def load_and_settle() -> Engine:
        engine = load()
        warm_up_inputs(engine)
        # Compiling leaves millions of objects, and a collection that walks them stalls every reply.
        gc.collect()
        gc.freeze()
        return engine

    # A thread waits this long for a busy one to get the GIL back, and a step gives it up ten times.
    sys.setswitchinterval(0.0002)
    server = Server(settings, load_and_settle, drain_seconds)
    logger.info("listening at %s, and loading the model", url_of(listener, server.config.is_ssl))
    server.run([listener])
    if server.died:
        logger.error("error: exiting, as the engine has died")
        return 1  # An orderly exit would tell the other hosts that all is well.
    if any(thread.name in ("loading", "engine") for thread in threading.enumerate()):
        if server.loaded.done() and (error := server.loaded.exception()):
            raise error
        return 0  # Neither a compile nor a stuck step can be interrupted.
    return None
