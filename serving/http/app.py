"""The routes."""

import functools
import time
from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from serving.errors import ApiError
from serving.http import tokenize
from serving.http.auth import ApiKeyMiddleware
from serving.http.responses import error_response, json_response
from serving.http.service import Service
from serving.protocols import ROUTES, schemas

type Handler = Callable[[Request], Awaitable[Response]]

_TOKENIZER_ROUTES: dict[str, tuple[Any, Any]] = {
    "/tokenize": (schemas.TokenizeBody, tokenize.tokenize),
    "/detokenize": (schemas.DetokenizeBody, tokenize.detokenize),
    "/v1/messages/count_tokens": (schemas.MessagesBody, tokenize.count_tokens),
}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="flashjax", version=metadata.version("flashjax"), docs_url=None, redoc_url=None
    )
    settings, started, body_types = service.settings, int(time.time()), set()

    def route(method: str, path: str, handle: Handler, body: Any = None) -> None:
        """Bodies are read by hand, off the event loop, so the schema is declared apart."""

        async def endpoint(request: Request) -> Response:
            try:
                return await handle(request)
            except Exception as error:
                return error_response(error, path)

        extra = None
        if body:
            body_types.add(body)
            schema = {"schema": {"$ref": f"#/components/schemas/{body.__name__}"}}
            extra = {"requestBody": {"required": True, "content": {"application/json": schema}}}
        app.add_api_route(path, endpoint, methods=[method], name=path, openapi_extra=extra)

    async def tokenizer_route(request: Request, read: Any) -> Response:
        return await service.prepare(request, lambda *given: json_response(read(*given)))

    async def health(_: Request) -> Response:
        service.check()
        return Response()

    async def metrics(_: Request) -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    def card(name: str) -> dict[str, Any]:
        facts = {"created": started, "max_model_len": service.served.inputs.max_model_len}
        return {"id": name, "object": "model", "owned_by": "flashjax", **facts}

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, settings.names))})

    async def model(request: Request) -> Response:
        return json_response(card(service.served.name_for(request.path_params["name"])))

    async def tokenizer_info(_: Request) -> Response:
        return json_response(tokenize.tokenizer_info(service.served))

    async def set_profiling(_: Request, on: bool) -> Response:
        await service.set_profiling(on)
        return Response()

    async def no_route(request: Request, error: Any) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path[:200]}"
        response = error_response(ApiError(error.status_code, message), request.url.path)
        response.headers.update(error.headers or {})
        return response

    for path, protocol in ROUTES.items():
        route("POST", path, functools.partial(service.generate, protocol=protocol), protocol.Body)
    for path, (body, read) in _TOKENIZER_ROUTES.items():
        route("POST", path, functools.partial(tokenizer_route, read=read), body)
    route("GET", "/health", health)
    route("GET", "/metrics", metrics)
    route("GET", "/v1/models", models)
    route("GET", "/v1/models/{name:path}", model)
    route("GET", "/tokenizer_info", tokenizer_info)
    if settings.profile_dir:
        route("POST", "/start_profile", functools.partial(set_profiling, on=True))
        route("POST", "/stop_profile", functools.partial(set_profiling, on=False))
    app.add_exception_handler(HTTPException, no_route)
    if settings.api_keys:
        app.add_middleware(ApiKeyMiddleware, keys=settings.api_keys)

    _, definitions = models_json_schema(
        [(body, "validation") for body in body_types], ref_template="#/components/schemas/{model}"
    )
    document = app.openapi()
    document["components"] = {"schemas": definitions["$defs"]}
    parameter = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    document["paths"]["/v1/models/{name}"]["get"]["parameters"] = [parameter]
    return app
