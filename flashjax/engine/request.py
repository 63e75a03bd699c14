"""One sequence on its way through the engine."""

import dataclasses
import secrets
from typing import NamedTuple

import numpy as np

from flashjax.completion import FinishReason, Logprobs
from flashjax.inputs.tokenizer import TextStream
from flashjax.sampling_params import SamplingParams


class Outcome(NamedTuple):
    """What a step found out for one request."""

    token: int | None
    logprobs: Logprobs | None
    prompt_scores: list[Logprobs | np.ndarray]


@dataclasses.dataclass(eq=False)
class Request:
    token_ids: list[int]  # The prompt, then the reply so far.
    params: SamplingParams
    max_length: int  # Of both together.
    end_tokens: frozenset[int] = frozenset()
    text: TextStream | None = None
    wants_logits: bool = False  # Of every prompt token, in place of a reply.
    seed: int = dataclasses.field(default_factory=lambda: secrets.randbits(64))

    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] = dataclasses.field(default_factory=list)
    # What each prompt position predicts: its logits, or the logprobs of the next token.
    prompt_scores: list[Logprobs | np.ndarray] = dataclasses.field(default_factory=list)

    # The scheduler's.
    computed: int = 0  # Tokens whose keys and values are in the cache.
    pages: list[int] = dataclasses.field(default_factory=list)
    slot: int = -1

    def __post_init__(self) -> None:
        self.prompt_length = len(self.token_ids)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - self.computed

    def positions_to_score(self, end: int) -> range:
        """The prompt positions below `end` whose scores are wanted and not yet known."""
        if self.wants_logits:
            return range(len(self.prompt_scores), end)
        wanted = 0 if self.params.prompt_logprobs is None else self.prompt_length - 1
        return range(len(self.prompt_scores), min(end, wanted))

    def advance(self, computed: int, outcome: Outcome) -> None:
        self.computed = computed
        self.prompt_scores += outcome.prompt_scores
        if outcome.logprobs is not None:
            self.logprobs.append(outcome.logprobs)
        if outcome.token is not None:
            self._append(outcome.token)
        elif not self.uncomputed:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self.finish_reason is None:
            stopped = self.text is not None and self.text.end(self._may_stop)
            self.finish_reason = "stop" if stopped and reason == "length" else reason

    @property
    def _may_stop(self) -> bool:
        return self.generated > self.params.min_tokens

    def _append(self, token: int) -> None:
        self.token_ids.append(token)
        if token in self.end_tokens or (self.text and self.text.push(token, self._may_stop)):
            self.finish("stop")
        elif len(self.token_ids) >= self.max_length:
            self.finish("length")
