"""Sending a reply, whole or as events, for as long as its client is there."""

import asyncio
import json
import time
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serving.async_engine import Ticket, Worker
from serving.errors import ApiError
from serving.kv_transfer.connector import Epilogue
from serving.protocols import Exchange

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


class Reply(Response):
    def __init__(
        self, exchange: Exchange, worker: Worker, arrived: float, epilogue: Epilogue | None = None
    ) -> None:
        super().__init__()
        self._exchange, self._worker, self._epilogue = exchange, worker, epilogue
        self._ticket = Ticket(exchange.requests, exchange.body.stream, arrived)
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener = asyncio.create_task(self._listen(receive))
        try:
            with self._worker.running(self._ticket):
                if self._ticket.streams:
                    return await self._stream(send)
                try:
                    response = await self._whole()
                except Exception as error:
                    response = error_response(error, scope["path"])
            await response(scope, receive, send)
        finally:
            listener.cancel()

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._ticket.changed.set()

    async def _change(self) -> None:
        await self._ticket.changed.wait()
        self._ticket.changed.clear()
        if self._ticket.unfinished:
            self._worker.check()

    async def _whole(self) -> Response:
        requests = self._exchange.requests
        while self._ticket.unfinished:
            if self._client_left:
                return Response(status_code=499)
            await self._change()
            if fault := next((request.fault for request in requests if request.fault), None):
                raise fault

        more = await self._epilogue() if self._epilogue else {}

        def write() -> Response:
            return json_response(self._exchange.whole() | more)

        size = sum(r.generated + 10 * (len(r.logprobs) + len(r.prompt_scores)) for r in requests)
        return write() if size < _LONG_REPLY else await asyncio.to_thread(write)

    async def _stream(self, send: Send) -> None:
        exchange, loop = self._exchange, asyncio.get_running_loop()
        patience, sent = exchange.served.settings.keep_alive_seconds, time.monotonic()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more and not self._client_left:
            timer = loop.call_later(sent + patience - time.monotonic(), self._ticket.changed.set)
            events: list[str] = []
            try:
                await self._change()
                events.extend(exchange.events())
                more = not exchange.ended
            except Exception as error:
                events.append(exchange.error_event(ApiError.of(error)))
                more = False
            finally:
                timer.cancel()
            if events or time.monotonic() - sent >= patience:
                body = ("".join(events) or exchange.keep_alive).encode()
                await send({"type": "http.response.body", "body": body, "more_body": more})
                sent = time.monotonic()
