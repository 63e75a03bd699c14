"""One reply's way through `deepseek-recipe`'s parser, which writes each protocol's events."""

import re
from collections.abc import Iterator
from typing import Any

import deepseek_recipe as recipe

from flashjax.engine.output_processor import OutputDelta, RequestState
from flashjax.inputs.chat import ChatPrompt
from flashjax.inputs.reply_parser import CALLS_END, ReplyCall, ReplyParser, explain_empty_answer
from flashjax.utils.log import logger

_OPENING = "<｜DSML｜"  # The parser takes everything from here on for calls.
_START_OF_OPENING = re.compile(r"(<(｜(D(S(ML?)?)?)?)?)?\Z")


class ReplyStream:
    """Calls are held back until they are complete and checked, and are then in `calls`.

    The library would close a call that was cut off, and a client may run a call as it arrives. It
    also rounds large numbers, so it gets each call with no arguments, and the protocol adds them.
    """

    def __init__(self, prompt: ChatPrompt, generator: Any, end_of_thinking: int | None) -> None:
        self.calls: list[ReplyCall] = []
        self.num_reasoning_tokens = 0
        self._prompt, self._end_of_thinking = prompt, end_of_thinking
        self._processor = recipe.StreamProcessor(generator, prompt.parsing)
        self._is_thinking, self._in_calls = (
            prompt.starts_in_reasoning,
            prompt.parsing.starts_in_tool_calls,
        )
        self._newlines, self._held = 0, ""  # What may turn out to open the calls.

    def push(self, state: RequestState, delta: OutputDelta) -> Iterator[Any]:
        chunks = recipe.InferenceChunk
        self._count_reasoning(state, delta)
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

    def _count_reasoning(self, state: RequestState, delta: OutputDelta) -> None:
        if not self._is_thinking:
            return
        new: list[Any] = state.token_ids[delta.tokens.start : delta.tokens.stop]
        self._is_thinking = self._end_of_thinking not in new
        self.num_reasoning_tokens += (
            len(new) if self._is_thinking else new.index(self._end_of_thinking)
        )
        # Nobody expects an answer in one token, which is what a router asks of a prefill worker.
        stopped_by = state.detokenizer.stopped_by
        if delta.finish_reason and self._is_thinking and (stopped_by or delta.tokens.stop > 1):
            explain_empty_answer(delta.finish_reason, stopped_by)

    def _release(self, text: str) -> str:
        if self._in_calls:
            return ""
        text = self._held + text
        self._in_calls = (cut := text.find(_OPENING)) >= 0
        if not self._in_calls:
            begun = _START_OF_OPENING.search(text, max(len(text) - len(_OPENING), 0))
            assert begun is not None
            cut = begun.start()
        released, self._held = text[:cut].rstrip("\n"), "" if self._in_calls else text[cut:]
        before = "\n" * self._newlines if released else ""
        self._newlines += cut - len(released) - len(before)
        return before + released

    def _rest(self, state: RequestState) -> str:
        if not self._in_calls:
            return "\n" * self._newlines + self._held
        parser = ReplyParser(self._prompt)
        parser.push(state.detokenizer.text, last=True)
        self.calls = parser.tool_calls() if state.finish_reason == "stop" else []
        if not self.calls:
            logger.warning("a reply's tool calls are left out: cut off, undeclared or malformed")
            return ""
        names = (call.tool.name for call in self.calls)
        empty = (f'{_OPENING} invoke name="{name}">\n</｜DSML｜ invoke>\n' for name in names)
        return f"{_OPENING} calls>\n{''.join(empty)}{CALLS_END}"
