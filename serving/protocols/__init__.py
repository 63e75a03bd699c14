"""Each generation route's protocol. Nothing here knows of HTTP or of threads."""

from serving.protocols.base import RequestHandler
from serving.protocols.chat import ChatHandler
from serving.protocols.completions import CompletionHandler
from serving.protocols.messages import MessagesHandler
from serving.protocols.responses import ResponsesHandler
from serving.protocols.schemas import Object
from serving.protocols.served_model import ServedModel

__all__ = ["ROUTES", "RequestHandler", "handler_for_body"]

ROUTES: dict[str, type[RequestHandler]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/completions": CompletionHandler,
    "/v1/responses": ResponsesHandler,
    "/v1/messages": MessagesHandler,
}


def handler_for_body(served: ServedModel, content: Object) -> RequestHandler:
    """For SageMaker's one route, where the body's fields tell which of OpenAI's APIs it is for."""
    if "prompt" in content and "messages" not in content:
        return CompletionHandler(served, content)
    return ChatHandler(served, content)
