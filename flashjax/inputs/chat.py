"""Chat prompts, through `deepseek-recipe`, DeepSeek's own renderer."""

import copy
import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import deepseek_recipe as recipe
from deepseek_recipe import ToolDefinition
from PIL import Image
from tokenizers import Tokenizer

from flashjax.errors import FlashjaxError, explaining, is_integer, require
from flashjax.inputs.grammars import Tool, ToolUse
from flashjax.inputs.images import ImageSource
from flashjax.inputs.sandbox import guarded
from flashjax.inputs.tokenizer import IMAGE_TOKEN, check_unicode, encode

MODEL_NAME = "DeepSeek-V4.1-Flash"
_EFFORT = re.compile(r"(?<=Reasoning Effort: )\d+")
# Each name of an effort, and the library's level for it.
_EFFORTS: dict[str, Any] = {
    "none": None,
    **dict.fromkeys(("minimal", "low"), "low"),
    **dict.fromkeys(("medium", "high", "xhigh"), "high"),
    **dict.fromkeys(("ultra", "max"), "max"),
}
_IMAGE_PARTS = ("image_url", "image", "image_pil")
_IMAGE_URL = "data:image/png;base64,"

type Messages = Sequence[Mapping[str, Any]]
type _ImageLoader = Callable[[Any], ImageSource]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How to reply. The library refuses or ignores some of this, so it is applied afterwards."""

    thinking: bool = True
    effort: str | int | None = None
    call_required: bool = False
    named_tool: str | None = None
    single_call: bool = False
    strict_tools: Collection[str] = ()
    schema: Mapping[str, Any] | None = None  # Shown in the prompt; {} asks for any JSON.
    continues: bool = False  # The last message is the start of the reply.

    def allows(self, tool_name: str) -> bool:
        return self.named_tool in (None, tool_name)


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    request: recipe.ConversationRequest
    parsing: recipe.ParsingOptions
    images: list[ImageSource]  # One for each placeholder in `token_ids`.
    tool_use: ToolUse | None


class ChatTemplate:
    """Owns the library's renderer, and turns messages into token ids. Any thread may call it."""

    def __init__(
        self, tokenizer: Tokenizer, image_token_id: int | None, limit: float = math.inf
    ) -> None:
        self._tokenizer, self._image_token_id, self._limit = tokenizer, image_token_id, limit
        special = recipe.SpecialTokens(image=IMAGE_TOKEN)
        self.options = recipe.ConversionOptions().with_special_tokens(special)
        self._encoding = recipe.DeepseekV41Encoding().with_special_tokens(special)

    def render(
        self,
        messages: Messages,
        thinking: bool = True,
        reasoning_effort: str | int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        listed = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
        require(listed and messages, "messages", messages, "a list of {'role', 'content'} dicts")
        require(isinstance(thinking, bool), "thinking", thinking, "True or False")
        required, named = read_tool_choice(tool_choice)
        images: list[ImageSource] = []
        listed_messages = [_with_numbered_images(in_recipe_form(m), images) for m in messages]
        loose, strict = tools_in_recipe_form(None if tool_choice == "none" else tools or None)
        body = {"messages": listed_messages, "tools": loose}
        conversation = self.convert(recipe.ChatCompletionRequest, body).conversation
        options = ChatOptions(
            thinking=thinking,
            effort=reasoning_effort,
            call_required=required,
            named_tool=named,
            strict_tools=strict,
            schema=schema,
        )
        return self.compose(conversation, options, lambda source: images[int(source.data_url[-8:])])

    def convert(self, protocol: Any, body: Mapping[str, Any]) -> recipe.ConversationRequest:
        """Convert a request's messages and tools, with one of the library's protocol classes."""
        form = "Anthropic" if protocol is recipe.MessagesRequest else "OpenAI"
        failures = recipe.ConversionError, TypeError, ValueError, RecursionError
        with explaining("cannot render the chat", f"give it in {form}'s form", *failures):
            check_unicode(text := json.dumps({**body, "model": MODEL_NAME}, ensure_ascii=False))
            if '"parameters"' not in text and '"input_schema"' not in text:
                return protocol(text).convert(self.options)
            # The library compiles each tool's schema, to validate it.
            return guarded(protocol.__name__, text, lambda: protocol(text).convert(self.options))

    def compose(
        self, given: recipe.Conversation, options: ChatOptions, image_of: _ImageLoader
    ) -> ChatPrompt:
        """Apply the options to a converted conversation, then render and tokenize it."""
        check_effort(effort := options.effort)
        thinking, messages = options.thinking and effort != "none", _messages(given, options)
        # With thinking off, the prompt opens the block of calls. With it on, the grammar does.
        opened = options.call_required and not thinking and not messages[-1].prefix
        use = _tool_use(given.tools, options, opened)
        with explaining("cannot render the schema", "fix it", ValueError, OverflowError, TypeError):
            conversation = recipe.Conversation(
                messages,
                thinking_mode=thinking,
                tools=[t for t in given.tools if not opened or options.allows(t.name)],
                tool_choice="required" if opened else given.tool_choice,
                reasoning_effort=_EFFORTS[effort] if isinstance(effort, str) else "high",
                response_format="json_object" if options.schema == {} else "text",
                response_schema=options.schema or None,
            )
        rendered = self._encoding.render_conversation(conversation)
        stages = recipe.ThinkingInitialStage
        stage = stages.ReasoningStart
        if messages[-1].prefix:
            answering = messages[-1].content or not thinking
            stage = stages.ContentContinuation if answering else stages.ReasoningContinuation
        # Markup is parsed even with no tools, so that it never reaches an answer.
        parsing = recipe.ParsingOptions(
            starts_in_tool_calls=opened,
            thinking_initial_stage=stage if thinking or messages[-1].prefix else None,
        )
        # The library knows efforts by name only, so a number is put in afterwards.
        ids = self._encode(rendered, str(effort) if is_integer(effort) and thinking else None)
        request = recipe.ConversationRequest(conversation, recipe.ModelVersion.DeepseekV41Flash)
        return ChatPrompt(ids, request, parsing, list(map(image_of, rendered.image_sources)), use)

    def _encode(self, rendered: recipe.RenderedPrompt, effort: str | None) -> list[int]:
        """Only the template's own markers become special tokens; typed ones stay text."""
        prompt, done = rendered.prompt, 0
        ids: list[int] = []
        for start, end in [*rendered.special_ranges, (len(prompt), len(prompt))]:
            text, marker, done = prompt[done:start], prompt[start:end], end
            if text and effort:
                text, effort = _EFFORT.sub(effort, text, count=1), None
            ids += encode(self._plain, text, limit=self._limit - len(ids))
            if marker:
                is_image = marker == IMAGE_TOKEN
                token = self._image_token_id if is_image else self._tokenizer.token_to_id(marker)
                if token is None:
                    raise FlashjaxError(
                        f"the tokenizer has no chat token {marker}; "
                        "use plain generation, or the model's own tokenizer.json"
                    )
                ids.append(token)
        return ids

    @functools.cached_property
    def _plain(self) -> Tokenizer:
        """The tokenizer without its added vocabulary."""
        plain = Tokenizer(self._tokenizer.model)
        plain.normalizer = self._tokenizer.normalizer
        plain.pre_tokenizer = self._tokenizer.pre_tokenizer
        return plain


def check_effort(effort: Any) -> None:
    holds = 1 <= effort <= 100 if is_integer(effort) else effort in (None, *_EFFORTS)
    require(holds, "reasoning_effort", effort, "low, high, max or a number from 1 to 100")


def read_tool_choice(choice: Any) -> tuple[bool, str | None]:
    """Whether OpenAI's `tool_choice` requires a call, and of which tool."""
    if choice in (None, "auto", "none", "required"):
        return choice == "required", None
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    require(isinstance(name, str), "tool_choice", choice, "auto, none, required or a named tool")
    namespace = choice.get("namespace")
    return True, f"{namespace}::{name}" if namespace else name


def _tool_use(tools: list[ToolDefinition], options: ChatOptions, opened: bool) -> ToolUse | None:
    named = (tool for tool in tools if options.allows(tool.name))
    allowed = [Tool(t.name, t.parameters, t.name in options.strict_tools) for t in named]
    wanted = "one of the tools" if tools else "auto or none, with no tools"
    choice = options.named_tool or "required"
    require(allowed or not options.call_required, "tool_choice", choice, wanted)
    return ToolUse(allowed, options.call_required, opened, options.single_call) if allowed else None


def _messages(conversation: recipe.Conversation, options: ChatOptions) -> list[recipe.Message]:
    require(conversation.messages, "the conversation", [], "at least one message long")
    *earlier, last = conversation.messages
    if not options.continues:
        return [*earlier, last]
    if last.role != "assistant" or last.tool_calls:
        raise FlashjaxError("only an assistant's message with no tool calls can be continued")
    return [*earlier, recipe.AssistantMessage(last.content, last.reasoning_content, prefix=True)]


def in_recipe_form(message: Mapping[str, Any]) -> dict[str, Any]:
    """Accept the spellings that OpenAI and vLLM have and DeepSeek's API lacks."""
    message = dict(message)
    if message.get("role") == "developer":
        message["role"] = "system"
    if (reasoning := message.pop("reasoning", None)) and not message.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if message.get("role") == "assistant" and not message.get("tool_calls"):
        message |= {"tool_calls": None, "content": message.get("content") or ""}
    return message


def tools_in_recipe_form(tools: Any, namespace: str = "") -> tuple[Any, list[str]]:
    """The tools without `strict`, and the names of those that had it.

    The library would rewrite a strict tool's schema, and lose its `$defs` and bounds.
    """
    if not isinstance(tools, list | tuple):
        return tools, []
    loose, strict = [], []
    for tool in copy.deepcopy(list(tools)):
        loose.append(tool)
        if isinstance(tool, dict) and isinstance(function := tool.get("function", tool), dict):
            name = f"{namespace}{function.get('name')}"
            strict += [name] if function.pop("strict", None) is True else []
            if function.get("parameters") == {}:
                function["parameters"] = {"type": "object", "properties": {}}
            if tool.get("type") == "namespace":
                tool["tools"], inner = tools_in_recipe_form(tool.get("tools"), f"{name}::")
                strict += inner
    return loose, strict


def _with_numbered_images(message: dict[str, Any], images: list[ImageSource]) -> dict[str, Any]:
    if isinstance(content := message.get("content"), list | tuple):
        message["content"] = [_part_in_recipe_form(part, images) for part in content]
    return message


def _part_in_recipe_form(part: Any, images: list[ImageSource]) -> Any:
    """An image goes to `images`, and the library is given its number in place of a URL."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Mapping):
        if (kind := part.get("type")) == "text":
            return part
        wanted = "text, image or image_url"
        require(kind in _IMAGE_PARTS, "the type of a content part", kind, wanted)
        part = part.get(kind)
        part = part.get("url") if isinstance(part, Mapping) else part
    is_image = isinstance(part, str | os.PathLike | bytes | Image.Image)
    require(is_image, "an image in the chat", part, "a path, a data URL, bytes or a Pillow image")
    images.append(part)
    return {"type": "image_url", "image_url": {"url": f"{_IMAGE_URL}{len(images) - 1:08}"}}
