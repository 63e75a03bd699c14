"""One sequence on its way through the engine."""

import dataclasses
import itertools
import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from flashjax.cache.serialization import HostKV
from flashjax.completion import FinishReason
from flashjax.engine.step import CacheHit, Capture
from flashjax.engine.token_ids import TokenIds
from flashjax.inputs.images import Span
from flashjax.inputs.structured_output import GrammarState
from flashjax.inputs.token_filter import TokenFilter
from flashjax.sampling_params import SamplingParams

_IDS = itertools.count()


class RemoteKV(NamedTuple):
    """A prompt's KV cache, from a prefill worker."""

    kv: HostKV
    num_cached_tokens: int  # Those that were not run there either.


@dataclasses.dataclass(eq=False)
class Request:
    """A sequence's inputs, tokens and status.

    The input processor makes it on any thread, and `dataclasses.replace` varies it. Only the
    scheduler writes to it; callers follow its progress through the outputs of `Engine.step`.
    """

    prompt_token_ids: Sequence[int]
    params: SamplingParams
    max_length: int  # Of the prompt and the reply together.
    end_tokens: frozenset[int] = frozenset()
    images: Sequence[Span] = ()
    grammar: GrammarState | TokenFilter | None = None
    capture: Capture | None = None
    stops_after_token: int | None = None  # Stop strings apply only once the reply has this token.
    seed: int = dataclasses.field(default_factory=lambda: secrets.randbits(64))
    prompt_page_hashes: Sequence[bytes] = ()  # As many as were worked out ahead of the scheduler.
    # KV transfer stops before the prompt's last token, which has to run again for its logits.
    kv_export: Future[HostKV] | None = None
    kv_import: RemoteKV | None = None
    priority: int = 0  # Lower goes first.
    data_parallel_rank: int | None = None  # If the caller chooses it.

    def __post_init__(self) -> None:
        self.id, self.prompt_length = next(_IDS), len(self.prompt_token_ids)
        self.token_ids = TokenIds(self.prompt_token_ids)  # The prompt, and the reply so far.
        self.rank = 0
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.num_cached_tokens: int | None = None  # As found when it was first admitted.
        self.cache_hit = CacheHit()
        self.num_computed_tokens = 0  # In the KV cache, once the scheduled chunks have run.
        self.num_scored_tokens = 0
        self.num_draft_tokens = self.num_accepted_tokens = 0

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids.output)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def skip_prefix_cache(self) -> bool:
        """Every position's output is wanted, so every layer has to run on every token."""
        is_wanted = self.capture or self.params.return_routed_experts
        return bool(is_wanted or self.positions_to_score(0, self.prompt_length))

    def positions_to_score(self, start: int, end: int) -> range:
        """The prompt positions between these whose logits or logprobs are still wanted."""
        if self.capture != "logits":
            end = min(end, 0 if self.params.prompt_logprobs is None else self.prompt_length - 1)
        return range(max(self.num_scored_tokens, start), end)
