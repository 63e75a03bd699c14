"""Anthropic's Messages."""

from collections.abc import Iterator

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
    Body, id_prefix = MessagesBody, "msg_"
    RecipeRequest, RecipeResponse = recipe.MessagesRequest, recipe.MessagesResponse
    keep_alive = event({"type": "ping"}, "ping")

    @classmethod
    def read(cls, served: ServedModel, body: MessagesBody) -> tuple[Object, ChatOptions]:
        refuse_files(body.messages)
        choice = body.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise ApiError(400, "a tool_choice of type tool needs a name")
        edits = body.context_management.get("edits") or []
        if not isinstance(edits, list) or not all("clear_thinking" in str(edit) for edit in edits):
            raise ApiError(400, "context_management is not supported; shorten the history yourself")
        # "custom" is an optional type for any of the client's own tools.
        own = [{k: v for k, v in t.items() if (k, v) != ("type", "custom")} for t in body.tools]
        tools, strict = tools_in_recipe_form([] if choice.type == "none" else own)
        messages = list(map(_in_recipe_form, body.messages))
        return {"messages": messages, "system": body.system, "tools": tools}, ChatOptions(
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

    def events(self) -> Iterator[str]:
        for _, data in self.chunks():
            if data["type"] == "message_delta":
                data["delta"] = self._with_stop_sequence(data["delta"])
            yield event(data, data["type"])

    def full_response(self) -> Object:
        return self._with_stop_sequence(*self.responses())

    def error_event(self, error: ApiError) -> str:
        return event(error.body("/v1/messages"), "error")

    def _with_stop_sequence(self, ending: Object) -> Object:
        """The engine finds stop strings, so the library never sees one."""
        text = self.states[0].detokenizer
        if text.stopped_by and ending["stop_reason"] == "end_turn":
            return ending | {"stop_reason": "stop_sequence", "stop_sequence": text.stopped_by}
        return ending


def _in_recipe_form(message: Object) -> Object:
    """Accept an empty assistant message: clients send one back if its only call was cut off."""
    content = message.get("content")
    if message.get("role") != "assistant" or not isinstance(content, list | str):
        return message
    if isinstance(content, list):
        redacted = "redacted_thinking"
        content = [b for b in content if not isinstance(b, dict) or b.get("type") != redacted]
    return message | {"content": content or [{"type": "thinking", "thinking": "", "signature": ""}]}


def _schema(body: MessagesBody) -> Object | None:
    return schema_of(body.output_config.format or body.output_format)
