"""Each generation route's protocol. Nothing here knows of HTTP or of threads."""

from serving.protocols.base import RequestHandler
from serving.protocols.chat import ChatHandler
from serving.protocols.completions import CompletionHandler
from serving.protocols.messages import MessagesHandler
from serving.protocols.responses import ResponsesHandler
from serving.protocols.schemas import Object
from serving.protocols.served_model import ServedModel
from serving.settings import MAX_N, MAX_SEQUENCES

__all__ = ["ROUTES", "RequestHandler", "handler_for_body", "num_sequences"]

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


def num_sequences(content: Object) -> int:
    """How many a body asks for, before it has been validated. One that will be refused has one."""
    n, prompts = content.get("n") or 1, content.get("prompt")
    is_many = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
    count = n * (len(prompts or ()) if is_many else 1) if type(n) is int and n <= MAX_N else 1
    return count if count <= MAX_SEQUENCES else 1
