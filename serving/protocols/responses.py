"""OpenAI's Responses. Nothing is stored, so a client sends the whole conversation each time."""

import json
from collections.abc import Iterator

import deepseek_recipe as recipe

from flashjax.engine.request import Request
from flashjax.inputs.chat import ChatOptions
from flashjax.inputs.conversation import normalize
from flashjax.inputs.conversation.types import Conversation
from flashjax.inputs.reply_parser import ReplyCall
from serving.errors import ApiError
from serving.protocols.base import event
from serving.protocols.conversation import ConversationHandler, chat_options
from serving.protocols.json_writer import Lazy
from serving.protocols.logprobs import LogprobsWriter
from serving.protocols.schemas import Format, Object, ResponsesBody
from serving.protocols.served_model import ServedModel
from serving.protocols.truncation import render_to_fit

_ECHOED = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"),
    *("parallel_tool_calls", "reasoning", "text", "presence_penalty", "frequency_penalty"),
    *("metadata", "user", "prompt_cache_key", "safety_identifier", "top_logprobs", "truncation"),
}
_ARGUMENTS, _INPUT = "response.function_call_arguments.", "response.custom_tool_call_input."


class ResponsesHandler(ConversationHandler):
    Body, id_prefix = ResponsesBody, "resp_"
    RecipeRequest, RecipeResponse = recipe.ResponsesRequest, recipe.ResponsesResponse
    body: ResponsesBody
    _sent = 0  # Events sent so far.

    @classmethod
    def read(cls, served: ServedModel, body: ResponsesBody) -> tuple[Conversation, ChatOptions]:
        items = (
            [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        )
        conversation = normalize(items, body.tools, "responses", body.instructions or None)
        return conversation, chat_options(served, body, _format(body))

    def prepare(self, body: ResponsesBody) -> list[Request]:
        served, max_tokens = self.served, body.max_output_tokens
        self._calls: dict[str, ReplyCall] = {}  # By the id of the item.
        self._scores = "message.output_text.logprobs" in body.include or body.top_logprobs > 0
        self._answer: list[int] = []  # The positions of the tokens of the text that has been sent.
        self._unmatched_bytes = 0
        if body.truncation == "auto":
            prompt = render_to_fit(served, *self.read(served, body), max(max_tokens or 1, 1))
        else:
            prompt = self.render(served, body)
        self._starts_in_reasoning = prompt.starts_in_reasoning
        logprobs = body.top_logprobs if self._scores else None
        return self.process(prompt, _format(body), max_tokens, logprobs=logprobs)

    def events(self) -> Iterator[str]:
        for _, data in self.chunks():
            if patched := self._patched_event(data):
                patched["sequence_number"], self._sent = self._sent, self._sent + 1
                yield from event(patched, patched["type"])

    def full_response(self) -> Object:
        (response,) = self.responses()
        for item in response["output"] if self._scores else ():
            for part in item["content"] if item["type"] == "message" else ():
                self._tokens_of(part["text"])
        return self._patched(response)

    def error_event(self, error: ApiError) -> str:
        fault = error.body("")["error"]
        # The flat fields are the documented event; `error` is what makes OpenAI's client raise.
        data = {**fault, "type": "error", "sequence_number": self._sent, "error": fault}
        return "".join(event(data, "error"))

    def _patched_event(self, data: Object) -> Object | None:
        kind = data["type"]
        for key, patch in ("response", self._patched), ("item", self._item), ("part", self._part):
            if key in data:
                data[key] = patch(data[key])
        if self._scores and kind.startswith("response.output_text."):
            new = self._tokens_of(data["delta"]) if "delta" in data else self._answer
            data["logprobs"] = self._logprobs(new)
        if not kind.startswith(_ARGUMENTS):
            return data
        call, key = self._calls[data["item_id"]], "delta" if "delta" in data else "arguments"
        if call.tool.kind != "custom":
            return None if call.tool.kind == "tool_search" else data | {key: call.arguments}
        del data[key]
        key = "delta" if key == "delta" else "input"
        return data | {"type": kind.replace(_ARGUMENTS, _INPUT), key: call.input}

    def _patched(self, response: Object) -> Object:
        response["output"] = list(map(self._item, response["output"]))
        if usage := response.get("usage"):
            reasoning = self.replies[0].num_reasoning_tokens
            usage["output_tokens_details"]["reasoning_tokens"] = reasoning
            usage["input_tokens_details"]["cache_write_tokens"] = (
                0  # Caching costs a client nothing.
            )
        return response | self.body.model_dump(include=_ECHOED, exclude_unset=True, by_alias=True)

    def _item(self, item: Object) -> Object:
        if item["type"] == "message":
            return item | {"content": list(map(self._part, item["content"]))}
        if item["type"] != "function_call":
            return item
        if item["id"] not in self._calls:
            self._calls[item["id"]] = self.replies[0].calls[len(self._calls)]
        call, is_whole = self._calls[item["id"]], bool(item["arguments"])
        tool, item = call.tool, {key: item[key] for key in ("id", "status", "call_id")}
        if tool.kind == "tool_search":
            arguments = json.loads(call.arguments) if is_whole else {}
            return item | {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": arguments,
            }
        item["name"] = tool.name
        if tool.namespace:
            item |= {
                "namespace": tool.namespace,
                "name": tool.name.removeprefix(f"{tool.namespace}::"),
            }
        if tool.kind == "custom":
            return item | {"type": "custom_tool_call", "input": call.input * is_whole}
        return item | {"type": "function_call", "arguments": call.arguments * is_whole}

    def _part(self, part: Object) -> Object:
        if self._scores and part["type"] == "output_text" and part["text"]:
            return part | {"logprobs": self._logprobs(self._answer)}
        return part

    def _logprobs(self, positions: list[int]) -> Lazy:
        writer = LogprobsWriter(self.served.vocabulary)
        return writer.content(self.states[0], positions, self.body.top_logprobs)

    def _tokens_of(self, text: str) -> list[int]:
        """The positions of the tokens that spell this much more of the answer."""
        state, vocabulary, known = self.states[0], self.served.vocabulary, len(self._answer)
        start = self.replies[0].num_reasoning_tokens + self._starts_in_reasoning
        self._unmatched_bytes += len(text.encode())
        for position in range(self._answer[-1] + 1 if known else start, state.num_read_tokens):
            if self._unmatched_bytes <= 0:
                break
            token = state.token_ids[position]
            is_skipped = self.body.skip_special_tokens and token in vocabulary.special
            spelt = b"" if is_skipped else vocabulary.token_bytes(token)
            if not self._answer and not text.startswith("\n"):  # The parser drops leading newlines.
                spelt = spelt.lstrip(b"\n")
            if spelt:
                self._unmatched_bytes -= len(spelt)
                self._answer.append(position)
        return self._answer[known:]


def _format(body: ResponsesBody) -> Format | None:
    return body.text.format or body.response_format
