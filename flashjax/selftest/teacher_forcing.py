"""Comparing this engine's logprobs with a recording's, token by token.

The recorded reply is forced through the engine's own decoding, so drafts, half-model prefill and
the decode kernels all take part, as they do in serving.
"""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flashjax.completion import Logprobs
from flashjax.engine.core import Engine
from flashjax.engine.sync_engine import run_requests
from flashjax.errors import FlashjaxError, PromptTooLong
from flashjax.inputs.structured_output import Mask
from flashjax.sampling_params import SamplingParams
from flashjax.selftest.checks import Check, CheckResult
from flashjax.selftest.recording import IMPOSSIBLE, Position, Recording, Reply

LEAST_AGREEMENT, MOST_DIFFERENCE = 0.9, 0.25
_NEAR_TIE = 0.5  # Rounding may swap two tokens whose logprobs are this close.
_TOP_LOGPROBS = 20


class Gap(NamedTuple):
    """How the engine's logprobs differ from the recording's at one position."""

    agrees: bool  # Both have the same likeliest token.
    excused: bool  # They do, or the two are nearly tied.
    difference: float  # The mean, over the recording's likeliest tokens.


class _Forced:
    """Stands in for a grammar, and allows only the recorded token."""

    failure = None

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        self._left, self._words = list(tokens), math.ceil(vocab_size / 32)

    def accept(self, token: int) -> None:
        del self._left[0]

    def masks(self, drafts: Sequence[int]) -> Iterator[Mask]:
        for token, draft in zip(self._left, [*drafts, None], strict=False):
            mask = np.zeros(self._words, np.uint32)
            mask[token // 32] = 1 << token % 32
            yield mask
            if draft != token:
                return


def recorded_checks(engine: Engine, recording: Recording, has_vision: bool) -> Iterator[Check]:
    vocabulary = engine.input_processor.vocabulary
    ids = {vocabulary.token_bytes(i): i for i in range(vocabulary.tokenizer.get_vocab_size())}
    # Some servers spell any partial character as U+FFFD, so it identifies no token.
    ids = {spelling: i for spelling, i in ids.items() if "\ufffd".encode() not in spelling}
    for reply in recording.replies:
        yield reply.name, functools.partial(_check, engine, reply, ids, has_vision)


def _check(engine: Engine, reply: Reply, ids: dict[bytes, int], has_vision: bool) -> CheckResult:
    positions = list(itertools.takewhile(lambda each: each.spelling in ids, reply.positions))
    if not positions:
        return False, f"the recording's first token, {reply.positions[0].token!a}, is not ours"
    prompt = engine.chat_template.render(reply.messages, thinking=False, tools=reply.tools)
    if prompt.images and not has_vision:
        return None, "no vision tower is loaded"
    tokens = [ids[position.spelling] for position in positions]
    params = SamplingParams(
        temperature=0, max_tokens=len(tokens), logprobs=_TOP_LOGPROBS, ignore_eos=True
    )
    try:
        (request,) = engine.input_processor.process(prompt.token_ids, params, prompt.images)
    except PromptTooLong as error:
        return None, str(error)
    forced: Any = _Forced(tokens, engine.input_processor.config.vocab_size)
    (state,) = run_requests(engine, [dataclasses.replace(request, grammar=forced)])
    if state.error:
        raise FlashjaxError(str(state.error))
    gaps = [_gap(*pair, ids) for pair in zip(positions, state.logprobs, strict=False)]
    passed, detail = _judge(reply, state.prompt_length, gaps)
    if left_out := len(reply.positions) - len(gaps):
        unknown = reply.positions[len(gaps)].token
        detail += f"; the last {left_out} tokens are left out, as {unknown!a} names none of ours"
    return None if passed and left_out > len(gaps) else passed, detail


def _gap(theirs: Position, ours: Logprobs, ids: dict[bytes, int]) -> Gap:
    known = {
        ids[choice.spelling]: choice.logprob
        for choice in (theirs, *theirs.top_logprobs)
        if choice.spelling in ids and choice.logprob > IMPOSSIBLE
    } or {ids[theirs.spelling]: theirs.logprob}
    their_best, our_best = max(known, key=known.__getitem__), max(ours, key=ours.__getitem__)
    floor = sorted(ours.values(), reverse=True)[:_TOP_LOGPROBS][-1]  # No other token is likelier.
    differences = [
        abs(logprob - ours[token]) if token in ours else max(logprob - floor, 0)
        for token, logprob in known.items()
    ]
    is_tied = ours[our_best] - ours.get(their_best, -math.inf) <= _NEAR_TIE
    return Gap(their_best == our_best, is_tied, statistics.fmean(differences))


def _judge(reply: Reply, prompt_tokens: int, gaps: list[Gap]) -> tuple[bool, str]:
    difference = statistics.fmean(gap.difference for gap in gaps)
    detail = (
        f"{prompt_tokens:,} prompt tokens, top-1 agreement {sum(gap.agrees for gap in gaps)} of "
        f"{len(gaps)}, mean logprob difference {difference:.3f}"
    )
    if prompt_tokens != reply.prompt_tokens:
        return False, (
            f"{detail}; it goes wrong in the prompt, where the recording has "
            f"{reply.prompt_tokens:,} tokens, so the template or the image's size differs"
        )
    agreement = statistics.fmean(gap.excused for gap in gaps)
    if agreement >= LEAST_AGREEMENT and difference <= MOST_DIFFERENCE:
        return True, detail
    index = [gap.excused and gap.difference <= MOST_DIFFERENCE for gap in gaps].index(False)
    return False, (
        f"{detail}; it first goes wrong at token {index} of the reply, "
        f"{reply.positions[index].token!a}, by {gaps[index].difference:.2f}"
    )
