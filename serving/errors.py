"""Errors, in the shape of each protocol."""

import traceback
from typing import Any

from flashjax.errors import FlashjaxError, PromptTooLong
from flashjax.utils.log import logger

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, FlashjaxError):
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            return cls(400, str(error), code=code)
        if isinstance(error, FloatingPointError):
            return cls(500, f"the reply was aborted because {error}")
        logger.error("a request failed: %s", where_raised(error))
        return cls(500, "the server failed on this request; its log says where")

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            otherwise = "api_error" if self.status >= 500 else "invalid_request_error"
            kind = _ANTHROPIC_TYPES.get(self.status, otherwise)
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        otherwise = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _OPENAI_TYPES.get(self.status, otherwise)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def where_raised(error: BaseException) -> str:
    """The traceback without the message, which may quote a prompt."""
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"
