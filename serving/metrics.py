"""Prometheus metrics, under vLLM's names wherever it has them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.monitoring
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flashjax.cache.offload import Offload
from flashjax.engine.ranks import Ranks
from flashjax.engine.request import Request
from flashjax.engine.scheduler import Scheduler
from flashjax.report import logger

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@dataclasses.dataclass(eq=False)
class Timeline:
    """What has been counted of one sequence."""

    request: Request
    arrived: float
    admitted: float | None = None
    first_token: float | None = None
    last_token: float = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0


class HandOvers(NamedTuple):
    tokens: Any
    failures: Callable[[str], Any]


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._labels = {"model_name": model_name, "engine": "0"}

        def gauge(name: str, about: str) -> Any:
            return self._family(Gauge, f"vllm:{name}", about)()

        def counter(name: str, about: str) -> Any:
            return self._family(Counter, f"vllm:{name}", about)()

        def histogram(name: str, about: str) -> Any:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            return self._family(Histogram, f"vllm:{name}", about, buckets=buckets)()

        self._running = gauge("num_requests_running", "Sequences that hold a slot.")
        self._waiting = gauge("num_requests_waiting", "Sequences that wait for one.")
        self._usage = gauge("kv_cache_usage_perc", "The share of pages in use, from 0 to 1.")
        self._preemptions = counter("num_preemptions", "Sequences sent back to the queue.")
        self._prompt = counter("prompt_tokens", "Prompt tokens taken in.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens that were not run again.")
        self._drafts = counter("spec_decode_num_drafts", "Blocks of drafts verified.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Drafts verified.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Drafts accepted.")
        self._accepted_at = self._family(
            Counter,
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafts accepted, by their place in the block.",
            "position",
        )
        self._finished = self._family(
            Counter, "vllm:request_success", "Sequences that have ended.", "finished_reason"
        )
        self._ttft = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._itl = histogram("inter_token_latency_seconds", "Between a sequence's steps.")
        self._tpot = histogram("request_time_per_output_token_seconds", "For each later token.")
        self._e2e = histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to admission.")
        self._prefill = histogram("request_prefill_time_seconds", "From admission to a token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the end.")
        self._prompt_length = histogram("request_prompt_tokens", "Each prompt's length.")
        self._reply_length = histogram("request_generation_tokens", "Each reply's length.")
        self._pages = self._family(Gauge, "flashjax_kv_cache_pages", "Pages in the cache.")()
        self._compiles = self._family(Counter, "flashjax_compiles", "Executables built or read.")()
        self._preempted, self._logged = 0, (time.monotonic(), 0.0, 0.0)
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)

    def close(self) -> None:
        jax.monitoring.unregister_event_duration_listener(self._on_jax_event)

    def hand_overs(self, held_bytes: Callable[[], int]) -> HandOvers:
        def family(kind: Any, name: str, about: str, *labels: str) -> Any:
            return self._family(kind, f"flashjax_kv_transfer_{name}", about, *labels)

        family(Gauge, "held_bytes", "State that is on its way.")().set_function(held_bytes)
        failures = family(Counter, "failures", "Hand-overs that came to nothing.", "reason")
        for reason in "failed", "expired", "forged", "mismatched":
            failures(reason)
        return HandOvers(family(Counter, "tokens", "Prompt tokens received.")(), failures)

    def watch_offload(self, offload: Offload) -> None:
        held = self._family(Gauge, "flashjax_kv_offload_bytes", "Offloaded state.", "tier")
        held("host").set_function(lambda: offload.host.size)
        held("folder").set_function(lambda: offload.folder.files.size if offload.folder else 0)
        restored = self._family(Counter, "flashjax_kv_offload_restored_bytes", "State put back.")
        offload.on_restore = restored().inc

    def observe(self, line: Timeline, step_began: float, now: float) -> bool:
        """Count what a step did for a sequence, and say whether it gained anything."""
        request = line.request
        if line.admitted is None and request.cached is not None:
            line.admitted = step_began
            self._queue.observe(max(step_began - line.arrived, 0))
            self._queries.inc(request.prompt_length)
            self._hits.inc(request.cached)
        if gained := request.generated - line.tokens:
            self._generated.inc(gained)
            if line.first_token is None:
                line.first_token = now
                self._ttft.observe(now - line.arrived)
                self._prefill.observe(now - (line.admitted or now))
                self._prompt.inc(request.prompt_length)
            else:
                self._itl.observe(now - line.last_token)
            line.tokens, line.last_token = request.generated, now
        if request.drafted > line.drafted:
            self._drafts.inc()
            self._drafted.inc(request.drafted - line.drafted)
            self._accepted.inc(request.accepted - line.accepted)
            for position in range(request.accepted - line.accepted):
                self._accepted_at(str(position)).inc()
            line.drafted, line.accepted = request.drafted, request.accepted
        return gained > 0

    def observe_end(self, line: Timeline, now: float) -> None:
        self._finished(line.request.finish_reason).inc()
        self._e2e.observe(now - line.arrived)
        self._prompt_length.observe(line.request.prompt_length)
        self._reply_length.observe(line.tokens)
        if line.first_token is not None:
            self._decode.observe(now - line.first_token)
            if line.tokens > 1:
                self._tpot.observe((now - line.first_token) / (line.tokens - 1))

    def observe_engine(self, scheduler: Scheduler | Ranks, waiting: int) -> None:
        self._running.set(len(scheduler.running))
        self._waiting.set(waiting)
        self._pages.set(scheduler.pages.capacity)
        self._usage.set(1 - scheduler.pages.available / scheduler.pages.capacity)
        self._preemptions.inc(scheduler.preemptions - self._preempted)
        self._preempted = scheduler.preemptions

    def log(self) -> None:
        """One line, unless the engine has been idle since the last."""
        now = time.monotonic(), _value(self._prompt), _value(self._generated)
        seconds, prompt, generated = (a - b for a, b in zip(now, self._logged, strict=True))
        self._logged = now
        if prompt or generated or _value(self._running):
            logger.info(
                f"prompt {prompt / seconds:.0f} tokens/s, generation {generated / seconds:.0f} "
                f"tokens/s, {_value(self._running):.0f} running, {_value(self._waiting):.0f} "
                f"waiting, cache {_value(self._usage):.1%} in use, prefix hits "
                f"{_value(self._hits) / max(_value(self._queries), 1):.0%}, drafts accepted "
                f"{_value(self._accepted) / max(_value(self._drafted), 1):.0%}"
            )

    def _family(self, kind: Any, name: str, about: str, *labels: str, **options: Any) -> Any:
        """A function from the values of `labels` to a metric."""
        family = kind(name, about, [*self._labels, *labels], registry=self.registry, **options)
        return functools.cache(functools.partial(family.labels, *self._labels.values()))

    def _on_jax_event(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILE_EVENT:
            self._compiles.inc()


def _value(metric: Any) -> float:
    return next(iter(metric.collect())).samples[0].value
