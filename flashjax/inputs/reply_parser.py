"""Reading a chat reply, through `deepseek-recipe`'s parser."""

import json
from typing import Any, NamedTuple

import deepseek_recipe as recipe

from flashjax.inputs.chat import ChatPrompt
from flashjax.inputs.conversation.tools import MODEL_NAME
from flashjax.inputs.conversation.types import ToolDefinition
from flashjax.inputs.json_text import load_json
from flashjax.inputs.tool_arguments import unwrapped
from flashjax.utils.log import logger

CALLS_END = "</｜DSML｜ calls>"


class ReplyCall(NamedTuple):
    """A call that is whole, and names a tool that the reply may call."""

    id: str
    tool: ToolDefinition
    arguments: str  # A JSON object.

    @property
    def input(self) -> str:
        """What a custom tool gets."""
        text = json.loads(self.arguments).get("input")
        return text if isinstance(text, str) else self.arguments

    def in_openai_form(self) -> dict[str, Any]:
        if self.tool.kind == "custom":
            kind, payload = "custom", {"input": self.input}
        else:
            kind, payload = "function", {"arguments": self.arguments}
        return {"id": self.id, "type": kind, kind: {"name": self.tool.name, **payload}}


class ReplyParser:
    """Splits a reply, as it arrives, into reasoning, the answer and tool calls."""

    def __init__(self, prompt: ChatPrompt) -> None:
        self._thinking = prompt.thinking
        self._raw, self._reasoning, self._answer = list[str](), list[str](), list[str]()
        self._tools = prompt.tools
        self._calls: list[tuple[str, str, list[str]]] = []  # Each one's id, name and arguments.
        generator = recipe.ChatCompletionRequest.chunk_generator(prompt.request, "chat", MODEL_NAME)
        self._processor = recipe.StreamProcessor(generator, prompt.parsing)
        self._processor.push(recipe.InferenceChunk.ready())

    @property
    def reasoning(self) -> str | None:
        return "".join(self._reasoning) if self._thinking else None

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """What this much more of the reply adds to the reasoning and to the answer."""
        self._raw.append(text)
        known = len(self._answer)
        self._take(recipe.InferenceChunk.text(text))
        if last:
            self._take(recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop))
        return "".join(self._reasoning[known:]), "".join(self._answer[known:])

    def tool_calls(self) -> list[ReplyCall]:
        """The finished reply's calls, or none if any is cut off, undeclared or not JSON."""
        # The library closes a call that was cut off, which could make it a different command.
        raw = "".join(self._raw)
        if CALLS_END not in raw[max(raw.rfind("<｜DSML｜"), 0) :]:
            return []
        calls = [self._checked(id, name, "".join(pieces)) for id, name, pieces in self._calls]
        return [call for call in calls if call] if all(calls) else []

    def _take(self, chunk: recipe.InferenceChunk) -> None:
        for output in self._processor.push(chunk):
            delta = json.loads(output.to_json())["choices"][0]["delta"]
            self._answer.append(delta.get("content") or "")
            self._reasoning.append(delta.get("reasoning_content") or "")
            for call in delta.get("tool_calls") or ():
                if call["index"] == len(self._calls):
                    self._calls.append((call["id"], call["function"]["name"], []))
                self._calls[call["index"]][2].append(call["function"]["arguments"])

    def _checked(self, id: str, name: str, text: str) -> ReplyCall | None:
        try:
            arguments = load_json(text)
        except ValueError:
            return None
        named = [tool for tool in self._tools if tool.name == name]
        if not named or not isinstance(arguments, dict):
            return None
        inner = unwrapped(arguments, named[0].parameters) if len(named) == 1 else None
        return ReplyCall(
            id, named[-1], text if inner is None else json.dumps(inner, ensure_ascii=False)
        )


def explain_empty_answer(finish_reason: str | None, stopped_by: str | None) -> None:
    """Log why a reply ended while the model was still thinking."""
    if stopped_by:
        logger.warning(
            "a stop string ended a reply while the model was thinking, so its answer is empty; "
            "set stop_in_reasoning to false, or turn thinking off"
        )
    elif finish_reason == "length":
        logger.warning(
            "a reply ran out of tokens while thinking, so its answer is empty; raise "
            'max_tokens, or turn thinking off with chat_template_kwargs {"thinking": false}'
        )
