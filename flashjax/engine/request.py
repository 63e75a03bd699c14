"""One sequence on its way through the engine."""

import dataclasses
import hashlib
import secrets
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flashjax.cache.replay import ReplayPlan
from flashjax.cache.serialization import HostKV
from flashjax.completion import FinishReason, Logprobs
from flashjax.errors import FlashjaxError
from flashjax.inputs.detokenizer import IncrementalDetokenizer
from flashjax.inputs.images import Span
from flashjax.inputs.structured_output import GrammarState
from flashjax.sampling_params import SamplingParams
from flashjax.utils.log import logger

if TYPE_CHECKING:
    from flashjax.engine.runner.trace_capture import Recording

NO_TOKEN = -1
"""What the sampler gives for logits that are not finite."""


class DraftTokens(NamedTuple):
    """Guesses at the next tokens."""

    tokens: Sequence[int] = ()
    accept_probs: Sequence[float] = ()  # That each is accepted, if those before it are.

    def first(self, count: int) -> "DraftTokens":
        return DraftTokens(self.tokens[:count], self.accept_probs[:count])


class RunnerOutput(NamedTuple):
    """What a step found out for one request."""

    tokens: Sequence[int] = ()  # The accepted drafts, and then one more.
    logprobs: Sequence[Logprobs] = ()
    drafts: DraftTokens = DraftTokens()
    prompt_scores: Sequence[Logprobs | np.ndarray] = ()


class RemoteKV(NamedTuple):
    """A prompt's state, from another engine."""

    state: HostKV
    cached: int  # Tokens that were not run there either.


@dataclasses.dataclass(eq=False)
class Request:
    token_ids: list[int]  # The prompt, then the reply so far.
    params: SamplingParams
    max_length: int  # Of both together.
    end_tokens: frozenset[int] = frozenset()
    text: IncrementalDetokenizer | None = None
    spans: Sequence[Span] = ()
    guide: GrammarState | None = None
    wants_logits: bool = False  # Of every prompt token, in place of a reply.
    recording: "Recording | None" = None  # Of what the layers do, in place of a reply.
    seed: int = dataclasses.field(default_factory=lambda: secrets.randbits(64))

    # A hand-over is of the state before the prompt's last token, which has to run for its logits.
    outgoing: Future[HostKV] | None = None
    incoming: RemoteKV | None = None

    finish_reason: FinishReason | None = None
    fault: Exception | None = None  # Why the engine aborted it.
    logprobs: list[Logprobs] = dataclasses.field(default_factory=list)
    # What each prompt position predicts: its logits, or the logprobs of the next token.
    prompt_scores: list[Logprobs | np.ndarray] = dataclasses.field(default_factory=list)
    drafts: DraftTokens = dataclasses.field(default_factory=DraftTokens)
    cached: int | None = None  # As found when it was first admitted.
    drafted: int = 0
    accepted: int = 0

    # Its place in the cache.
    computed: int = 0  # Tokens whose keys and values are in the cache.
    pages: list[int] = dataclasses.field(default_factory=list)
    rank: int = 0
    slot: int = -1
    route: ReplayPlan = dataclasses.field(default_factory=ReplayPlan)
    pause_at: int | None = None  # No chunk may run past this position.
    page_hashes: list[bytes] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.token_ids)

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def runnable(self) -> int:
        """How many of those the next step may run."""
        return (
            min(self.uncomputed, self.pause_at - self.computed)
            if self.pause_at
            else self.uncomputed
        )

    @property
    def is_inspected(self) -> bool:
        """Every layer runs on every token, and nothing is cached."""
        return self.wants_logits or self.recording is not None

    @property
    def runs_whole(self) -> bool:
        """No cached state is of use, since every position's output is wanted."""
        return self.is_inspected or bool(self.positions_to_score(len(self.token_ids)))

    def inputs(self, start: int, end: int) -> list[int]:
        """The known tokens at these positions, and past them the drafts."""
        return [
            *self.token_ids[start:end],
            *self.drafts.tokens[: max(end - len(self.token_ids), 0)],
        ]

    def spans_in(self, start: int, end: int) -> list[Span]:
        return [span for span in self.spans if span.start < end and start < span.end]

    def keys_of_pages(self, first: int, last: int, block: int) -> list[bytes]:
        """A page's key covers the salt, every token up to its end, and their images' pixels."""
        keys = self.page_hashes
        for start in range(len(keys) * block, last * block, block):
            keys.append(self.hash_tokens(start, start + block, keys[-1] if keys else None))
        return keys[first:last]

    def hash_tokens(self, start: int, end: int, before: bytes | None = None) -> bytes:
        """Cache files are named by this, so it is part of their format."""
        salt = ascii(self.params.cache_salt).encode()
        key = hashlib.sha256(before or hashlib.sha256(salt).digest())
        key.update(array("q", self.token_ids[start:end]))
        for span in self.spans_in(start, end):
            key.update(span.start.to_bytes(8) + span.digest)
        return key.digest()

    def begin(self, route: ReplayPlan) -> None:
        self.route, self.computed, self.drafts = route, route.start, DraftTokens()
        if self.cached is None:
            self.cached = self.incoming.cached if self.incoming else route.start
        self.incoming = None

    def positions_to_score(self, end: int) -> range:
        """The prompt positions below `end` whose scores are wanted and not yet known."""
        if self.wants_logits:
            return range(len(self.prompt_scores), end)
        wanted = 0 if self.params.prompt_logprobs is None else self.prompt_length - 1
        return range(len(self.prompt_scores), min(end, wanted))

    def advance(self, end: int, outcome: RunnerOutput) -> None:
        """Take in a step that ran up to position `end`. Nothing is kept after the reply stops."""
        self.computed = min(end, len(self.token_ids))
        self.drafted += end - self.computed
        self.drafts = outcome.drafts
        self.prompt_scores += outcome.prompt_scores
        for index, token in enumerate(outcome.tokens):
            if self.finish_reason:
                break
            self.computed = len(self.token_ids)
            self.accepted += index < len(outcome.tokens) - 1
            self.logprobs += outcome.logprobs[index : index + 1]
            self._append(token)
        if not self.uncomputed:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self.finish_reason is None:
            stopped = self.text is not None and self.text.end(self._may_stop)
            self.finish_reason = "stop" if stopped and reason == "length" else reason

    @property
    def _may_stop(self) -> bool:
        return self.generated > self.params.min_tokens

    def _fail(self, fault: Exception) -> None:
        logger.warning("a reply was aborted because %s", fault)
        self.fault = fault
        self.finish("abort")

    def _append(self, token: int) -> None:
        if token == NO_TOKEN:
            del self.logprobs[self.generated :]
            return self._fail(FloatingPointError("the model's logits were not finite"))
        self.token_ids.append(token)
        if self.guide:
            self.guide.accept(token)
        if self.guide and self.guide.failed:
            self._fail(FlashjaxError("its grammar grew too complex; simplify it"))
        elif token in self.end_tokens or (self.text and self.text.push(token, self._may_stop)):
            self.finish("stop")
        elif len(self.token_ids) >= self.max_length:
            self.finish("length")
