"""`flashjax generate` and `flashjax chat`. Only answers go to standard output."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import flashjax
from flashjax.completion import Completion
from flashjax.errors import FlashjaxError, require
from flashjax.options import Options
from flashjax.report import logger
from flashjax.sampling_params import SamplingParams

if TYPE_CHECKING:
    from flashjax.api import Piece


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SamplingFlags(SamplingParams):
    logit_bias: dict[str, float] | None = None  # type: ignore[assignment]
    """Added to these tokens' logits, as JSON: {"5": -100}."""


SamplingFlags = Annotated[_SamplingFlags, Parameter(name="*", group="Sampling")]
EngineFlags = Annotated[Options, Parameter(name="*", group="Engine")]
_DEFAULT_PARAMS, _DEFAULT_OPTIONS = _SamplingFlags(), Options()


def generate(
    *prompts: str,
    model: str,
    as_json: Annotated[bool, Parameter(name="--json", negative=())] = False,
    params: SamplingFlags = _DEFAULT_PARAMS,
    options: EngineFlags = _DEFAULT_OPTIONS,
) -> None:
    """Continue texts as they are, with no chat template.

    Args:
        prompts: The texts, which run as one batch. With none, standard input is the text.
        model: A checkpoint's folder, or a Hub id.
        as_json: Print each completion whole, as a line of JSON.
    """
    if not prompts and not sys.stdin.isatty():
        prompts = (sys.stdin.read(),)
    if not (prompts and all(prompts)):
        raise FlashjaxError(
            "the prompt is empty; give some text as an argument or on standard input"
        )
    if not as_json:
        _refuse_logprobs(params)
    with flashjax.LLM(model, **dataclasses.asdict(options)) as llm:
        if len(prompts) == params.n == 1 and not as_json:
            for piece in llm.stream(prompts[0], params):
                print(piece, end="", flush=True)
            print()
            return
        for completion in llm.generate(prompts, params):
            whole = json.dumps(dataclasses.asdict(completion), ensure_ascii=False)
            print(whole if as_json else completion.text)


def chat(
    message: str | None = None,
    /,
    *,
    model: str,
    system: str | None = None,
    thinking: bool = True,
    reasoning_effort: str | None = None,
    params: SamplingFlags = _DEFAULT_PARAMS,
    options: EngineFlags = _DEFAULT_OPTIONS,
) -> None:
    """Answer a message, or hold a conversation.

    Args:
        message: With none, each line of standard input is a turn. Ctrl-C stops a reply,
            and Ctrl-D ends the conversation.
        model: A checkpoint's folder, or a Hub id.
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
    history = [{"role": "system", "content": system}] if system else []

    with flashjax.LLM(model, **dataclasses.asdict(options)) as llm:

        def take_turn(text: str) -> None:
            asked = [*history, {"role": "user", "content": text}]
            reply = _print_reply(llm._chat_pieces(asked, params, thinking, effort))
            history[:] = [*asked, {"role": "assistant", "content": reply.text}]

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


def _user_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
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
