"""Reading a request's reply as text, or as a chat's reasoning, answer and tool calls."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple, cast

from flashjax.completion import Completion
from flashjax.engine.core import Engine
from flashjax.engine.output_processor import RequestState
from flashjax.engine.request import Request

if TYPE_CHECKING:
    from flashjax.inputs.chat import ChatPrompt
    from flashjax.inputs.reply_parser import ReplyParser


class Job(NamedTuple):
    request: Request
    chat: "ChatPrompt | None" = None


class Piece(NamedTuple):
    """What a step added to a reply."""

    reasoning: str
    text: str
    completion: Completion | None = None  # In the last piece only.


class Reply:
    """One reader takes its pieces, or waits for its end and takes the completion."""

    def __init__(self, engine: Engine, state: RequestState, chat: "ChatPrompt | None") -> None:
        self.state, self._chat = state, chat
        self._end_think = engine.input_processor.grammars.end_think
        self._parser: ReplyParser | None = None

    def take_piece(self) -> Piece | None:
        if not (delta := self.state.take_delta()) or not (delta.text or delta.finish_reason):
            return None
        completion = self.state.completion() if delta.finish_reason else None
        return (
            self._parsed(delta.text, completion)
            if self._chat
            else Piece("", delta.text, completion)
        )

    def completion(self) -> Completion:
        """In place of all the pieces."""
        whole = self.state.completion()
        return cast(Completion, self._parsed(whole.text, whole).completion) if self._chat else whole

    def _parsed(self, text: str, completion: Completion | None) -> Piece:
        from flashjax.inputs import reply_parser  # Only chats need its large library.

        assert self._chat is not None
        parser = self._parser = self._parser or reply_parser.ReplyParser(self._chat)
        reasoning, answer = parser.push(text, last=completion is not None)
        if completion is None:
            return Piece(reasoning, answer)
        calls = parser.tool_calls() if completion.finish_reason == "stop" else []
        is_thinking = self._chat.starts_in_reasoning and self._end_think not in completion.token_ids
        if is_thinking and (stopped_by := self.state.detokenizer.stopped_by):
            reply_parser.explain_empty_answer("stop", stopped_by)
        completion = dataclasses.replace(
            completion,
            text=parser.answer,
            reasoning=parser.reasoning,
            tool_calls=[call.in_openai_form() for call in calls],
            finish_reason="tool_calls" if calls else completion.finish_reason,
        )
        return Piece(reasoning, answer, completion)
