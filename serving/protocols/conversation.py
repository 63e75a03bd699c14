"""What the three chat protocols share. `deepseek-recipe` reads and writes their forms."""

import abc
import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import deepseek_recipe as recipe

from flashjax.engine.output_processor import OutputDelta, RequestState
from flashjax.engine.request import Request
from flashjax.inputs.chat import ChatOptions, ChatPrompt
from flashjax.inputs.reply_parser import ReplyParser
from flashjax.sampling_params import SamplingParams
from flashjax.utils.log import logger
from serving.errors import ApiError
from serving.protocols.base import RequestHandler
from serving.protocols.media import Media
from serving.protocols.schemas import Conversational, Object, TemplateKeywords, Thinking
from serving.protocols.served_model import ServedModel

# The parser takes everything from here on for calls. The other branch is how that might begin.
_MARKUP = re.compile(r"\n*<｜DSML｜|\n*(<(｜(D(S(ML?)?)?)?)?)?\Z")
_FILE_PARTS = ("document", "file", "input_file")


class ToolCallBuffer:
    """Passes one reply to the library. Calls are held back until they are complete and checked.

    The library would close a call that was cut off, and a client may run a call as it arrives.
    """

    def __init__(self, prompt: ChatPrompt, generator: Any) -> None:
        self._prompt = prompt
        self._processor = recipe.StreamProcessor(generator, prompt.parsing)
        self._held, self._in_calls = "", prompt.parsing.starts_in_tool_calls

    def push(self, state: RequestState, delta: OutputDelta) -> Iterator[Any]:
        chunks = recipe.InferenceChunk
        if not delta.tokens.start:
            usage = recipe.PromptUsage(
                prompt_tokens=state.prompt_length, prompt_cache_hit_tokens=state.num_cached_tokens
            )
            yield from self._processor.push(chunks.ready(prompt_usage=usage))
        text = self._release(delta.text) + (self._rest(state) if delta.finish_reason else "")
        yield from self._processor.push(chunks.text(text, len(delta.tokens)))
        if delta.finish_reason:
            reasons = recipe.InferenceFinishReason
            reason = reasons.Length if delta.finish_reason == "length" else reasons.Stop
            yield from self._processor.push(chunks.finish(reason))

    def _release(self, text: str) -> str:
        self._held += text
        if self._in_calls:
            return ""
        found = _MARKUP.search(self._held)
        assert found is not None
        self._in_calls = found[0].endswith("DSML｜")
        released, self._held = self._held[: found.start()], self._held[found.start() :]
        return released

    def _rest(self, state: RequestState) -> str:
        if not self._in_calls:
            return self._held
        parser = ReplyParser(self._prompt)
        parser.push(state.detokenizer.text, last=True)
        if state.finish_reason == "stop" and parser.tool_calls():
            return self._held
        logger.warning("a reply's tool calls are left out: cut off, undeclared or malformed")
        return ""


class ConversationHandler(RequestHandler):
    """The base of the chat protocols: it renders the prompt, and parses each reply."""

    # `deepseek-recipe`'s classes for the protocol.
    RecipeRequest: ClassVar[Any]
    RecipeResponse: ClassVar[Any]

    @classmethod
    @abc.abstractmethod
    def read(cls, served: ServedModel, body: Any) -> tuple[Object, ChatOptions]:
        """The fields for the library to convert, and the options that are applied afterwards."""

    @abc.abstractmethod
    def params(self, body: Any) -> SamplingParams: ...

    def generator(self) -> Any:
        """The library's chunk generator, which writes this protocol's events."""
        return self.RecipeRequest.chunk_generator(self.prompt.request, self.id, self.model)

    @classmethod
    def render(cls, served: ServedModel, body: Any) -> ChatPrompt:
        fields, options = cls.read(served, body)
        conversation = served.convert(cls.RecipeRequest, fields).conversation
        return served.template.compose(conversation, options, Media(served.settings))

    def prepare(self, body: Any) -> list[Request]:
        prompt, params = self.render(self.served, body), self.params(body)
        last, use = prompt.request.conversation.messages[-1], prompt.tool_use
        rules = params.json_schema, params.regex, params.choices, (use and use.required) or None
        if last.prefix and last.content and any(rule is not None for rule in rules):
            raise ApiError(400, "a reply that is continued cannot be held to a format; drop one")
        requests = self.served.inputs.process(prompt.token_ids, params, prompt.images, use)
        self.prompt = prompt
        self._buffers = [ToolCallBuffer(prompt, self.generator()) for _ in requests]
        return requests

    def chunks(self) -> Iterator[tuple[int, Object]]:
        """The library's stream events for all new output, each with the index of its choice."""
        for index, delta in self.deltas():
            for output in self._outputs(index, delta):
                yield index, json.loads(output.to_json())

    def responses(self) -> Iterator[Object]:
        """The library's complete response for each finished choice."""
        for index, delta in self.deltas():
            state = self.states[index]
            response = self.RecipeResponse(
                self.id, self.model, self.created, state.prompt_length, state.num_cached_tokens
            )
            for output in self._outputs(index, delta):
                response.accumulate(output)
            yield json.loads(response.to_json())

    def _outputs(self, index: int, delta: OutputDelta) -> Iterator[Any]:
        state = self.states[index]
        # Nobody expects an answer in one token, which is what a router asks of a prefill worker.
        is_cut = delta.finish_reason == "length" and len(state.token_ids) > 1
        if is_cut and self.reasoning_tokens(state) == len(state.token_ids):
            logger.warning(
                "a reply ran out of tokens while thinking, so its answer is empty; raise "
                'max_tokens, or turn thinking off with chat_template_kwargs {"thinking": false}'
            )
        return self._buffers[index].push(state, delta)

    def reasoning_tokens(self, state: RequestState) -> int:
        stage = self.prompt.parsing.thinking_initial_stage
        if stage is None or not stage.starts_in_reasoning():
            return 0
        reply, end = state.token_ids[:], self.served.end_of_thinking
        return reply.index(end) if end in reply else len(reply)


def thinking_options(
    served: ServedModel, body: Conversational, thinking: Thinking | None, effort: str | int | None
) -> dict[str, Any]:
    """`chat_template_kwargs` comes first, then the protocol's own fields, then the server's."""
    switch = thinking.type != "disabled" if thinking else None
    own = TemplateKeywords(thinking=switch, reasoning_effort=effort)
    layers = body.chat_template_kwargs, own, served.template_defaults
    switches: list[Any] = []
    for layer in layers:
        by_effort = layer.reasoning_effort and layer.reasoning_effort != "none"
        switches += layer.thinking, layer.enable_thinking, by_effort  # An effort is a switch too.
    efforts = (layer.reasoning_effort for layer in layers)
    return {
        "thinking": next((on for on in switches if isinstance(on, bool)), True),
        "effort": next((effort for effort in efforts if effort not in (None, "none")), None),
    }


def refuse_files(messages: list[Object]) -> None:
    """Refuse file parts, which the library would silently replace with a few words."""
    for message in messages:
        for part in content if isinstance(content := message.get("content"), list) else ():
            if isinstance(part, dict) and part.get("type") in _FILE_PARTS:
                raise ApiError(400, f"a {part['type']} part is not supported; send text or images")
