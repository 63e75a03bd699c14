"""OpenAI's Chat Completions."""

from collections.abc import Iterator

import deepseek_recipe as recipe

from flashjax.engine.request import Request
from flashjax.inputs.chat import ChatOptions
from flashjax.inputs.conversation import normalize
from flashjax.inputs.conversation.types import Conversation
from flashjax.inputs.reply_parser import ReplyCall
from serving.errors import ApiError
from serving.protocols.base import DONE, event
from serving.protocols.conversation import ConversationHandler, chat_options
from serving.protocols.json_writer import Lazy
from serving.protocols.logprobs import LogprobsWriter
from serving.protocols.sampling import prompt_logprobs_of
from serving.protocols.schemas import ChatBody, Object
from serving.protocols.served_model import ServedModel


class ChatHandler(ConversationHandler):
    Body, id_prefix = ChatBody, "chatcmpl-"
    RecipeRequest, RecipeResponse = recipe.ChatCompletionRequest, recipe.ChatCompletionResponse
    body: ChatBody
    _has_begun = False

    @classmethod
    def read(cls, served: ServedModel, body: ChatBody) -> tuple[Conversation, ChatOptions]:
        return normalize(body.messages, body.tools), chat_options(
            served, body, body.response_format
        )

    def prepare(self, body: ChatBody) -> list[Request]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        self._writer = LogprobsWriter(self.served.vocabulary, body.return_tokens_as_token_ids)
        self._num_reported = [0] * body.n  # Tokens whose ids and logprobs have been sent.
        prompt = self.render(self.served, body)
        self._echo = prompt.begun_answer if body.echo else ""
        newer, scored = body.max_completion_tokens, prompt_logprobs_of(body)
        return self.process(
            prompt,
            body.response_format,
            max_tokens=body.max_tokens if newer is None else newer,
            n=body.n,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=scored,
        )

    def events(self) -> Iterator[str]:
        options = self.body.stream_options
        for index, data in self.chunks():
            chunk = self._envelope(".chunk", [self._choice(index, data, "delta")])
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield from event(chunk)
        if self.ended:
            if options.include_usage:
                yield from event(self._envelope(".chunk", []) | {"usage": self._usage()})
            yield DONE

    def full_response(self) -> Object:
        choices = [self._choice(i, data, "message") for i, data in enumerate(self.responses())]
        scores = self._writer.prompt(self.states[0], self.body.prompt_logprobs)
        return self._envelope("", choices) | {"usage": self._usage(), "prompt_logprobs": scores}

    def _envelope(self, suffix: str, choices: list[Object]) -> Object:
        names = {"id": self.id, "object": f"chat.completion{suffix}", "model": self.model}
        envelope = {**names, "created": self.created, "choices": choices}
        if self.body.return_token_ids and not self._has_begun:
            envelope["prompt_token_ids"] = Lazy(self.states[0].prompt_token_ids)
        self._has_begun = True
        return envelope

    def _choice(self, index: int, data: Object, key: str) -> Object:
        """The library's one choice, with its index, calls, logprobs and vLLM's fields added."""
        body, state, calls = self.body, self.states[index], self.replies[index].calls
        (choice,) = data["choices"]
        message = choice[key] = {k: v for k, v in choice[key].items() if v is not None}
        if body.reasoning.exclude or not body.include_reasoning:
            message.pop("reasoning_content", None)
        if self._echo and "role" in message:
            message["content"] = self._echo + message.get("content", "")
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        if "tool_calls" in message:
            message["tool_calls"] = [
                _filled(call, calls[call["index"]], key) for call in message["tool_calls"]
            ]
        choice["index"] = index
        # A client that assembles a stream counts the logprobs of the opening chunk twice.
        if key == "message" or "role" not in message:
            new = range(self._num_reported[index], state.num_read_tokens)
            self._num_reported[index] = new.stop
            if body.logprobs:
                choice["logprobs"] = {
                    "content": self._writer.content(state, new, body.top_logprobs)
                }
            if body.return_token_ids:
                choice["token_ids"] = Lazy(map(state.token_ids.__getitem__, new))
        return choice

    def _usage(self) -> Object:
        reasoning = sum(reply.num_reasoning_tokens for reply in self.replies)
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
        return self.usage(self.body.n) | details


def _filled(empty: Object, call: ReplyCall, key: str) -> Object:
    """A stream has a delta that names the call, and then one with its arguments."""
    whole: Object = call.in_openai_form() | {"id": empty.get("id")}
    if key == "message":
        return whole
    name, payload = whole[kind := whole["type"]].pop("name"), whole[kind]
    if not empty["function"]["arguments"]:
        payload = dict.fromkeys(payload, "")
    if empty.get("id"):
        return {"index": empty["index"], **whole, kind: {"name": name, **payload}}
    return {"index": empty["index"], kind: payload}
