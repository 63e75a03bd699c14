"""Anthropic's Messages."""

from collections.abc import Iterator

import deepseek_recipe as recipe

from flashjax.engine.request import Request
from flashjax.inputs.chat import ChatOptions
from flashjax.inputs.conversation import normalize
from flashjax.inputs.conversation.types import Conversation
from serving.errors import ApiError
from serving.protocols.base import event
from serving.protocols.conversation import ConversationHandler, chat_options
from serving.protocols.json_writer import Verbatim
from serving.protocols.schemas import Format, MessagesBody, Object
from serving.protocols.served_model import ServedModel


class MessagesHandler(ConversationHandler):
    Body, id_prefix = MessagesBody, "msg_"
    RecipeRequest, RecipeResponse = recipe.MessagesRequest, recipe.MessagesResponse
    keep_alive = "".join(event({"type": "ping"}, "ping"))
    _num_calls_sent = 0

    @classmethod
    def read(cls, served: ServedModel, body: MessagesBody) -> tuple[Conversation, ChatOptions]:
        conversation = normalize(body.messages, body.tools, "messages", body.system)
        continues = body.add_generation_prompt and conversation.messages[-1].role == "assistant"
        effort = body.output_config.effort
        return conversation, chat_options(served, body, _format(body), effort, continues)

    def prepare(self, body: MessagesBody) -> list[Request]:
        prompt = self.render(self.served, body)
        return self.process(prompt, _format(body), body.max_tokens, stop=body.stop_sequences)

    def events(self) -> Iterator[str]:
        for _, data in self.chunks():
            if data["type"] == "message_delta":
                data["delta"] = self._with_stop_sequence(data["delta"])
            elif data.get("delta", {}).get("partial_json"):
                data["delta"]["partial_json"] = self._next_arguments()
            yield from event(data, data["type"])

    def full_response(self) -> Object:
        (message,) = self.responses()
        for block in message["content"]:
            if block["type"] == "tool_use":
                block["input"] = Verbatim(self._next_arguments())
        return self._with_stop_sequence(message)

    def error_event(self, error: ApiError) -> str:
        return "".join(event(error.body("/v1/messages"), "error"))

    def _next_arguments(self) -> str:
        self._num_calls_sent += 1
        return self.replies[0].calls[self._num_calls_sent - 1].arguments

    def _with_stop_sequence(self, ending: Object) -> Object:
        """The engine finds stop strings, so the library never sees one."""
        text = self.states[0].detokenizer
        if text.stopped_by and ending["stop_reason"] == "end_turn":
            return ending | {"stop_reason": "stop_sequence", "stop_sequence": text.stopped_by}
        return ending


def _format(body: MessagesBody) -> Format | None:
    return body.output_config.format or body.output_format or body.response_format
