"""Each generation route's protocol. Nothing here knows of HTTP or of threads."""

from serving.protocols.base import RequestHandler
from serving.protocols.chat import ChatHandler
from serving.protocols.completions import CompletionHandler
from serving.protocols.messages import MessagesHandler
from serving.protocols.responses import ResponsesHandler

__all__ = ["ROUTES", "RequestHandler"]

ROUTES: dict[str, type[RequestHandler]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/completions": CompletionHandler,
    "/v1/responses": ResponsesHandler,
    "/v1/messages": MessagesHandler,
}
