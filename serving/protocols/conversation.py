"""What the three chat protocols share: making the prompt, and parsing each reply."""

import abc
import dataclasses
import json
from collections.abc import Iterator
from typing import Any, ClassVar

import deepseek_recipe as recipe

from flashjax.engine.request import Request
from flashjax.inputs.chat import ChatOptions, ChatPrompt
from flashjax.inputs.conversation.tools import read_tool_choice
from flashjax.inputs.conversation.types import Conversation
from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.protocols.base import RequestHandler
from serving.protocols.media import Media
from serving.protocols.reply_stream import ReplyStream
from serving.protocols.sampling import checked, sampling_params, schema_of
from serving.protocols.schemas import Conversational, Format, Object
from serving.protocols.served_model import ServedModel
from serving.protocols.thinking import thinking_budget, thinking_options


class ConversationHandler(RequestHandler):
    """The base of the chat protocols."""

    # `deepseek-recipe`'s classes for the protocol, which write its replies.
    RecipeRequest: ClassVar[Any]
    RecipeResponse: ClassVar[Any]
    body: Conversational

    @classmethod
    @abc.abstractmethod
    def read(cls, served: ServedModel, body: Any) -> tuple[Conversation, ChatOptions]: ...

    @classmethod
    def render(cls, served: ServedModel, body: Any) -> ChatPrompt:
        return served.template.compose(*cls.read(served, body))

    def process(
        self, prompt: ChatPrompt, format: Format | None, max_tokens: int | None, **others: Any
    ) -> list[Request]:
        """The engine's requests. `others` are the parameters that only this protocol has."""
        served, budget = self.served, thinking_budget(self.body)
        if prompt.tool_use and prompt.tool_use.required:  # There will be no text to format.
            format = None
        params = sampling_params(
            served, self.body, format, max_tokens, thinking_budget=budget, **others
        )
        _check_continuation(prompt, params)
        images = Media(served.settings).load(prompt.images)
        requests = served.inputs.process(prompt.token_ids, params, images, prompt.tool_use)
        if max_tokens == 0:  # Or the empty reply would have an empty thought.
            prompt = dataclasses.replace(prompt, thinking=False, parsing=recipe.ParsingOptions())
        self.replies = [
            ReplyStream(prompt, self._generator(prompt), served.end_of_thinking) for _ in requests
        ]
        return checked(requests, max_tokens)

    def chunks(self) -> Iterator[tuple[int, Object]]:
        """The library's stream events for all new output, each with the index of its choice."""
        for index, delta in self.deltas():
            for output in self.replies[index].push(self.states[index], delta):
                yield index, json.loads(output.to_json())

    def responses(self) -> Iterator[Object]:
        """The library's complete response for each finished choice."""
        for index, delta in self.deltas():
            state = self.states[index]
            response = self.RecipeResponse(
                self.id, self.model, self.created, state.prompt_length, state.num_cached_tokens
            )
            for output in self.replies[index].push(state, delta):
                response.accumulate(output)
            yield json.loads(response.to_json())

    def _generator(self, prompt: ChatPrompt) -> Any:
        return self.RecipeRequest.chunk_generator(prompt.request, self.id, self.model)


def chat_options(
    served: ServedModel,
    body: Conversational,
    format: Format | None,
    effort: str | int | None = None,
    continues: bool = False,
) -> ChatOptions:
    choice = read_tool_choice(body.model_dump(include={"tool_choice"})["tool_choice"])
    return ChatOptions(
        **thinking_options(body, effort, served.template_defaults),
        tool_choice=choice._replace(single=choice.single or not body.parallel_tool_calls),
        schema=schema_of(format),
        continues=continues or body.continue_final_message,
        add_generation_prompt=body.add_generation_prompt,
        is_truncated=body.truncate_prompt_tokens is not None,
    )


def _check_continuation(prompt: ChatPrompt, params: SamplingParams) -> None:
    use = prompt.tool_use
    rules = params.json_schema, params.regex, params.choices, (use and use.required) or None
    if prompt.begun_answer and any(rule is not None for rule in rules):
        raise ApiError(400, "a reply that is continued cannot be held to a format; drop one")
