"""From the scheduler's outputs to text: detokenization, stop strings and completions."""

from typing import Any, NamedTuple

import numpy as np

from flashjax.completion import Completion, FinishReason
from flashjax.engine.flat_logprobs import FlatLogprobs
from flashjax.engine.request import Request
from flashjax.engine.step import DecodedTokens, RequestOutput, RoutedRows, StepOutput
from flashjax.inputs.detokenizer import IncrementalDetokenizer, Vocabulary


class OutputDelta(NamedTuple):
    """What a request has gained since it was last read."""

    text: str
    tokens: range  # Indices into the reply.
    finish_reason: FinishReason | None


class RequestState:
    """A request's outputs so far, merged into one.

    The thread that steps extends it, and one reader on any thread takes deltas from it. There is no
    queue between them, so a slow client costs no memory and holds nobody up.
    """

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.id, self.params, self._end_tokens = request.id, request.params, request.end_tokens
        self.prompt_token_ids, self.prompt_length = request.prompt_token_ids, request.prompt_length
        self.detokenizer = IncrementalDetokenizer(
            vocabulary, self.params, request.stops_after_token
        )
        self.token_ids: list[int] = []  # Of the reply.
        self.logprobs = FlatLogprobs()
        # From the second token on; or captured logits.
        self.prompt_logprobs: Any = [] if request.capture else FlatLogprobs()
        self.captured: Any = None  # A trace, or hidden states.
        self._routed_experts = bytearray()
        self._routed_shape: tuple[int, ...] = ()  # Of one token's.
        self.finish_reason: FinishReason | None = None  # Once it is set, all else is final.
        self.error: Exception | None = None
        self.num_cached_tokens = self.num_draft_tokens = self.num_accepted_tokens = 0
        self.num_read_tokens = 0
        self.is_read_to_end = False

    def merge(self, output: RequestOutput) -> RequestOutput:
        """Returns the output, cut at a stop string if it completes one."""
        self.num_cached_tokens = output.num_cached_tokens or 0
        self.prompt_logprobs.extend(output.prompt_logprobs)
        for index, token in enumerate(output.token_ids):
            self.logprobs.extend(output.logprobs[index : index + 1])
            self.token_ids.append(token)
            if token in self._end_tokens:
                if self.params.include_stop_str_in_output:
                    self.detokenizer.push(token, may_stop=False)
            elif self.detokenizer.push(token, self._may_stop):
                output = output._replace(
                    token_ids=output.token_ids[: index + 1],
                    logprobs=output.logprobs[: index + 1],
                    num_accepted_tokens=min(output.num_accepted_tokens, index + 1),
                    finish_reason="stop",
                    error=None,
                )
                break
        stopped = output.finish_reason and self.detokenizer.end(self._may_stop)
        if stopped and output.finish_reason == "length":
            output = output._replace(finish_reason="stop")
        self.num_draft_tokens += output.num_draft_tokens
        self.num_accepted_tokens += output.num_accepted_tokens
        self.captured, self.error = output.captured, output.error
        self.finish_reason = output.finish_reason
        return output

    def add_routed_experts(self, rows: RoutedRows) -> None:
        """After a preemption, positions come again. Those whose tokens are known are kept."""
        self._routed_shape, size = rows.experts.shape[1:], rows.experts[0].nbytes
        known = self.prompt_length + len(self.token_ids) - 1
        del self._routed_experts[max(known, rows.start) * size :]
        if (held := len(self._routed_experts) // size) >= rows.start:
            self._routed_experts += rows.experts[held - rows.start :].tobytes()

    def take_delta(self) -> OutputDelta | None:
        reason = self.finish_reason
        tokens = range(self.num_read_tokens, len(self.token_ids))
        if self.is_read_to_end or not (reason or tokens):
            return None
        self.num_read_tokens, self.is_read_to_end = tokens.stop, bool(reason)
        return OutputDelta(self.detokenizer.take_text(), tokens, reason)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        scores_prompt = self.params.prompt_logprobs is not None
        routed = None
        if self._routed_experts:
            routed = np.frombuffer(self._routed_experts, np.int32).reshape(-1, *self._routed_shape)
            routed = routed[: self.prompt_length + len(self.token_ids) - 1].copy()
        return Completion(
            text=self.detokenizer.text,
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            logprobs=None if self.params.logprobs is None else [*map(dict, self.logprobs)],
            prompt_logprobs=[None, *map(dict, self.prompt_logprobs)] if scores_prompt else None,
            cached_tokens=self.num_cached_tokens,
            drafted_tokens=self.num_draft_tokens,
            accepted_tokens=self.num_accepted_tokens,
            prompt_token_ids=list(self.prompt_token_ids),
            routed_experts=routed,
        )

    @property
    def _may_stop(self) -> bool:
        return len(self.token_ids) > self.params.min_tokens


class OutputProcessor:
    """Routes each step's outputs to the states of the unfinished requests."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._states: dict[int, RequestState] = {}
        self._with_stops: set[int] = set()

    def add(self, request: Request) -> RequestState:
        state = self._states[request.id] = RequestState(request, self._vocabulary)
        if request.params.stop:
            self._with_stops.add(request.id)
        return state

    def process(self, step: StepOutput) -> tuple[StepOutput, dict[int, int]]:
        """The outputs as merged, and by id the length of each reply that met a stop string."""
        states, (decoded, others, logprobs, _) = self._states, self._singling_out_stops(step)
        for key in step.routed_experts.keys() & states.keys() if step.routed_experts else ():
            states[key].add_routed_experts(step.routed_experts[key])
        for key in logprobs.keys() & decoded.ids if logprobs else ():
            states[key].logprobs.extend(logprobs[key])
        # Every decoding request passes through this loop, so it calls nothing but for drafts.
        for key, _, tokens, drafted in zip(*decoded, strict=True):
            state = states[key]
            state.detokenizer.token_ids += tokens
            state.token_ids += tokens
            if drafted:
                state.num_draft_tokens += drafted
                state.num_accepted_tokens += len(tokens) - 1
        merged = [states[each.id].merge(each) for each in others if each.id in states]
        ended = [states.pop(output.id) for output in merged if output.finish_reason]
        self._with_stops.difference_update(state.id for state in ended)
        stopped = {s.id: len(s.token_ids) for s in ended if s.detokenizer.stopped_by}
        return StepOutput(decoded, merged), stopped

    def _singling_out_stops(self, step: StepOutput) -> StepOutput:
        """Tokens that may complete a stop string have to be decoded now, one at a time."""
        if not self._with_stops:
            return step
        plain, others = [], list(step.others)
        for row in zip(*step.decoded, strict=True):
            key, rank, tokens, drafted = row
            state = self._states[key]
            if key in self._with_stops and state.detokenizer.may_stop_at(tokens):
                output = RequestOutput(key, rank, state.num_cached_tokens, tokens)
                others.append(
                    output._replace(
                        logprobs=step.logprobs.get(key, ()),
                        num_draft_tokens=drafted,
                        num_accepted_tokens=len(tokens) - 1,
                    )
                )
            else:
                plain += [row]
        return StepOutput(DecodedTokens(*zip(*plain, strict=True)), others, step.logprobs)
