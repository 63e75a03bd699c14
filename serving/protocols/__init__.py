"""Each generation route's protocol. Nothing here knows of HTTP or of threads."""

from serving.protocols.base import Exchange
from serving.protocols.chat import ChatExchange
from serving.protocols.completions import CompletionExchange
from serving.protocols.messages import MessagesExchange
from serving.protocols.responses import ResponsesExchange

__all__ = ["ROUTES", "Exchange"]

ROUTES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
}
