"""OpenAI's Chat Completions."""

from collections import defaultdict
from collections.abc import Iterator

import deepseek_recipe as recipe

from flashjax.inputs.chat import ChatOptions, in_recipe_form, read_tool_choice, tools_in_recipe_form
from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.protocols.base import DONE, event, finite
from serving.protocols.conversation import ConversationHandler, refuse_files, thinking_options
from serving.protocols.sampling import sampling_params, schema_of
from serving.protocols.schemas import ChatBody, Object
from serving.protocols.served_model import ServedModel


class ChatHandler(ConversationHandler):
    Body, id_prefix = ChatBody, "chatcmpl-"
    RecipeRequest, RecipeResponse = recipe.ChatCompletionRequest, recipe.ChatCompletionResponse
    body: ChatBody

    def __init__(self, served: ServedModel, content: Object) -> None:
        super().__init__(served, content)
        self._reported: dict[int, int] = defaultdict(int)  # Logprobs sent, by choice.

    @classmethod
    def read(cls, served: ServedModel, body: ChatBody) -> tuple[Object, ChatOptions]:
        if not (body.add_generation_prompt or body.continue_final_message):
            message = "add_generation_prompt can be false only with continue_final_message"
            raise ApiError(400, message)
        refuse_files(body.messages)
        required, named = read_tool_choice(body.tool_choice)
        tools, strict = tools_in_recipe_form([] if body.tool_choice == "none" else body.tools)
        fields = {"messages": list(map(in_recipe_form, body.messages)), "tools": tools or None}
        return fields, ChatOptions(
            **thinking_options(served, body, body.thinking, body.reasoning_effort),
            call_required=required,
            named_tool=named,
            strict_tools=strict,
            single_call=not body.parallel_tool_calls,
            schema=schema_of(body.response_format),
            continues=body.continue_final_message,
        )

    def params(self, body: ChatBody) -> SamplingParams:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return sampling_params(
            body,
            schema_of(body.response_format),
            n=body.n,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            thinking_budget=body.thinking and body.thinking.budget_tokens,
        )

    def events(self) -> Iterator[str]:
        options = self.body.stream_options
        for index, data in self.chunks():
            chunk = self._envelope(".chunk", [self._choice(index, data, "delta")])
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield event(chunk)
        if self.ended:
            if options.include_usage:
                yield event(self._envelope(".chunk", []) | {"usage": self._usage()})
            yield DONE

    def full_response(self) -> Object:
        choices = [self._choice(i, data, "message") for i, data in enumerate(self.responses())]
        return self._envelope("", choices) | {"usage": self._usage()}

    def _envelope(self, suffix: str, choices: list[Object]) -> Object:
        names = {"id": self.id, "object": f"chat.completion{suffix}", "model": self.model}
        return {**names, "created": self.created, "choices": choices}

    def _choice(self, index: int, data: Object, key: str) -> Object:
        """The library's one choice, with its index, logprobs and vLLM's `reasoning` added."""
        (choice,) = data["choices"]
        message = choice[key] = {k: v for k, v in choice[key].items() if v is not None}
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        for call in message.get("tool_calls", ()) if key == "message" else ():
            del call["index"]
        choice["index"] = index
        # A client that assembles a stream counts the logprobs of the opening chunk twice.
        if self.body.logprobs and (key == "message" or "role" not in message):
            new = range(self._reported[index], self.states[index].num_read_tokens)
            self._reported[index] = new.stop
            choice["logprobs"] = {"content": [self._logprobs(index, position) for position in new]}
        return choice

    def _logprobs(self, index: int, position: int) -> Object:
        row, token = self.states[index].logprobs[position], self.states[index].token_ids[position]

        def entry(token: int) -> Object:
            raw = self.served.token_bytes(token)
            text = raw.decode(errors="replace")
            return {"token": text, "logprob": finite(row[token]), "bytes": list(raw)}

        likeliest = sorted(row, key=row.__getitem__, reverse=True)[: self.body.top_logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, likeliest))}

    def _usage(self) -> Object:
        reasoning = sum(map(self.reasoning_tokens, self.states))
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
        return self.usage(self.body.n) | details
