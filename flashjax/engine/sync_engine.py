"""Running requests by stepping the engine on the caller's thread, as `LLM` and the commands do."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from flashjax.completion import Completion
from flashjax.engine.core import Engine
from flashjax.engine.interrupts import routing_signals
from flashjax.engine.output_processor import RequestState
from flashjax.engine.request import Request
from flashjax.utils.log import progress

if TYPE_CHECKING:
    from flashjax.inputs.chat import ChatPrompt


class Piece(NamedTuple):
    """What a step added to a reply."""

    reasoning: str
    text: str
    completion: Completion | None = None  # In the last piece only.
    stopped_by: str | None = None


@contextlib.contextmanager
def running(engine: Engine, requests: Sequence[Request]) -> Iterator[list[RequestState]]:
    """However the block ends, Ctrl-C included, the requests leave the engine."""
    try:
        yield engine.add_requests(requests)
    finally:
        engine.abort(request.id for request in requests)


def run_requests(engine: Engine, requests: Sequence[Request]) -> list[RequestState]:
    with (
        routing_signals(),
        running(engine, requests) as states,
        progress("Generating", len(states)) as advance,
    ):
        uncounted = {state.id for state in states}
        for state in states:
            while not state.finish_reason:
                ended = [o.id for step in engine.step() for o in step.others if o.finish_reason]
                if ended:
                    advance(len(uncounted.intersection(ended)))
                    uncounted.difference_update(ended)
        advance(len(uncounted))  # Those that ended in another thread's steps.
    return states


def stream_text(engine: Engine, request: Request) -> Generator[Piece]:
    """Closing the generator aborts the request."""
    with running(engine, [request]) as (state,):
        while not (delta := state.take_delta()) or not delta.finish_reason:
            if delta and delta.text:
                yield Piece("", delta.text)
            engine.step()
    yield Piece("", delta.text, state.completion(), state.detokenizer.stopped_by)


def stream_chat(engine: Engine, request: Request, prompt: "ChatPrompt") -> Generator[Piece]:
    """As `stream_text`, with the reasoning and the tool calls parsed out."""
    from flashjax.inputs import reply_parser  # Only chats need its large library.

    parser, end = reply_parser.ReplyParser(prompt), engine.input_processor.grammars.end_think
    with contextlib.closing(stream_text(engine, request)) as pieces:
        for _, text, completion, stopped_by in pieces:
            reasoning, answer = parser.push(text, last=completion is not None)
            if completion is not None:
                calls = parser.tool_calls() if completion.finish_reason == "stop" else []
                if stopped_by and prompt.starts_in_reasoning and end not in completion.token_ids:
                    reply_parser.explain_empty_answer("stop", stopped_by)
                completion = dataclasses.replace(
                    completion,
                    text=parser.answer,
                    reasoning=parser.reasoning,
                    tool_calls=[call.in_openai_form() for call in calls],
                    finish_reason="tool_calls" if calls else completion.finish_reason,
                )
            yield Piece(reasoning, answer, completion)
