"""Chat prompts and replies, through `deepseek-recipe`, DeepSeek's own renderer and parser."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import deepseek_recipe as recipe
from PIL import Image
from tokenizers import Tokenizer

from flashjax.errors import FlashjaxError, first_line, is_integer, require
from flashjax.inputs.grammars import Tool, ToolUse
from flashjax.inputs.images import ImageSource
from flashjax.inputs.tokenizer import IMAGE_TOKEN, check_unicode

_MODEL_NAME = "DeepSeek-V4.1-Flash"
_EFFORT = re.compile(r"(?<=Reasoning Effort: )\d+")
_EFFORT_NAMES = ("none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max")
_IMAGE_PARTS = ("image_url", "image", "image_pil")
_IMAGE_URL = "data:image/png;base64,"
_CALLS_END = "</｜DSML｜ calls>"

type Messages = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    request: recipe.ConversationRequest
    images: list[ImageSource]  # One for each placeholder in `token_ids`.
    tool_use: ToolUse | None

    def reply_parser(self) -> "ReplyParser":
        return ReplyParser(self.request)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, image_token_id: int | None) -> None:
        self._tokenizer, self._image_token_id = tokenizer, image_token_id
        special = recipe.SpecialTokens(image=IMAGE_TOKEN)
        self._options = recipe.ConversionOptions().with_special_tokens(special)
        self._encoding = recipe.DeepseekV41Encoding().with_special_tokens(special)

    def render(
        self,
        messages: Messages,
        thinking: bool = True,
        reasoning_effort: str | int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        listed = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
        require(listed and messages, "messages", messages, "a list of {'role', 'content'} dicts")
        require(isinstance(thinking, bool), "thinking", thinking, "True or False")
        check_effort(effort := reasoning_effort)
        numeric = is_integer(effort)
        thinking = thinking and effort != "none"
        required = tool_choice not in (None, "auto", "none")
        require(tools or not required, "tool_choice", tool_choice, "auto or none, with no tools")
        images: list[ImageSource] = []
        body: dict[str, Any] = {
            "model": _MODEL_NAME,
            "messages": [_in_recipe_form(message, images) for message in messages],
            "thinking": {"type": "enabled" if thinking else "disabled"},
            "reasoning_effort": "high" if numeric else effort,
            "tools": tools or None,
            "tool_choice": tool_choice,
        }
        # The library takes a required call only with thinking off, as it opens the block of calls
        # in the prompt. With thinking on, it only checks the choice; the grammar opens it.
        if required and thinking:
            self._convert(body | {"thinking": {"type": "disabled"}, "reasoning_effort": None})
            body["tool_choice"] = "auto"
        request = self._convert(body)
        conversation, use = request.conversation, None
        if request.parsing_options.parse_tool_calls and conversation.tools:
            named = tool_choice["function"]["name"] if isinstance(tool_choice, Mapping) else None
            use = ToolUse(
                [
                    Tool(t.name, t.parameters, bool(t.strict))
                    for t in conversation.tools
                    if named in (None, t.name)
                ],
                required,
                opened=request.parsing_options.starts_in_tool_calls,
            )
        rendered = self._encoding.render_conversation(conversation)
        shown = [images[int((source.data_url or "")[-8:])] for source in rendered.image_sources]
        # The library knows efforts by name only, so a number is put in afterwards.
        number = str(effort) if numeric and thinking else None
        return ChatPrompt(self._encode(rendered, number), request, shown, use)

    def _convert(self, body: dict[str, Any]) -> recipe.ConversationRequest:
        try:
            check_unicode(text := json.dumps(body, ensure_ascii=False))
            return recipe.ChatCompletionRequest(text).convert(self._options)
        except FlashjaxError:
            raise
        except (recipe.ConversionError, TypeError, ValueError, RecursionError) as error:
            raise FlashjaxError(
                f"cannot render the chat ({first_line(error)}); give it in OpenAI's form"
            ) from error

    def _encode(self, rendered: recipe.RenderedPrompt, effort: str | None) -> list[int]:
        """Only the template's own markers become special tokens; typed ones stay text."""
        prompt, ids, done = rendered.prompt, [], 0
        for start, end in [*rendered.special_ranges, (len(prompt), len(prompt))]:
            text, marker, done = prompt[done:start], prompt[start:end], end
            if text and effort:
                text, effort = _EFFORT.sub(effort, text, count=1), None
            ids += self._plain.encode(text, add_special_tokens=False).ids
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
    holds = 1 <= effort <= 100 if is_integer(effort) else effort in (None, *_EFFORT_NAMES)
    require(holds, "reasoning_effort", effort, "low, high, max or a number from 1 to 100")


def _in_recipe_form(message: Mapping[str, Any], images: list[ImageSource]) -> dict[str, Any]:
    """Accept the spellings that OpenAI and vLLM have and DeepSeek's API lacks."""
    message = dict(message)
    if message.get("role") == "developer":
        message["role"] = "system"
    if (reasoning := message.pop("reasoning", None)) and not message.get("reasoning_content"):
        message["reasoning_content"] = reasoning
    if isinstance(content := message.get("content"), list | tuple):
        message["content"] = [_part_in_recipe_form(part, images) for part in content]
    return message


def _part_in_recipe_form(part: Any, images: list[ImageSource]) -> Any:
    """An image goes to `images`, and the library is given its number in place of a URL."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Mapping):
        if part.get("type") == "text":
            return part
        kind = part.get("type")
        require(
            kind in _IMAGE_PARTS, "the type of a content part", kind, "text, image or image_url"
        )
        part = part.get(part["type"])
        part = part.get("url") if isinstance(part, Mapping) else part
    is_image = isinstance(part, str | os.PathLike | bytes | Image.Image)
    require(is_image, "an image in the chat", part, "a path, a data URL, bytes or a Pillow image")
    images.append(part)
    return {"type": "image_url", "image_url": {"url": f"{_IMAGE_URL}{len(images) - 1:08}"}}


class ReplyParser:
    """Splits a reply, as it arrives, into reasoning, the answer and tool calls."""

    def __init__(self, request: recipe.ConversationRequest) -> None:
        self.reasoning = "" if request.conversation.thinking_mode else None
        self.answer = ""
        self._declared = {tool.name for tool in request.conversation.tools}
        self._calls: list[dict[str, Any]] = []
        self._raw = ""
        generator = recipe.ChatCompletionRequest.chunk_generator(request, "chat", _MODEL_NAME)
        self._processor = recipe.StreamProcessor(generator, request.parsing_options)
        self._processor.push(recipe.InferenceChunk.ready())

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """What this much more of the reply adds to the reasoning and to the answer."""
        self._raw += text
        reasoned, answered = len(self.reasoning or ""), len(self.answer)
        self._take(recipe.InferenceChunk.text(text))
        if last:
            self._take(recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop))
        return (self.reasoning or "")[reasoned:], self.answer[answered:]

    def tool_calls(self) -> list[dict[str, Any]]:
        """The finished reply's calls, or none if any is cut off, undeclared or not JSON."""
        # The library closes a call that was cut off, which could make it a different command.
        closed = _CALLS_END in self._raw[max(self._raw.rfind("<｜DSML｜"), 0) :]
        return self._calls if closed and all(map(self._is_sound, self._calls)) else []

    def _take(self, chunk: recipe.InferenceChunk) -> None:
        for output in self._processor.push(chunk):
            delta = json.loads(output.to_json())["choices"][0]["delta"]
            self.answer += delta.get("content") or ""
            if self.reasoning is not None:
                self.reasoning += delta.get("reasoning_content") or ""
            for call in delta.get("tool_calls") or ():
                index = call.pop("index")
                if index == len(self._calls):
                    self._calls.append(call)
                else:
                    self._calls[index]["function"]["arguments"] += call["function"]["arguments"]

    def _is_sound(self, call: dict[str, Any]) -> bool:
        try:
            arguments = json.loads(call["function"]["arguments"])
        except ValueError:
            return False
        return call["function"]["name"] in self._declared and isinstance(arguments, dict)
