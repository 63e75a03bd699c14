"""Stepping an engine through a workload, and noting when each token comes."""

import secrets
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from flashjax.bench.load.metrics import RequestResult
from flashjax.bench.load.workload import Workload
from flashjax.engine.input_processor import InputProcessor
from flashjax.engine.request import Request
from flashjax.errors import FlashjaxError
from flashjax.sampling_params import SamplingParams

if TYPE_CHECKING:
    from flashjax.engine.core import Engine


class BatchRun(NamedTuple):
    results: list[RequestResult]
    prefill_seconds: float  # Until every sequence has a token.
    # The rest are from then on.
    decode_seconds: float
    decode_steps: int
    decode_tokens: int


def make_requests(
    maker: InputProcessor, workload: Workload, max_tokens: int | None
) -> list[Request]:
    """The same each time, but under a new salt, so that no run finds an earlier one's pages."""
    prompts = workload.prompts(range(maker.config.vocab_size), workload.seed)
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, cache_salt=secrets.token_hex(8))
    requests = [maker.process(prompt, params, "a prompt")[0] for prompt in prompts]
    for index, request in enumerate(requests):
        request.seed = workload.seed + index
    return requests


def run_load(engine: "Engine", maker: InputProcessor, workload: Workload) -> list[RequestResult]:
    """A request that arrives during a step waits for it, and that wait counts.

    As in vLLM, the wait for a place under `max_concurrency` does not.
    """
    requests = make_requests(maker, workload, workload.output_len)
    start = time.perf_counter()
    coming = deque(zip((start + at for at in workload.arrivals()), requests, strict=True))
    places = deque([start] * workload.most_at_once)  # When each became free.
    running: dict[Request, RequestResult] = {}
    ended = []
    try:
        while coming or running:
            now = time.perf_counter()
            while coming and places and coming[0][0] <= now:
                arrival, request = coming.popleft()
                running[request] = RequestResult(sent=max(arrival, places.popleft()))
                engine.add([request])
            if not running:
                time.sleep(coming[0][0] - now)
                continue
            engine.step()
            now = time.perf_counter()
            for request, result in list(running.items()):
                _observe(request, result, now, workload.output_len)
                if request.finish_reason:
                    ended.append(running.pop(request))
                    places.append(now)
    finally:
        engine.cancel(list(running))
    return ended


def run_batch(engine: "Engine", maker: InputProcessor, workload: Workload) -> BatchRun:
    """Every sequence goes on until the last has its reply, so decoding sees the whole batch."""
    requests, wanted = make_requests(maker, workload, None), workload.output_len
    preemptions, start = engine.scheduler.preemptions, time.perf_counter()
    results = [RequestResult(sent=start) for _ in requests]
    marks: list[tuple[float, int]] = []  # The time and the tokens so far, once all are decoding.
    engine.add(requests)
    try:
        while any(request.generated < wanted for request in requests):
            _check_whole(requests, engine.scheduler.preemptions - preemptions)
            engine.step()
            now = time.perf_counter()
            for request, result in zip(requests, results, strict=True):
                _observe(request, result, now, wanted)
            if all(request.generated for request in requests):
                marks.append((now, sum(request.generated for request in requests)))
    finally:
        engine.cancel(requests)
    (first, before), (last, after) = marks[0], marks[-1]
    return BatchRun(results, first - start, last - first, len(marks) - 1, after - before)


def _observe(request: Request, result: RequestResult, now: float, wanted: int) -> None:
    if (tokens := min(request.generated, wanted)) > result.output_tokens:
        result.deliveries.append(now)
        result.output_tokens, result.ended = tokens, now
        result.prompt_tokens, result.cached_tokens = request.prompt_length, request.cached or 0
    if request.finish_reason == "abort":
        result.error, result.ended = str(request.fault or "aborted"), now


def _check_whole(requests: Sequence[Request], preemptions: int) -> None:
    if fault := next((request.fault for request in requests if request.fault), None):
        raise FlashjaxError(f"a sequence of the batch was aborted because {fault}")
    if preemptions:
        raise FlashjaxError("the cache cannot hold the batch; lower it or raise --num-pages")
    if any(request.finish_reason for request in requests):
        raise FlashjaxError(
            "a sequence reached max_model_len while it kept the batch whole for a slower one; "
            "raise --max-model-len"
        )
