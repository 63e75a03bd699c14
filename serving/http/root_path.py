"""Serving under a prefix, behind a proxy that either removes it or passes it on."""

from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPathMiddleware:
    """Gives every request the prefix, as ASGI has it, so that redirects and the schema name it."""

    def __init__(self, app: ASGIApp, root_path: str, routes: Collection[str]) -> None:
        self._app, self._root = app, root_path
        self._first_parts = {_first_part(path) for path in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, root = scope["path"], self._root
        # Under the root /v1, a path /v1/models has already lost its prefix.
        has_prefix = path.startswith(f"{root}/") and (
            _first_part(path[len(root) :]) in self._first_parts
            or _first_part(path) not in self._first_parts
        )
        if not has_prefix:
            path = root + path
        await self._app({**scope, "path": path, "root_path": root}, receive, send)


def route_path(scope: Scope) -> str:
    """The request's path without the prefix."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _first_part(path: str) -> str:
    return path[1:].partition("/")[0]
