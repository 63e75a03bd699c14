"""Stepping an engine through a workload, and recording when each token arrives."""

import functools
import secrets
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import RequestResult
from flashjax.engine.core import Engine
from flashjax.engine.output_processor import RequestState
from flashjax.engine.request import Request
from flashjax.engine.sync_engine import running
from flashjax.errors import FlashjaxError
from flashjax.sampling_params import SamplingParams


class BatchRun(NamedTuple):
    results: list[RequestResult]
    prefill_seconds: float  # Until every sequence has a token.
    # The decode figures count from then on.
    decode_seconds: float
    decode_steps: int
    decode_tokens: int


def make_requests(engine: Engine, workload: Workload, max_tokens: int | None) -> list[Request]:
    """Make the same requests each time, with a new salt so that no run hits another's prefixes."""
    inputs, salt = engine.input_processor, secrets.token_hex(8)
    prompts = workload.prompts(range(inputs.config.vocab_size), workload.seed)
    params = functools.partial(SamplingParams, max_tokens=max_tokens, ignore_eos=True)
    return [
        inputs.process(prompt, params(cache_salt=salt, seed=seed), name="a prompt")[0]
        for seed, prompt in enumerate(prompts, workload.seed)
    ]


def run_load(engine: Engine, workload: Workload) -> list[RequestResult]:
    """Run requests as they arrive. The wait for a running step counts towards their latency.

    As in vLLM, the wait for a slot under `max_concurrency` does not.
    """
    requests = make_requests(engine, workload, workload.output_len)
    start = time.perf_counter()
    pending = deque(zip((start + at for at in workload.arrivals()), requests, strict=True))
    slots = deque([start] * workload.concurrency)  # When each slot became free.
    active: dict[RequestState, RequestResult] = {}
    ended = []
    try:
        while pending or active:
            now = time.perf_counter()
            while pending and slots and pending[0][0] <= now:
                arrival, request = pending.popleft()
                (state,) = engine.add_requests([request])
                active[state] = RequestResult(sent=max(arrival, slots.popleft()))
            if not active:
                time.sleep(pending[0][0] - now)
                continue
            engine.step()
            now = time.perf_counter()
            for state, result in list(active.items()):
                _observe(state, result, now, workload.output_len)
                if state.finish_reason:
                    ended.append(active.pop(state))
                    slots.append(now)
    finally:
        engine.abort(state.id for state in active)
    return ended


def run_batch(engine: Engine, workload: Workload) -> BatchRun:
    """Run one batch. Every sequence decodes until the slowest is done, so the batch stays full."""
    requests, wanted = make_requests(engine, workload, None), workload.output_len
    preemptions, start = engine.stats().total.num_preemptions, time.perf_counter()
    results = [RequestResult(sent=start) for _ in requests]
    marks: list[tuple[float, int]] = []  # The time and the tokens so far, once all are decoding.
    with running(engine, requests) as states:
        while any(len(state.token_ids) < wanted for state in states):
            _check_batch_is_full(states, engine.stats().total.num_preemptions - preemptions)
            engine.step()
            now = time.perf_counter()
            for state, result in zip(states, results, strict=True):
                _observe(state, result, now, wanted)
            if all(state.token_ids for state in states):
                marks.append((now, sum(len(state.token_ids) for state in states)))
    (first, before), (last, after) = marks[0], marks[-1]
    return BatchRun(results, first - start, last - first, len(marks) - 1, after - before)


def _observe(state: RequestState, result: RequestResult, now: float, wanted: int) -> None:
    if (tokens := min(len(state.token_ids), wanted)) > result.output_tokens:
        result.deliveries.append(now)
        result.output_tokens, result.ended = tokens, now
        result.prompt_tokens, result.cached_tokens = state.prompt_length, state.num_cached_tokens
    if state.finish_reason == "abort":
        result.error, result.ended = str(state.error or "aborted"), now


def _check_batch_is_full(states: Sequence[RequestState], preemptions: int) -> None:
    if error := next((state.error for state in states if state.error), None):
        raise FlashjaxError(f"a sequence of the batch was aborted because {error}")
    if preemptions:
        raise FlashjaxError("the KV cache cannot hold the batch; lower it or raise --num-pages")
    if any(state.finish_reason for state in states):
        raise FlashjaxError(
            "a sequence reached max_model_len while it kept the batch full for a slower one; "
            "raise --max-model-len"
        )
