"""Reading a chat reply, through `deepseek-recipe`'s parser."""

import json
from typing import Any

import deepseek_recipe as recipe

from flashjax.inputs.chat import MODEL_NAME, ChatPrompt

_CALLS_END = "</｜DSML｜ calls>"


class ReplyParser:
    """Splits a reply, as it arrives, into reasoning, the answer and tool calls."""

    def __init__(self, prompt: ChatPrompt) -> None:
        request = prompt.request
        self.reasoning = "" if request.conversation.thinking_mode else None
        self.answer = ""
        self._declared = {tool.name for tool in request.conversation.tools}
        self._calls: list[dict[str, Any]] = []
        self._raw = ""
        generator = recipe.ChatCompletionRequest.chunk_generator(request, "chat", MODEL_NAME)
        self._processor = recipe.StreamProcessor(generator, prompt.parsing)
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
