"""The FastAPI app and its endpoints."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from serving.async_engine import AsyncEngine
from serving.errors import ApiError
from serving.http import tokenize
from serving.http.auth import ApiKeyMiddleware, read_body
from serving.http.input_threads import InputThreads
from serving.http.observer import REQUEST_ID, ObserverMiddleware, record_of
from serving.http.probes import PROBES, Endpoint, operation_routes, version
from serving.http.responses import ErrorResponse, GenerationResponse, JsonResponse
from serving.http.root_path import RootPathMiddleware
from serving.http.routing_headers import steered
from serving.protocols import ROUTES, RequestHandler, handler_for_body, num_sequences, schemas
from serving.protocols.schemas import Object, parse_json
from serving.protocols.served_model import ServedModel
from serving.request_record import request_id

if TYPE_CHECKING:
    from serving.tracing import Tracing

type Reader[T] = Callable[[ServedModel, Object], T]

_TOKENIZER_ROUTES: dict[str, tuple[Any, Reader[Object]]] = {
    "/tokenize": (schemas.TokenizeBody, tokenize.tokenize),
    "/detokenize": (schemas.DetokenizeBody, tokenize.detokenize),
    "/v1/messages/count_tokens": (schemas.MessagesBody, tokenize.count_tokens),
}


class Endpoints:
    """Owns the input threads. The event loop calls one of its methods for each HTTP request."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine, self._settings = engine, engine.settings
        self._input_threads = InputThreads()
        self._preparing: dict[object, int] = {}  # The sequences of each request that is being read.
        self._lock = threading.Lock()
        self._started = int(time.time())

    async def generate(self, protocol: Reader[RequestHandler], request: Request) -> Response:
        engine, record = self._engine, record_of(request.scope)
        engine.check_health()
        self._reserve(key := object(), 1)

        def read(served: ServedModel, content: Object) -> RequestHandler:
            if isinstance(named := content.get("request_id"), str) and not record.has_clients_id:
                record.id = request_id(named.encode(errors="replace"))
            if (count := num_sequences(content)) > 1:  # Before thousands of them are made.
                self._reserve(key, count)
            handler = protocol(served, content)
            handler.requests = steered(handler.requests, request.headers, served)
            record.reply_id, record.model = handler.id, handler.model
            return handler

        try:
            handler, params = await self._read(request, read, generates=True)
            hook = None
            if engine.connector and params:
                hook = await engine.connector.begin(handler.requests, params, handler.body.stream)
            return GenerationResponse(handler, engine, record, hook)
        finally:
            # Only once the response has queued them, which it does before the loop's next turn.
            asyncio.get_running_loop().call_soon(self._release, key)

    async def tokenizer(self, read: Reader[Object], request: Request) -> Response:
        response, _ = await self._read(request, lambda *given: JsonResponse(read(*given)))
        return response

    async def tokenizer_info(self, _: Request) -> Response:
        return JsonResponse(tokenize.tokenizer_info(self._engine.served))

    async def models(self, _: Request) -> Response:
        return JsonResponse({"object": "list", "data": [*map(self._card, self._settings.names)]})

    async def model(self, request: Request) -> Response:
        return JsonResponse(self._card(self._engine.served.name_for(request.path_params["name"])))

    async def set_profiling(self, on: bool, _: Request) -> Response:
        await self._engine.set_profiling(on)
        return Response()

    def _reserve(self, key: object, count: int) -> None:
        """Take places in the queue, unless the others have filled it. Input threads call it too."""
        with self._lock:
            self._engine.check_room(sum(self._preparing.values()) - self._preparing.get(key, 0))
            if count == 1 or key in self._preparing:
                self._preparing[key] = count

    def _release(self, key: object) -> None:
        with self._lock:
            del self._preparing[key]

    def _card(self, name: str) -> Object:
        card = {"id": name, "object": "model", "owned_by": "flashjax", "created": self._started}
        return card | {"max_model_len": self._engine.served.inputs.max_model_len}

    async def _read[T](
        self, request: Request, read: Reader[T], generates: bool = False
    ) -> tuple[T, Object | None]:
        """Run `read` on an input thread. Returns its result, and any `kv_transfer_params`."""
        served, connector = self._engine.served, self._engine.connector
        raw = await read_body(request, self._settings.max_body_bytes)

        def job() -> tuple[T, Object | None]:
            content = parse_json(raw)
            params = connector.take_params(content, generates) if connector else None
            return read(served, content), params

        return await self._input_threads.run(job, len(raw), request.receive)


def create_app(engine: AsyncEngine, tracing: "Tracing | None" = None) -> FastAPI:
    settings, endpoints, body_types = engine.settings, Endpoints(engine), set()
    app = FastAPI(
        title="flashjax",
        version=version(),
        docs_url=None,
        redoc_url=None,
        openapi_url="/openapi.json" if settings.http.has_openapi else None,
    )

    def route(method: str, path: str, handle: Endpoint, body: Any = None) -> None:
        """Bodies are parsed off the event loop, so their OpenAPI schema is declared here."""

        async def endpoint(request: Request) -> Response:
            try:
                return await handle(request)
            except Exception as error:
                return ErrorResponse(error)

        extra = None
        if body:
            body_types.add(body)
            schema = {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}
            extra = {"requestBody": {"required": True, "content": {"application/json": schema}}}
        app.add_api_route(path, endpoint, methods=[method], name=path, openapi_extra=extra)

    async def no_route(request: Request, error: Any) -> Response:
        message = f"{error.detail}: {request.method} {record_of(request.scope).path[:200]}"
        return ErrorResponse(ApiError(error.status_code, message), error.headers)

    for path, protocol in ROUTES.items():
        route("POST", path, functools.partial(endpoints.generate, protocol), protocol.Body)
    route(
        "POST",
        "/invocations",
        functools.partial(endpoints.generate, handler_for_body),
        schemas.ChatBody,
    )
    for path, (body, read) in _TOKENIZER_ROUTES.items():
        route("POST", path, functools.partial(endpoints.tokenizer, read), body)
    for method, path, handle in operation_routes(engine):
        route(method, path, handle)
    route("GET", "/v1/models", endpoints.models)
    route("GET", "/v1/models/{name:path}", endpoints.model)
    route("GET", "/tokenizer_info", endpoints.tokenizer_info)
    if settings.profile_dir:
        route("POST", "/start_profile", functools.partial(endpoints.set_profiling, True))
        route("POST", "/stop_profile", functools.partial(endpoints.set_profiling, False))
    app.add_exception_handler(HTTPException, no_route)
    _add_middleware(app, engine, tracing)

    models: list[Any] = [(body, "validation") for body in body_types]
    _, definitions = models_json_schema(models, ref_template="#/components/schemas/{model}")
    document = app.openapi()
    document["components"] = {"schemas": definitions["$defs"]}
    parameter = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    document["paths"]["/v1/models/{name}"]["get"]["parameters"] = [parameter]
    return app


def _add_middleware(app: FastAPI, engine: AsyncEngine, tracing: "Tracing | None") -> None:
    """The last one added is the first to see a request. A preflight carries no key."""
    settings, config = engine.settings, engine.settings.http
    routes = {getattr(route, "path", "") for route in app.routes}
    if settings.api_keys:
        app.add_middleware(ApiKeyMiddleware, keys=settings.api_keys)
    if config.cors:
        app.add_middleware(
            CORSMiddleware, expose_headers=[REQUEST_ID, "Retry-After"], **config.cors
        )
    # vllm-router tries these before each request, and their 404s would look like clients' errors.
    unobserved = PROBES | {f"{path}/render" for path in ROUTES}
    app.add_middleware(ObserverMiddleware, config, engine.metrics, tracing, routes, unobserved)
    if config.root_path:
        app.add_middleware(RootPathMiddleware, config.root_path, routes)
