"""Sending a response, complete or as server-sent events, until its client disconnects."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serving.async_engine import AsyncEngine
from serving.errors import ApiError
from serving.fair_share import RequestGroup
from serving.http.observer import record_of
from serving.kv_transfer.connector import FinishHook
from serving.protocols import RequestHandler
from serving.protocols.json_writer import json_pieces
from serving.request_record import RequestRecord, cause_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
_LONG_REPLY = 2000  # Tokens. Decoding more would hold up the event loop.
_BLOCK_BYTES = 2**16
_CLIENT_LEFT = "the client has left"


class JsonResponse(Response):
    """A short body is sent whole. A long one is written as it is sent, and is never held."""

    def __init__(self, content: Any, status: int = 200, headers: Any = None) -> None:
        self._blocks = _in_blocks(json_pieces(content))
        first = b"".join(itertools.islice(self._blocks, 2))
        super().__init__(first, status, headers, "application/json")
        if len(first) >= _BLOCK_BYTES:
            del self.headers["content-length"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "content-length" in self.headers:
            return await super().__call__(scope, receive, send)
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        with watching_for_disconnect(receive) as client_left:
            await _send_blocks(itertools.chain([bytes(self.body)], self._blocks), send, client_left)
        await send({"type": "http.response.body"})


@contextlib.contextmanager
def watching_for_disconnect(receive: Receive) -> Iterator[asyncio.Task[None]]:
    """The task is done once the client has left. The request's body must have been read."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.create_task(listen())
    try:
        yield task
    finally:
        task.cancel()


def _in_blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    block = bytearray()
    for piece in pieces:
        block += piece.encode()
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


async def _send_blocks(
    blocks: Iterable[bytes], send: Send, client_left: asyncio.Task[None]
) -> bool:
    """Says whether there was any. Other responses get a turn after each full block."""
    block = b""
    for block in blocks:
        await send({"type": "http.response.body", "body": block, "more_body": True})
        if len(block) >= _BLOCK_BYTES:
            await asyncio.sleep(0)
        if client_left.done():
            break
    return bool(block)


class ErrorResponse(Response):
    """An error in the shape of the request's protocol. Its cause goes into the request's record."""

    def __init__(self, error: Exception, headers: Mapping[str, str] | None = None) -> None:
        super().__init__()
        # Not the error itself, whose traceback would keep the request's body.
        own = ApiError.of(error)
        self._error = ApiError(own.status, own.message, own.param, own.code)
        self._extra_headers = {**own.headers, **(headers or {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, record = self._error, record_of(scope)
        record.cause = cause_of(error)
        response = JsonResponse(error.body(record.path), error.status, self._extra_headers)
        await response(scope, receive, send)


class GenerationResponse(Response):
    """Runs one HTTP request's sequences and sends their output. It lives on the event loop."""

    def __init__(
        self,
        handler: RequestHandler,
        engine: AsyncEngine,
        record: RequestRecord,
        hook: FinishHook | None,
    ) -> None:
        super().__init__()
        self._handler, self._engine, self._finish_hook = handler, engine, hook
        self._group = RequestGroup(handler.requests, handler.body.stream, record.arrived)
        self._record, record.group = record, self._group
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with watching_for_disconnect(receive) as self._client_left:
            self._client_left.add_done_callback(lambda _: self._group.changed.set())
            try:
                # Again, since others that came with this one may have filled the queue by now.
                self._engine.check_admission(self._group)
            except ApiError as error:
                return await ErrorResponse(error)(scope, receive, send)
            with self._engine.running(self._group) as self._handler.states:
                if self._group.streams:
                    return await self._stream(send)
                try:
                    response = await self._full_response()
                except Exception as error:
                    response = ErrorResponse(error)
        await response(scope, receive, send)

    async def _wait_for_output(self) -> None:
        await self._group.changed.wait()
        self._group.changed.clear()

    def _check_health(self) -> None:
        if self._group.num_unfinished:
            self._engine.check_health()

    async def _full_response(self) -> Response:
        states = self._handler.states
        while self._group.num_unfinished:
            if self._client_left.done():
                return ErrorResponse(ApiError(499, _CLIENT_LEFT))
            await self._wait_for_output()
            self._check_health()
            if error := next((state.error for state in states if state.error), None):
                raise error

        more = await self._finish_hook(states) if self._finish_hook else {}

        def write() -> Response:
            return JsonResponse(self._handler.full_response() | more)

        size = sum(len(state.token_ids) for state in states)
        return write() if size < _LONG_REPLY else await asyncio.to_thread(write)

    async def _stream(self, send: Send) -> None:
        handler, loop = self._handler, asyncio.get_running_loop()
        interval, sent = handler.served.settings.keep_alive_seconds, time.monotonic()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not (self._has_ended or self._client_left.done()):
            timer = loop.call_later(sent + interval - time.monotonic(), self._group.changed.set)
            await self._wait_for_output()
            timer.cancel()
            pieces = self._events(is_idle=time.monotonic() - sent >= interval)
            if await _send_blocks(_in_blocks(pieces), send, self._client_left):
                sent = time.monotonic()
        if not self._has_ended:
            self._record.cause = _CLIENT_LEFT
        await send({"type": "http.response.body"})

    def _events(self, is_idle: bool) -> Iterator[str]:
        try:
            self._check_health()
            for piece in self._handler.events():
                is_idle = False
                yield piece
            self._has_ended = self._handler.ended
            yield self._handler.keep_alive * is_idle
        except Exception as error:
            self._has_ended, self._record.cause = True, cause_of(fault := ApiError.of(error))
            yield self._handler.error_event(fault)
