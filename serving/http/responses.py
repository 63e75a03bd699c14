"""Sending a response, complete or as server-sent events, until its client disconnects."""

import asyncio
import json
import time
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serving.async_engine import AsyncEngine, RequestGroup
from serving.errors import ApiError
from serving.kv_transfer.connector import FinishHook
from serving.protocols import RequestHandler

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
_LONG_REPLY = 2000  # Tokens. Writing out more would hold up the event loop.


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def error_response(error: Exception, path: str) -> Response:
    fault = ApiError.of(error)
    return json_response(fault.body(path), fault.status, fault.headers)


class GenerationResponse(Response):
    """Runs one HTTP request's sequences and sends their output. It lives on the event loop."""

    def __init__(
        self, handler: RequestHandler, engine: AsyncEngine, arrived: float, hook: FinishHook | None
    ) -> None:
        super().__init__()
        self._handler, self._engine, self._finish_hook = handler, engine, hook
        self._group = RequestGroup(handler.requests, handler.body.stream, arrived)
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener = asyncio.create_task(self._listen(receive))
        try:
            with self._engine.running(self._group) as states:
                self._handler.states = states
                if self._group.streams:
                    return await self._stream(send)
                try:
                    response = await self._full_response()
                except Exception as error:
                    response = error_response(error, scope["path"])
            await response(scope, receive, send)
        finally:
            listener.cancel()

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._group.changed.set()

    async def _wait_for_output(self) -> None:
        await self._group.changed.wait()
        self._group.changed.clear()
        if self._group.num_unfinished:
            self._engine.check_health()

    async def _full_response(self) -> Response:
        states = self._handler.states
        while self._group.num_unfinished:
            if self._client_left:
                return Response(status_code=499)
            await self._wait_for_output()
            if error := next((state.error for state in states if state.error), None):
                raise error

        more = await self._finish_hook(states) if self._finish_hook else {}

        def write() -> Response:
            return json_response(self._handler.full_response() | more)

        num_logprobs = sum(len(state.logprobs) + len(state.prompt_logprobs) for state in states)
        size = sum(len(state.token_ids) for state in states) + 10 * num_logprobs
        return write() if size < _LONG_REPLY else await asyncio.to_thread(write)

    async def _stream(self, send: Send) -> None:
        handler, loop = self._handler, asyncio.get_running_loop()
        interval, sent = handler.served.settings.keep_alive_seconds, time.monotonic()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more and not self._client_left:
            timer = loop.call_later(sent + interval - time.monotonic(), self._group.changed.set)
            events: list[str] = []
            try:
                await self._wait_for_output()
                events.extend(handler.events())
                more = not handler.ended
            except Exception as error:
                events.append(handler.error_event(ApiError.of(error)))
                more = False
            finally:
                timer.cancel()
            if events or time.monotonic() - sent >= interval:
                body = ("".join(events) or handler.keep_alive).encode()
                await send({"type": "http.response.body", "body": body, "more_body": more})
                sent = time.monotonic()
