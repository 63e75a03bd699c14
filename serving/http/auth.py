"""The API key and the limit on a body's size."""

import asyncio
import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.errors import ApiError
from serving.http.probes import PROBES
from serving.http.responses import ErrorResponse
from serving.http.root_path import route_path

_STALL_SECONDS = 60


class ApiKeyMiddleware:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._digests = app, [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        guarded = scope["type"] == "http" and route_path(scope) not in PROBES
        if guarded and not self._admits(Headers(scope=scope)):
            message = "the API key is missing or wrong; send it as a Bearer token or as x-api-key"
            app = ErrorResponse(ApiError(401, message, code="invalid_api_key"))
        await app(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        # Digests have one length, and every pair is compared, so the time gives nothing away.
        digests = [_digest(key.encode("latin-1")) for key in offered]
        return sum(hmac.compare_digest(a, b) for a in digests for b in self._digests) > 0


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is over {limit:,} bytes; shrink it or raise --max-body-mb")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    pieces, size = [], 0
    try:
        async with asyncio.timeout(_STALL_SECONDS) as stall:
            async for piece in request.stream():
                stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
                if (size := size + len(piece)) > limit:
                    raise too_large
                pieces.append(piece)
    except TimeoutError:
        raise ApiError(408, f"the body stalled for {_STALL_SECONDS} seconds") from None
    except ClientDisconnect:
        raise ApiError(400, "the body was cut off") from None
    return b"".join(pieces)
