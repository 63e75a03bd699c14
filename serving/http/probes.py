"""The routes that orchestrators, routers and operators call."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from importlib import metadata

import prometheus_client
from fastapi import Request, Response

from flashjax.utils.log import current_stage
from serving.async_engine import AsyncEngine
from serving.errors import ApiError
from serving.http.responses import JsonResponse

type Endpoint = Callable[[Request], Awaitable[Response]]

PROBES = frozenset(
    ("/live", "/health", "/health_generate", "/ping", "/load", "/version", "/metrics")
)
"""These need no key, and are neither logged nor counted."""

_GENERATE_SECONDS = 20
_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")


def operation_routes(engine: AsyncEngine) -> list[tuple[str, str, Endpoint]]:
    """Methods, paths and endpoints."""
    endpoints = [
        ("GET", "/live", _live),
        ("GET", "/health", _health),
        ("GET", "/ping", _health),
        ("POST", "/ping", _health),
        ("GET", "/health_generate", _health_generate),
        ("GET", "/load", _load),
        ("GET", "/version", _version),
        ("GET", "/metrics", _metrics),
        ("POST", "/reset_prefix_cache", _reset_prefix_cache),
    ]
    return [(method, path, functools.partial(call, engine)) for method, path, call in endpoints]


async def _live(engine: AsyncEngine, _: Request) -> Response:
    engine.check_alive()
    return Response()


async def _health(engine: AsyncEngine, _: Request) -> Response:
    try:
        engine.check_health()
    except ApiError as error:
        if engine.has_loaded:
            raise
        stage = current_stage()
        progress = None
        if stage and stage.total:
            unit = "bytes" if stage.in_bytes else "items"
            progress = {"done": stage.done, "total": stage.total, "unit": unit}
        more = {"stage": stage.label.lower() if stage else "starting", "progress": progress}
        return JsonResponse(error.body("") | more, error.status, error.headers)
    return Response()


async def _health_generate(engine: AsyncEngine, request: Request) -> Response:
    try:
        seconds = float(request.query_params.get("timeout_s", _GENERATE_SECONDS))
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise ApiError(400, "timeout_s must be a number above 0", "timeout_s")
    try:
        async with asyncio.timeout(min(seconds, engine.settings.step_timeout)):
            await engine.run_a_step()
    except TimeoutError:
        raise ApiError(503, f"the model has not finished a step in {seconds:g} seconds") from None
    return Response()


async def _load(engine: AsyncEngine, _: Request) -> Response:
    return JsonResponse({"server_load": engine.num_open_requests})


async def _version(engine: AsyncEngine, _: Request) -> Response:
    return JsonResponse({"version": version()})


@functools.cache
def version() -> str:
    return metadata.version("flashjax")


async def _metrics(engine: AsyncEngine, _: Request) -> Response:
    text = prometheus_client.generate_latest(engine.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


async def _reset_prefix_cache(engine: AsyncEngine, request: Request) -> Response:
    preempts, offloaded = (
        _switch(request, n) for n in ("reset_running_requests", "reset_external")
    )
    return JsonResponse({"success": await engine.reset_prefix_cache(preempts, offloaded)})


def _switch(request: Request, name: str) -> bool:
    if (word := request.query_params.get(name, "false").lower()) not in _TRUE + _FALSE:
        raise ApiError(400, f"{name} must be true or false", name)
    return word in _TRUE
