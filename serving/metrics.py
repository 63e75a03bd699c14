"""Prometheus metrics, under vLLM's names wherever it has them."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.monitoring
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flashjax.cache.offload.manager import Offload
from flashjax.engine.core import EngineStats
from flashjax.engine.step import DecodedTokens, RequestOutput
from flashjax.utils.log import logger

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_FINISH_REASONS = "stop", "length", "abort"
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@dataclasses.dataclass(eq=False)
class RequestStats:
    """One sequence's timestamps and token count so far."""

    prompt_length: int
    arrived: float
    admitted: float | None = None
    first_token: float | None = None
    last_token: float = 0
    tokens: int = 0


class KVTransferMetrics(NamedTuple):
    tokens: Any
    failures: Callable[[str], Any]


class _RankMetrics:
    """The metrics of one data-parallel rank, which vLLM calls an engine."""

    def __init__(self, family: Callable[..., Any]) -> None:
        def gauge(name: str, about: str) -> Any:
            return family(Gauge, f"vllm:{name}", about)()

        def counter(name: str, about: str, *labels: str) -> Any:
            """With labels, the result is a function from their values to the counter."""
            by_labels = family(Counter, f"vllm:{name}", about, *labels)
            return by_labels if labels else by_labels()

        def histogram(name: str, about: str) -> Any:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            return family(Histogram, f"vllm:{name}", about, buckets=buckets)()

        self.running = gauge("num_requests_running", "Sequences that hold a slot.")
        self.waiting = gauge("num_requests_waiting", "Sequences that wait for a slot.")
        self.usage = gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")
        self.preemptions = counter("num_preemptions", "Preemptions of running sequences.")
        self.prompt = counter("prompt_tokens", "Prompt tokens processed.")
        self.generated = counter("generation_tokens", "Tokens generated.")
        self.queries = counter("prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self.hits = counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self.drafts = counter("spec_decode_num_drafts", "Speculative drafts verified.")
        self.drafted = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self.accepted_at = counter(
            "spec_decode_num_accepted_tokens_per_pos", "Accepted, by draft position.", "position"
        )
        self.finished = counter("request_success", "Finished sequences.", "finished_reason")
        self.ttft = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.itl = histogram("inter_token_latency_seconds", "Between a sequence's steps.")
        self.tpot = histogram("request_time_per_output_token_seconds", "After the first token.")
        self.e2e = histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self.queue = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self.prefill = histogram("request_prefill_time_seconds", "From the first step to a token.")
        self.decode = histogram("request_decode_time_seconds", "From the first token to the end.")
        self.prompt_length = histogram("request_prompt_tokens", "Each prompt's length.")
        self.reply_length = histogram("request_generation_tokens", "Each reply's length.")
        self.pages = family(Gauge, "flashjax_kv_cache_pages", "Pages in the KV cache.")()
        self.preempted = 0
        for reason in _FINISH_REASONS:  # An alert on a rate misses a series that starts at 1.
            self.finished(reason)

    def count_drafts(self, drafted: int, accepted: int, sequences: int = 1) -> None:
        if drafted:
            self.drafts.inc(sequences)
            self.drafted.inc(drafted * sequences)
            self.accepted.inc(accepted * sequences)
            for position in range(accepted):
                self.accepted_at(str(position)).inc(sequences)


class Metrics:
    """Owns the Prometheus registry. The engine thread records, and the event loop reads."""

    def __init__(self, model_name: str) -> None:
        self.registry, self._model_name = CollectorRegistry(), model_name
        ProcessCollector(registry=self.registry)
        self._families: dict[str, Any] = {}
        self._ranks = [_RankMetrics(self._family)]
        self._compiles = self._family(Counter, "flashjax_compiles", "Executables built or read.")()
        self._logged = time.monotonic(), 0.0, 0.0
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)

    def close(self) -> None:
        jax.monitoring.unregister_event_duration_listener(self._on_jax_event)

    def watch_kv_transfer(self, held_bytes: Callable[[], int]) -> KVTransferMetrics:
        def family(kind: Any, name: str, about: str, *labels: str) -> Any:
            return self._family(kind, f"flashjax_kv_transfer_{name}", about, *labels)

        family(Gauge, "held_bytes", "KV cache in transit.")().set_function(held_bytes)
        failures = family(Counter, "failures", "KV transfers that failed.", "reason")
        for reason in "failed", "expired", "forged", "mismatched":
            failures(reason)
        return KVTransferMetrics(family(Counter, "tokens", "Prompt tokens received.")(), failures)

    def watch_offload(self, offload: Offload) -> None:
        held = self._family(Gauge, "flashjax_kv_offload_bytes", "Offloaded KV cache.", "tier")
        held("host").set_function(lambda: offload.host.size)
        held("folder").set_function(lambda: offload.folder.files.size if offload.folder else 0)
        restored = self._family(Counter, "flashjax_kv_offload_restored_bytes", "KV restored.")
        offload.on_restore = restored().inc

    def observe(self, stats: RequestStats, output: RequestOutput, began: float, now: float) -> None:
        """Record one sequence's output from the step that ran between `began` and `now`."""
        own = self._ranks[output.rank]
        if stats.admitted is None and output.num_cached_tokens is not None:
            stats.admitted = began
            own.queue.observe(max(began - stats.arrived, 0))
            own.queries.inc(stats.prompt_length)
            own.hits.inc(output.num_cached_tokens)
        if gained := len(output.token_ids):
            own.generated.inc(gained)
            if stats.first_token is None:
                stats.first_token = now
                own.ttft.observe(now - stats.arrived)
                own.prefill.observe(now - (stats.admitted or now))
                own.prompt.inc(stats.prompt_length)
            else:
                own.itl.observe(now - stats.last_token)
            stats.tokens, stats.last_token = stats.tokens + gained, now
        own.count_drafts(output.num_draft_tokens, output.num_accepted_tokens)
        if output.finish_reason:
            own.finished(output.finish_reason).inc()
            own.e2e.observe(now - stats.arrived)
            own.prompt_length.observe(stats.prompt_length)
            own.reply_length.observe(stats.tokens)
            if stats.first_token is not None:
                own.decode.observe(now - stats.first_token)
                if stats.tokens > 1:
                    own.tpot.observe((now - stats.first_token) / (stats.tokens - 1))

    def observe_decoded(
        self, each: Sequence[RequestStats | None], decoded: DecodedTokens, now: float
    ) -> None:
        """As `observe`, with each counter raised once for all the sequences that fared alike."""
        alike = []
        for stats, _, rank, tokens, drafted in zip(each, *decoded, strict=True):
            if stats:
                self._ranks[rank].itl.observe(now - stats.last_token)
                stats.tokens, stats.last_token = stats.tokens + len(tokens), now
                alike.append((rank, len(tokens), drafted))
        for (rank, gained, drafted), sequences in collections.Counter(alike).items():
            self._ranks[rank].generated.inc(gained * sequences)
            self._ranks[rank].count_drafts(drafted, gained - 1, sequences)

    def observe_engine(self, stats: EngineStats, num_held: int = 0) -> None:
        """Sequences that the engine has not been given yet count as waiting on the first rank."""
        for rank, each in enumerate(stats.ranks):
            if rank == len(self._ranks):
                self._ranks.append(_RankMetrics(functools.partial(self._family, rank=rank)))
            own = self._ranks[rank]
            own.running.set(each.num_running)
            own.waiting.set(each.num_waiting + (0 if rank else num_held))
            own.pages.set(each.num_pages)
            own.usage.set(each.num_used_pages / each.num_pages)
            own.preemptions.inc(each.num_preemptions - own.preempted)
            own.preempted = each.num_preemptions

    def log_every(self, interval: float) -> None:
        """Log the throughput if `interval` seconds have passed, unless the engine was idle."""
        if time.monotonic() - self._logged[0] < interval:
            return

        def total(name: str) -> float:
            return sum(getattr(rank, name).collect()[0].samples[0].value for rank in self._ranks)

        now = time.monotonic(), total("prompt"), total("generated")
        seconds, prompt, generated = (a - b for a, b in zip(now, self._logged, strict=True))
        self._logged = now
        if prompt or generated or total("running"):
            logger.info(
                f"prompt {prompt / seconds:.0f} tokens/s, generation {generated / seconds:.0f} "
                f"tokens/s, {total('running'):.0f} running, {total('waiting'):.0f} "
                f"waiting, KV cache {total('usage') / len(self._ranks):.1%} used, prefix hits "
                f"{total('hits') / max(total('queries'), 1):.0%}, drafts accepted "
                f"{total('accepted') / max(total('drafted'), 1):.0%}"
            )

    def _family(
        self, kind: Any, name: str, about: str, *labels: str, rank: int = 0, **options: Any
    ) -> Any:
        """A function from the values of `labels` to a metric."""
        if name not in self._families:
            names = ["model_name", "engine", *labels]
            self._families[name] = kind(name, about, names, registry=self.registry, **options)
        with_labels = functools.partial(self._families[name].labels, self._model_name, str(rank))
        return functools.cache(with_labels)

    def _on_jax_event(self, event: str, duration_secs: float, **_: Any) -> None:
        if event == _COMPILE_EVENT:
            self._compiles.inc()
