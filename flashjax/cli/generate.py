"""`flashjax generate` and `flashjax chat`. Only answers go to standard output."""

import contextlib
import dataclasses
import io
import json
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, TextIO

from flashjax.cli import flags
from flashjax.completion import Completion
from flashjax.errors import FlashjaxError, PromptTooLong, require
from flashjax.options import DEMO
from flashjax.sampling_params import SamplingParams
from flashjax.utils.log import logger

if TYPE_CHECKING:
    from flashjax.engine.replies import Piece


def generate(
    *prompts: str,
    model: flags.Model = DEMO,
    as_json: flags.AsJson = False,
    params: flags.SamplingFlags = flags.DEFAULT_PARAMS,
    options: flags.EngineFlags = flags.DEFAULT_OPTIONS,
) -> None:
    """Continue texts as they are, with no chat template.

    Args:
        prompts: The texts, which run as one batch. With none, standard input is the text.
        as_json: Print all of each completion's fields, as a line of JSON.
    """
    if not prompts and not sys.stdin.isatty():
        prompts = (_standard_input().read(),)
    if not (prompts and all(prompts)):
        raise FlashjaxError(
            "the prompt is empty; give some text as an argument or on standard input"
        )
    if not as_json:
        _refuse_logprobs(params)
    from flashjax.engine.core import Engine
    from flashjax.engine.replies import Job
    from flashjax.engine.sync_engine import run_requests, stream_reply

    requests: list[Any] = []

    def process(inputs: Any) -> None:
        for text in prompts:
            requests.extend(inputs.process(text, params, name="a prompt"))

    with contextlib.closing(Engine.from_options(model, options, process)) as engine:
        if len(requests) == 1 and not as_json:
            for piece in stream_reply(engine, Job(requests[0])):
                print(piece.text, end="", flush=True)
            print()
            return
        for completion in (state.completion() for state in run_requests(engine, requests)):
            fields = json.dumps(
                dataclasses.asdict(completion),
                ensure_ascii=False,
                default=lambda array: array.tolist(),
            )
            print(fields if as_json else completion.text)


def chat(
    message: str | None = None,
    /,
    *,
    model: flags.Model = DEMO,
    image: tuple[str, ...] = (),
    system: str | None = None,
    thinking: bool = True,
    reasoning_effort: str | None = None,
    params: flags.SamplingFlags = flags.DEFAULT_PARAMS,
    options: flags.EngineFlags = flags.DEFAULT_OPTIONS,
) -> None:
    """Answer a message, or hold a conversation.

    Args:
        message: With none, each line of standard input is a turn. Ctrl-C stops a reply,
            and Ctrl-D ends the conversation.
        image: An image file, to go with the first message. Repeat the flag for more.
        system: A system prompt.
        thinking: Reason before answering. The reasoning goes to standard error.
        reasoning_effort: low, high, max, or a number from 1 to 100.
    """
    from flashjax.inputs.chat import check_effort

    if message == "":
        raise FlashjaxError("the message is empty; give some text, or none for a conversation")
    require(params.n == 1, "--n", params.n, "1 in a chat")
    _refuse_logprobs(params)
    effort: Any = reasoning_effort
    effort = int(effort) if effort and effort.isdecimal() else effort
    check_effort(effort)
    opening = [{"role": "system", "content": system}] if system else []
    turns: list[dict[str, Any]] = []
    images = [{"type": "image", "image": path} for path in image]

    def question(text: str) -> dict[str, Any]:
        return {"role": "user", "content": [*images, text] if images else text}

    def ask(inputs: Any, text: str) -> Any:
        messages = [*opening, *turns, question(text)]
        (request,), prompt = inputs.process_chat(messages, params, thinking, effort)
        return Job(request, prompt)

    def take_turn(text: str) -> None:
        try:
            reply = _print_reply(stream_reply(engine, ask(engine.input_processor, text)))
        except PromptTooLong:
            if not turns:
                raise
            logger.warning("the context is full, so the oldest turn is forgotten")
            del turns[:2]
            return take_turn(text)
        turns.extend([question(text), {"role": "assistant", "content": reply.text}])
        images.clear()

    from flashjax.engine.core import Engine
    from flashjax.engine.replies import Job
    from flashjax.engine.sync_engine import stream_reply

    engine = Engine.from_options(model, options, lambda inputs: ask(inputs, message or ""))
    with contextlib.closing(engine):
        if message is not None:
            return take_turn(message)
        for line in _user_lines():
            try:
                take_turn(line)
            except KeyboardInterrupt:
                print(file=sys.stderr)
                logger.info("stopped; that turn is left out of the conversation")
            except FlashjaxError as error:
                if not sys.stdin.isatty():
                    raise
                logger.error("error: %s", error)


def _refuse_logprobs(params: SamplingParams) -> None:
    if params.logprobs is not None or params.prompt_logprobs is not None:
        raise FlashjaxError("plain text has no place for logprobs; use `flashjax generate --json`")
    if params.return_routed_experts:
        raise FlashjaxError("plain text has no place for experts; use `flashjax generate --json`")


def _standard_input() -> TextIO:
    """Let undecodable bytes through, so that the prompt's own check can report them."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    return sys.stdin


def _user_lines() -> Iterator[str]:
    lines = _standard_input()
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := lines.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _print_reply(pieces: Generator["Piece"]) -> Completion:
    reasoning = False
    with contextlib.closing(pieces):
        for piece in pieces:
            reasoning |= bool(piece.reasoning)
            line_ends = reasoning and bool(piece.text or piece.completion)
            print(piece.reasoning, end="\n" if line_ends else "", file=sys.stderr, flush=True)
            reasoning &= not line_ends
            print(piece.text, end="\n" if piece.completion else "", flush=True)
    reply = piece.completion
    assert reply is not None
    if reply.finish_reason == "length" and reply.reasoning and not reply.text:
        logger.warning(
            "the reply ran out of tokens while thinking; raise --max-tokens or use --no-thinking"
        )
    return reply
