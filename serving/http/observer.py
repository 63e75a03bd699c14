"""The middleware that names each request, and logs, counts and traces it when it ends."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.http.root_path import route_path
from serving.metrics import Metrics
from serving.request_record import RequestRecord, log_request, request_id
from serving.settings import HttpConfig

if TYPE_CHECKING:
    from serving.tracing import Tracing

REQUEST_ID = "X-Request-Id"
_RECORD = "flashjax.record"
_METHODS = "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"


def record_of(scope: Scope) -> RequestRecord:
    return scope[_RECORD]


class ObserverMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        config: HttpConfig,
        metrics: Metrics,
        tracing: "Tracing | None",
        routes: Collection[str],
        unobserved: Collection[str],
    ) -> None:
        self._app, self._config, self._metrics, self._tracing = app, config, metrics, tracing
        self._routes, self._unobserved = routes, unobserved

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get(REQUEST_ID, "").encode("latin-1")
        record = RequestRecord(request_id(given), scope["method"], route_path(scope), bool(given))
        scope[_RECORD] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                named = [*message.get("headers", ()), (b"x-request-id", record.id.encode())]
                message = {**message, "headers": named}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            del scope[_RECORD]  # An idle connection keeps its last scope, and so would the prompt.
            if record.path not in self._unobserved:
                self._observe(record, scope, headers)

    def _observe(self, record: RequestRecord, scope: Scope, headers: Headers) -> None:
        if (record.method, record.status, record.cause) == ("OPTIONS", 400, None):
            record.cause = "CORS does not allow this origin, method or header"
        fields, config = record.fields(), self._config
        # Clients choose paths and methods, and must not be able to make new series.
        known = record.path if record.path in self._routes else "none"
        handler = getattr(scope.get("route"), "path", known)
        method = record.method if record.method in _METHODS else "other"
        self._metrics.observe_http(handler, method, record.status, fields["duration"])
        if (config.logs_successes or record.has_failed) and record.path not in config.quiet_paths:
            log_request(record, fields)
        if self._tracing and handler != "none":
            self._tracing.send(record, fields, f"{method} {handler}", headers)
