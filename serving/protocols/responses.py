"""OpenAI's Responses. Nothing is stored, so a client sends the whole conversation each time."""

from collections.abc import Iterator
from typing import Any

import deepseek_recipe as recipe

from flashjax.inputs.chat import ChatOptions, read_tool_choice, tools_in_recipe_form
from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.protocols.base import event
from serving.protocols.conversation import ConversationHandler, refuse_files, thinking_options
from serving.protocols.sampling import sampling_params, schema_of
from serving.protocols.schemas import Object, ResponsesBody
from serving.protocols.served_model import ServedModel

_ITEMS = (
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "web_search_call"),
)
_TOOLS = ("function", "custom", "namespace", "web_search")
_ECHOED = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"),
    *("parallel_tool_calls", "reasoning", "text", "presence_penalty", "frequency_penalty"),
    *("metadata", "user", "prompt_cache_key", "safety_identifier"),
}


class ResponsesHandler(ConversationHandler):
    Body, id_prefix = ResponsesBody, "resp_"
    RecipeRequest, RecipeResponse = recipe.ResponsesRequest, recipe.ResponsesResponse
    body: ResponsesBody
    _sent = 0  # Events sent so far.

    @classmethod
    def read(cls, served: ServedModel, body: ResponsesBody) -> tuple[Object, ChatOptions]:
        items = [] if isinstance(body.input, str) else body.input
        refuse_files(items)
        for name, entries, known in ("input", items, _ITEMS), ("tools", body.tools, _TOOLS):
            # The library would leave any other out, and say nothing.
            for kind in (str(entry.get("type") or known[0]) for entry in entries):
                if kind not in known:
                    supported = f"only {', '.join(known)} are supported"
                    raise ApiError(400, f"{name} has the type {kind[:80]!a}; {supported}", name)
        if "message.output_text.logprobs" in body.include:
            raise ApiError(400, "logprobs are given by /v1/chat/completions only", "include")
        required, named = read_tool_choice(body.tool_choice)
        tools, strict = tools_in_recipe_form([] if body.tool_choice == "none" else body.tools)
        fields = {"input": body.input, "instructions": body.instructions, "tools": tools}
        return fields, ChatOptions(
            **thinking_options(served, body, None, body.reasoning.effort),
            call_required=required,
            named_tool=named,
            strict_tools=strict,
            single_call=not body.parallel_tool_calls,
            schema=schema_of(body.text.format),
            continues=body.continue_final_message,
        )

    def params(self, body: ResponsesBody) -> SamplingParams:
        return sampling_params(body, schema_of(body.text.format), max_tokens=body.max_output_tokens)

    def generator(self) -> Any:
        """The chunk generator needs a converted request, to tell which tools are custom ones."""
        given = {"input": "-", "tools": tools_in_recipe_form(self.body.tools)[0]}
        request = self.served.convert(recipe.ResponsesRequest, given)
        # That has checked the tools, so this cannot fail on them.
        namespaces = {
            f"{space['name']}::{tool['name']}": (space["name"], tool["name"])
            for space in self.body.tools
            if space.get("type") == "namespace"
            for tool in space["tools"]
            if "name" in tool
        }
        generator = recipe.ResponsesRequest.chunk_generator(request, self.id, self.model)
        return generator.with_namespace_tool_map(namespaces)

    def events(self) -> Iterator[str]:
        for _, data in self.chunks():
            if "response" in data:
                data["response"] = self._patched(data["response"])
            self._sent += 1
            yield event(data, data["type"])

    def full_response(self) -> Object:
        return self._patched(*self.responses())

    def error_event(self, error: ApiError) -> str:
        fault = error.body("")["error"]
        # The flat fields are the documented event; `error` is what makes OpenAI's client raise.
        data = {**fault, "type": "error", "sequence_number": self._sent, "error": fault}
        return event(data, "error")

    def _patched(self, response: Object) -> Object:
        if usage := response.get("usage"):
            usage["output_tokens_details"]["reasoning_tokens"] = self.reasoning_tokens(*self.states)
        return response | self.body.model_dump(include=_ECHOED, exclude_unset=True, by_alias=True)
