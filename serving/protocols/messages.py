"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

import deepseek_recipe as recipe

from flashjax.inputs.chat import ChatOptions, tools_in_recipe_form
from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.protocols.base import event
from serving.protocols.conversation import ConversationHandler, refuse_files, thinking_options
from serving.protocols.sampling import sampling_params, schema_of
from serving.protocols.schemas import MessagesBody, Object
from serving.protocols.served_model import ServedModel


class MessagesHandler(ConversationHandler):
    Body, Response, id_prefix = MessagesBody, recipe.MessagesResponse, "msg_"
    keep_alive = event({"type": "ping"}, "ping")

    @classmethod
    def read(
        cls, served: ServedModel, body: MessagesBody
    ) -> tuple[recipe.Conversation, ChatOptions]:
        refuse_files(body.messages)
        choice = body.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise ApiError(400, "a tool_choice of type tool needs a name")
        edits = body.context_management.get("edits") or []
        if not isinstance(edits, list) or not all("clear_thinking" in str(edit) for edit in edits):
            raise ApiError(400, "context_management is not supported; shorten the history yourself")
        # "custom" is what any of a client's own tools may be called.
        own = [
            {k: v for k, v in tool.items() if (k, v) != ("type", "custom")} for tool in body.tools
        ]
        tools, strict = tools_in_recipe_form([] if choice.type == "none" else own)
        given = {
            "messages": list(map(_in_recipe_form, body.messages)),
            "system": body.system,
            "tools": tools,
        }
        return served.convert(recipe.MessagesRequest, given).conversation, ChatOptions(
            **thinking_options(served, body, body.thinking, body.output_config.effort),
            call_required=choice.type in ("any", "tool"),
            named_tool=choice.name if choice.type == "tool" else None,
            single_call=choice.disable_parallel_tool_use,
            strict_tools=strict,
            schema=_schema(body),
            continues=body.continue_final_message or body.messages[-1].get("role") == "assistant",
        )

    def params(self, body: MessagesBody) -> SamplingParams:
        return sampling_params(
            body,
            _schema(body),
            body.stop_sequences,
            max_tokens=body.max_tokens,
            thinking_budget=body.thinking and body.thinking.budget_tokens,
        )

    def generator(self) -> Any:
        return recipe.MessagesRequest.chunk_generator(self.prompt.request, self.id, self.model)

    def events(self) -> Iterator[str]:
        for index, delta in self.deltas():
            for output in self.outputs(index, delta):
                data = json.loads(output.to_json())
                if data["type"] == "message_delta":
                    data["delta"] = self._with_stop_sequence(data["delta"])
                yield event(data, data["type"])

    def full_response(self) -> Object:
        (delta,) = self.deltas()
        return self._with_stop_sequence(self.accumulated(*delta))

    def error_event(self, error: ApiError) -> str:
        return event(error.body("/v1/messages"), "error")

    def _with_stop_sequence(self, ending: Object) -> Object:
        """The engine finds stop strings, so the library never sees one."""
        text = self.states[0].detokenizer
        if text.stopped_by and ending["stop_reason"] == "end_turn":
            return ending | {"stop_reason": "stop_sequence", "stop_sequence": text.stopped_by}
        return ending


def _in_recipe_form(message: Object) -> Object:
    """A reply may be empty, as when its only call was cut off, and it comes back as it was."""
    if message.get("role") != "assistant" or not isinstance(
        content := message.get("content"), list | str
    ):
        return message
    if isinstance(content, list):
        content = [
            b for b in content if not isinstance(b, dict) or b.get("type") != "redacted_thinking"
        ]
    return message | {"content": content or [{"type": "thinking", "thinking": "", "signature": ""}]}


def _schema(body: MessagesBody) -> Object | None:
    return schema_of(body.output_config.format or body.output_format)
