"""Chat prompts, through `deepseek-recipe`, DeepSeek's own renderer."""

import dataclasses
import functools
import json
import math
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import deepseek_recipe as recipe
from tokenizers import Tokenizer

from flashjax.errors import FlashjaxError, explaining, is_integer, require
from flashjax.inputs.conversation import normalize
from flashjax.inputs.conversation.arguments import json_text
from flashjax.inputs.conversation.tools import ToolChoice, read_tool_choice
from flashjax.inputs.conversation.types import Conversation, Message, ToolDefinition, list_field
from flashjax.inputs.grammars import Tool, ToolUse
from flashjax.inputs.images import ChatImage
from flashjax.inputs.stand_ins import Marker, StandIns
from flashjax.inputs.tokenizer import IMAGE_TOKEN, MOST_TOKENS_TO_TRUNCATE, encode

_EFFORT = re.compile(r"(?<=Reasoning Effort: )\d+")
# Each name of an effort, and the library's level for it.
_EFFORTS: dict[str, Any] = {
    "none": None,
    **dict.fromkeys(("minimal", "low"), "low"),
    **dict.fromkeys(("medium", "high", "xhigh"), "high"),
    **dict.fromkeys(("ultra", "max"), "max"),
}
_THINK, _END_THINK = "<think>", "</think>"
# The library takes the first spellings of its placeholder for images, so none may be typed.
_PLACEHOLDER = f"<{secrets.token_hex(8)}>"
_ANY_TOOL = ToolChoice()

type Messages = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How to reply."""

    thinking: bool = True
    effort: str | int | None = None
    keeps_reasoning: bool = False  # Past reasoning is shown even with no tools.
    tool_choice: ToolChoice = _ANY_TOOL
    schema: Mapping[str, Any] | None = None  # Shown in the prompt; {} asks for any JSON.
    continues: bool = False  # The last message is the start of the reply.
    add_generation_prompt: bool = True
    is_truncated: bool = False  # Only its end will be kept, so it may be far too long.


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    images: list[ChatImage]  # One for each placeholder in `token_ids`.
    tools: list[ToolDefinition]  # Those that the reply may call.
    tool_use: ToolUse | None
    thinking: bool
    parsing: recipe.ParsingOptions
    begun_answer: str  # What a continued message has said so far.

    @property
    def request(self) -> recipe.ConversationRequest:
        """What the library's writers of replies need to know."""
        conversation = recipe.Conversation(thinking_mode=self.thinking)
        return recipe.ConversationRequest(conversation, recipe.ModelVersion.DeepseekV41Flash)

    @property
    def starts_in_reasoning(self) -> bool:
        stage = self.parsing.thinking_initial_stage
        return stage is not None and stage.starts_in_reasoning()


class ChatTemplate:
    """Owns the library's renderer, and turns messages into token ids. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, image_token_id: int | None, limit: float = math.inf
    ) -> None:
        self._tokenizer, self._image_token_id, self._limit = tokenizer, image_token_id, limit
        special = recipe.SpecialTokens(image=_PLACEHOLDER)
        self._encoding = recipe.DeepseekV41Encoding().with_special_tokens(special)

    def render(
        self,
        messages: Messages,
        thinking: bool = True,
        reasoning_effort: str | int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | None = None,
        *,
        is_truncated: bool = False,
    ) -> ChatPrompt:
        listed = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
        require(listed and messages, "messages", messages, "a list of {'role', 'content'} dicts")
        require(isinstance(thinking, bool), "thinking", thinking, "True or False")
        with explaining("tools is not JSON", "fix it", TypeError, ValueError, RecursionError):
            declared = list_field({"tools": json.loads(json.dumps(tools))}, "tools")
        choice = read_tool_choice(tool_choice)
        options = ChatOptions(
            thinking=thinking,
            effort=reasoning_effort,
            tool_choice=choice,
            schema=schema,
            is_truncated=is_truncated,
        )
        with explaining("the messages are nested too deeply", "flatten them", RecursionError):
            return self.compose(normalize(messages, declared), options)

    def compose(self, conversation: Conversation, options: ChatOptions) -> ChatPrompt:
        """Apply the options to a normalised conversation, then render and tokenize it."""
        check_effort(effort := options.effort)
        thinking, choice = options.thinking and effort != "none", options.tool_choice
        *messages, last = conversation.messages
        continues, answers = options.continues or conversation.asks_to_continue, False
        if continues:
            last, thinks, answers = _continued(last)
            thinking, answers = thinking or thinks, answers or not (thinking or thinks)
        opens_turn = options.add_generation_prompt and not continues
        # With thinking off, the prompt opens the block of calls. With it on, the grammar does.
        opened = choice.required and not thinking and opens_turn
        declared = [] if choice.none else conversation.tools
        allowed = [tool for tool in declared if choice.allows(tool.name)]
        use = _tool_use(allowed, choice, opened)
        shown = allowed if opened and choice.is_named else declared

        writer = _Writer(bool(shown), thinking and options.keeps_reasoning and not shown)
        with explaining("the prompt is not valid Unicode", "pass it as UTF-8", UnicodeError):
            written = recipe.Conversation(
                [*writer.messages(messages if continues else [*messages, last])]
                + ([writer.start_of_reply(last, answers)] if continues else []),
                thinking_mode=thinking,
                tools=list(map(writer.tool, shown)),
                tool_choice="required" if opened else "auto",
                reasoning_effort=_EFFORTS[effort] if isinstance(effort, str) else "high",
                response_format="json_object" if options.schema == {} else "text",
                response_schema=writer.stand_ins.json(json_text(options.schema))
                if options.schema
                else None,
            )
        # The library knows efforts by name only, so a number is put in afterwards.
        number = str(effort) if is_integer(effort) and thinking else None
        limit = max(self._limit, MOST_TOKENS_TO_TRUNCATE if options.is_truncated else 0)
        rendered = self._encoding.render_conversation(written)
        ids = self._encode(rendered, writer.stand_ins, number, limit)

        stages = recipe.ThinkingInitialStage
        stage = stages.ReasoningStart if thinking and opens_turn else None
        if continues:
            stage = stages.ContentContinuation if answers else stages.ReasoningContinuation
        elif not opens_turn:
            del ids[-2:]  # The assistant's marker, and the one for thinking or not.
        # Markup is parsed even with no tools, so that it never reaches an answer.
        parsing = recipe.ParsingOptions(starts_in_tool_calls=opened, thinking_initial_stage=stage)
        begun = last.text if continues else ""
        return ChatPrompt(ids, writer.images, allowed, use, thinking, parsing, begun)

    def _encode(
        self, rendered: recipe.RenderedPrompt, stand_ins: StandIns, effort: str | None, limit: float
    ) -> list[int]:
        """Only the template's own markers become special tokens; typed ones stay text."""
        prompt, done = rendered.prompt, 0
        ids: list[int] = []
        for start, end in [*rendered.special_ranges, (len(prompt), len(prompt))]:
            text, marker, done = prompt[done:start], prompt[start:end], end
            if text and effort:
                text, effort = _EFFORT.sub(effort, text, count=1), None
            for each in *stand_ins.resolve(text), Marker(marker):
                if isinstance(each, str):
                    ids += encode(self._plain, each, limit=limit - len(ids))
                elif each.text:
                    ids[len(ids) - each.replaces_last :] = [self._token_for(each.text)]
        return ids

    def _token_for(self, marker: str) -> int:
        is_image = marker == _PLACEHOLDER
        token = self._image_token_id if is_image else self._tokenizer.token_to_id(marker)
        if token is None:
            raise FlashjaxError(
                f"the tokenizer has no chat token {IMAGE_TOKEN if is_image else marker}; "
                "use plain generation, or the model's own tokenizer.json"
            )
        return token

    @functools.cached_property
    def _plain(self) -> Tokenizer:
        """The tokenizer without its added vocabulary."""
        plain = Tokenizer(self._tokenizer.model)
        plain.normalizer = self._tokenizer.normalizer
        plain.pre_tokenizer = self._tokenizer.pre_tokenizer
        return plain


class _Writer:
    """Makes the library's messages and tools for one prompt, and collects its images."""

    def __init__(self, shows_tools: bool, restores_reasoning: bool) -> None:
        self.stand_ins, self.images = StandIns(), list[ChatImage]()
        self._shows_tools, self._restores_reasoning = shows_tools, restores_reasoning

    def tool(self, tool: ToolDefinition) -> recipe.ToolDefinition:
        parameters = self.stand_ins.json(json_text(tool.parameters))
        return recipe.ToolDefinition(tool.name, tool.description, parameters, None, tool.deferred)

    def messages(self, messages: Sequence[Message]) -> Iterator[recipe.Message]:
        for message in messages:
            if message.role == "assistant":
                yield self._past_reply(message)
                continue
            images = [part for part in message.parts if isinstance(part, ChatImage)]
            self.images += images
            text = "\n\n".join(p if isinstance(p, str) else _PLACEHOLDER for p in message.parts)
            sources = [recipe.UrlImageSource("")] * len(images)
            if message.role == "user":
                yield recipe.UserMessage(text, sources, image_token=_PLACEHOLDER)
            elif message.role == "tool":
                yield recipe.ToolMessage(text, None, sources, image_token=_PLACEHOLDER)
            elif message.role == "latest_reminder":
                yield recipe.LatestReminderMessage(text)
            elif text or self._shows_tools or not message.tools:
                tools = list(map(self.tool, message.tools if self._shows_tools else ()))
                yield recipe.SystemMessage(text, sources, tools, image_token=_PLACEHOLDER)

    def start_of_reply(self, message: Message, answers: bool) -> recipe.Message:
        text = message.text or (self.stand_ins.text("") if answers else "")
        return recipe.AssistantMessage(text, message.reasoning, prefix=True)

    def _past_reply(self, message: Message) -> recipe.Message:
        text, calls = message.text, []
        if self._restores_reasoning:
            start, end = map(self.stand_ins.text, (Marker(_THINK, True), Marker(_END_THINK)))
            text = start + message.reasoning + end + text
        for call in message.calls:
            values = {
                name: value if isinstance(value, str) else self.stand_ins.json(value)
                for name, value in call.arguments.items()
            }
            calls.append(recipe.ToolCall("", call.name, json.dumps(values, ensure_ascii=False)))
        return recipe.AssistantMessage(text, message.reasoning, calls)


def check_effort(effort: Any) -> None:
    holds = 1 <= effort <= 100 if is_integer(effort) else effort in (None, *_EFFORTS)
    require(holds, "reasoning_effort", effort, "low, high, max or a number from 1 to 100")


def _continued(message: Message) -> tuple[Message, bool, bool]:
    """The start of a reply, whether its text opens with `<think>`, and whether it is answering."""
    if message.role != "assistant":
        raise FlashjaxError("only an assistant's message with no tool calls can be continued")
    if not (text := message.text.lstrip()).startswith(_THINK):
        return message, False, bool(message.text)
    thought, closed, answer = text.removeprefix(_THINK).partition(_END_THINK)
    return Message("assistant", [answer], [*message.thoughts, thought]), True, bool(closed)


def _tool_use(allowed: list[ToolDefinition], choice: ToolChoice, opened: bool) -> ToolUse | None:
    if choice.required and not allowed:
        named = ", ".join(choice.names or ())
        wanted = "one of the client's own tools" if named else "auto or none, with no tools"
        require(False, "tool_choice", named or "required", wanted)
    tools = [Tool(tool.name, tool.parameters, tool.strict) for tool in allowed]
    return ToolUse(tools, choice.required, opened, choice.single) if tools else None
