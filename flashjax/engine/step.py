"""The records that pass between the scheduler, the model runner and the engine's callers.

They are plain data: they need no JAX, can be pickled for other hosts, and never refer to a
`Request`. A slot's index counts over all the ranks: it is `rank * max_num_seqs + slot`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int32

from flashjax.cache.replay import ReplayPlan
from flashjax.cache.serialization import HostKV
from flashjax.completion import FinishReason
from flashjax.inputs.images import Span
from flashjax.inputs.structured_output import Mask
from flashjax.sampling_params import SamplingParams
from flashjax.trace import LayerTrace

NO_TOKEN = -1
"""What the sampler gives for logits that are not finite."""


class HiddenStates(NamedTuple):
    layers: tuple[int, ...]


type Capture = Literal["logits", "trace", "trace_with_residual"] | HiddenStates
"""What a request collects from its prompt, in place of a reply."""

type Captured = list[LayerTrace] | Float32[np.ndarray, "layers tokens hidden"]

type GrammarMasks = Mapping[int, Sequence[Mask | None]]
"""By slot index: a bitmask for the next token, and one for the token after each draft."""


class CopySnapshot(NamedTuple):
    """Save the windows that end at a page boundary from a slot's rings, or restore them."""

    rank: int
    slot: int
    boundary: int
    entry: int
    saves: bool


class SetPageTable(NamedTuple):
    """Write a slot's row of the page table, which vLLM calls the block table."""

    rank: int
    slot: int
    pages: list[int]


class CopyToHost(NamedTuple):
    """Read these pages, and the slot's windows if they have an end."""

    rank: int
    slot: int
    pages: Sequence[int]
    window_end: int | None
    decoder_start: int
    op_id: int | None  # Names the future that the scheduler keeps for the result.


class CopyFromHost(NamedTuple):
    """Write into these pages and the slot's rings."""

    rank: int
    slot: int
    pages: Sequence[int]
    kv: HostKV


type CacheOp = CopySnapshot | SetPageTable | CopyToHost | CopyFromHost


class NewRequest(NamedTuple):
    """What the model runner keeps of a request. It is sent again after a preemption."""

    id: int
    rank: int
    slot: int
    prompt_token_ids: Sequence[int]
    output_token_ids: Sequence[int]
    params: SamplingParams
    seed: int
    end_tokens: frozenset[int]
    images: Sequence[Span]
    replay_plan: ReplayPlan
    capture: Capture | None
    max_length: int
    pages: Sequence[int]


class NewPages(NamedTuple):
    """Pages that a decoding request has gained."""

    slot_index: int
    first_entry: int  # In its row of the page table.
    pages: Sequence[int]


class ScheduledRequest(NamedTuple):
    """A chunk of the tokens that a request had when it was admitted."""

    id: int
    start: int
    end: int
    samples: bool
    positions_to_score: range


class DraftTokens(NamedTuple):
    """Guesses at a request's next tokens."""

    tokens: Sequence[int] = ()
    accept_probs: Sequence[float] = ()  # That each is accepted, if those before it are.


class HostDrafts(NamedTuple):
    """Drafts from the host. The device skips those whose positions an unread step has filled."""

    start: int  # The first one's position.
    tokens: Sequence[int]
    survival: Sequence[float]


class DecodeBatch(NamedTuple):
    """The slots that go on from what they sampled last, which only the device may know yet.

    The device chooses the likeliest drafts of each rank, as many as the scheduler has room for.
    """

    slots: Bool[np.ndarray, "ranks slots"]
    num_sequences: Sequence[int]  # For each rank.
    num_drafts: Sequence[int]
    host_drafts: Mapping[int, HostDrafts] = {}  # By slot index, in place of the drafter's.


class SchedulerOutput(NamedTuple):
    """One step. Slots are released first, and the cache operations run before the model."""

    new_requests: Sequence[NewRequest] = ()
    scheduled: Sequence[ScheduledRequest] = ()
    released_ids: Sequence[int] = ()
    cache_ops: Sequence[CacheOp] = ()
    new_pages: Sequence[NewPages] = ()
    decoding: DecodeBatch | None = None


class RankedLogprobs(dict[int, float]):
    """A token's own logprob, and then those of the likeliest tokens, by token id."""

    __slots__ = ("rank",)
    rank: int  # The token's own, in the whole vocabulary. The likeliest has 1.


class SampledTokens(NamedTuple):
    """What each slot sampled, by its index."""

    num_tokens: Int32[np.ndarray, " slots"]  # The accepted drafts, and one more.
    tokens: Int32[np.ndarray, "slots drafts+1"]  # The last one is repeated to fill the row.
    num_verified: Int32[np.ndarray, " slots"]  # Drafts.
    # The drafter's next guesses, and the chance that each is accepted with all those before it.
    drafts: Int32[np.ndarray, "slots drafts"]
    survival: Float32[np.ndarray, "slots drafts"]


class RoutedRows(NamedTuple):
    """The experts that the routers chose for a run of a request's positions."""

    start: int
    experts: Int32[np.ndarray, "tokens layers top_k"]


class RunnerOutput(NamedTuple):
    """A step's results. The mappings are by request id."""

    sampled: SampledTokens | None = None
    logprobs: Mapping[int, Sequence[RankedLogprobs]] = {}
    prompt_logprobs: Mapping[int, Sequence[RankedLogprobs | np.ndarray]] = {}  # Or captured logits.
    captured: Mapping[int, Captured] = {}
    routed_experts: Mapping[int, RoutedRows] = {}


class PendingOutput(NamedTuple):
    """A step that has been dispatched. `result()` waits for the device."""

    result: Callable[[], RunnerOutput]


class CacheHit(NamedTuple):
    """The prompt tokens that this engine did not run, by where their KV cache was."""

    local: int = 0  # On the device.
    external: int = 0  # Offloaded, or with a prefill worker.


class RequestOutput(NamedTuple):
    """What one step added to a request."""

    id: int
    rank: int
    num_cached_tokens: int | None  # Of its prompt. None if it was never admitted.
    token_ids: Sequence[int] = ()
    logprobs: Sequence[RankedLogprobs] = ()
    prompt_logprobs: Sequence[RankedLogprobs | np.ndarray] = ()
    captured: Captured | None = None
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: Exception | None = None  # Why the engine aborted it.
    cache_hit: CacheHit = CacheHit()


class DecodedTokens(NamedTuple):
    """Requests that gained tokens and go on, as a list for each field. Most outputs are these."""

    ids: Sequence[int] = ()
    ranks: Sequence[int] = ()
    token_ids: Sequence[Sequence[int]] = ()  # All but the last of each were accepted drafts.
    num_draft_tokens: Sequence[int] = ()


class StepOutput(NamedTuple):
    """What a step added to each request."""

    decoded: DecodedTokens = DecodedTokens()
    others: Sequence[RequestOutput] = ()
    logprobs: Mapping[int, Sequence[RankedLogprobs]] = {}  # For `decoded`, by request id.
    routed_experts: Mapping[int, RoutedRows] = {}  # For any request.
