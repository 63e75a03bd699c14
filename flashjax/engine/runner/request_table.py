"""The model runner's own copy of each admitted request, kept up to date from `SchedulerOutput`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flashjax.engine.runner.slots import SlotLayout
from flashjax.engine.step import NewRequest, SchedulerOutput
from flashjax.engine.token_ids import TokenIds
from flashjax.inputs.engram import recent_tokens
from flashjax.inputs.images import spans_in
from flashjax.planning.limits import SchedulerConfig

LARGEST = 1e30  # Logits and settings are kept inside this, so that their differences are finite.


class CachedRequestState:
    """A slot's request as it was admitted. The tokens that it samples stay on the device."""

    def __init__(self, new: NewRequest) -> None:
        self.id, self.rank, self.slot, self.params = new.id, new.rank, new.slot, new.params
        self.token_ids = TokenIds(new.prompt_token_ids, new.output_token_ids)
        self.prompt_length, self.pages = len(new.prompt_token_ids), new.pages
        self.end_tokens, self.images = new.end_tokens, new.images
        self.replay_plan, self.capture = new.replay_plan, new.capture
        # What the parts of the runner keep for it between steps.
        self.engram_rows: Any = None
        self.open_images: dict[bytes, Any] = {}
        self.trace: dict[int, dict[str, Any]] = {}
        self.hidden_states: Any = None

    @property
    def has_penalties(self) -> bool:
        params = self.params
        penalties = params.presence_penalty, params.frequency_penalty, params.repetition_penalty - 1
        return bool(any(penalties) or params.logit_bias or params.min_tokens)

    def recent_tokens(self, start: int, end: int, lookback: int) -> np.ndarray:
        """What Engram hashes at each of these positions."""
        origin = max(start - lookback + 1, 0)
        spans, ids = spans_in(self.images, origin, end), self.token_ids[origin:end]
        images = [range(span.start - origin, span.end - origin) for span in spans]
        return recent_tokens(ids, start - origin, end - origin, images, lookback)


class Segment(NamedTuple):
    """A chunk of one request's positions in a batch, where they take adjacent rows."""

    request: CachedRequestState
    start: int
    end: int
    row: int  # The first, with the ranks' rows end to end.


class RequestTable:
    """vLLM's persistent batch. An entry is written when its request is admitted or gets a page."""

    def __init__(self, layout: SlotLayout, limits: SchedulerConfig, vocab_size: int) -> None:
        self._layout, self._max_model_len, self._vocab_size = (
            layout,
            limits.max_model_len,
            vocab_size,
        )
        self._by_id: dict[int, CachedRequestState] = {}
        self.entries = np.zeros(limits.ranks * layout.num_slots, layout.table)  # By slot index.
        self._pages, self._limits = self.entries["pages"], self.entries["limit"]
        self.logprobs: dict[int, tuple[int, int]] = {}  # By request id: slot index, and how many.
        self.routed_experts: dict[int, int] = {}  # The slot index of each that wants them.

    def __getitem__(self, request_id: int) -> CachedRequestState:
        return self._by_id[request_id]

    def update(self, plan: SchedulerOutput) -> None:
        for request_id in plan.released_ids:
            self._by_id.pop(request_id, None)  # A reset may have come between.
            self.logprobs.pop(request_id, None)
            self.routed_experts.pop(request_id, None)
        for gained in plan.new_pages:
            self._add_pages(*gained)
        for new in plan.new_requests:
            self._admit(new)

    def _add_pages(self, index: int, first_entry: int, pages: Sequence[int]) -> None:
        ring = self._pages[index]
        for entry in range(max(len(pages) - len(ring), 0), len(pages)):
            ring[(first_entry + entry) % len(ring)] = pages[entry]
        room = (first_entry + len(pages)) * self._layout.block_size
        self._limits[index] = min(room, self._max_model_len)

    def _admit(self, new: NewRequest) -> None:
        request = self._by_id[new.id] = CachedRequestState(new)
        params, length = new.params, len(request.token_ids)
        index = new.rank * self._layout.num_slots + new.slot
        values: dict[str, Any] = {
            "length": length,
            "max_length": new.max_length,
            "min_length": request.prompt_length + params.min_tokens,
            "encoder_start": new.replay_plan.encoder_start,
            "decoder_start": new.replay_plan.decoder_start,
            "history": request.recent_tokens(length - 1, length, self._layout.lookback)[0],
            "has_penalties": request.has_penalties,
            "seed": divmod(new.seed % 2**64, 2**32),
            "top_k": min(params.top_k or 0, self._vocab_size),
            "temperature": min(params.temperature, LARGEST),
            "top_p": params.top_p,
            "min_p": params.min_p,
            "presence": params.presence_penalty,
            "frequency": params.frequency_penalty,
            "repetition": min(max(params.repetition_penalty, 1 / LARGEST), LARGEST),
        }
        entry = self.entries[index]
        for name, value in values.items():
            entry[name] = value
        self._add_pages(index, 0, new.pages)
        if params.logprobs is not None:
            self.logprobs[new.id] = index, params.logprobs
        if params.return_routed_experts:
            self.routed_experts[new.id] = index
