"""Prometheus metrics, under vLLM's names wherever it has them."""

import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.monitoring
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flashjax.cache.offload.manager import Offload
from flashjax.engine.core import EngineStats
from flashjax.engine.request import Request
from flashjax.engine.step import DecodedTokens, RequestOutput
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.log import logger
from serving.rank_metrics import RankMetrics

_HTTP_SECONDS = 0.1, 0.5, 1
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@dataclasses.dataclass(eq=False)
class RequestStats:
    """One sequence's timestamps and token count so far."""

    prompt_length: int
    arrived: float
    max_tokens: int = 0
    rank: int = 0
    admitted: float | None = None
    first_token: float | None = None
    last_token: float = 0
    first_tokens: int = 0  # Those that came with the first.
    tokens: int = 0

    @classmethod
    def of(cls, request: Request, arrived: float) -> Self:
        return cls(request.prompt_length, arrived, request.max_length - request.prompt_length)


class KVTransferMetrics(NamedTuple):
    tokens: Any
    failures: Callable[[str], Any]


class Metrics:
    """Owns the Prometheus registry. The engine thread records, and the event loop reads."""

    def __init__(self, model_name: str) -> None:
        self.registry, self._model_name = CollectorRegistry(), model_name
        ProcessCollector(registry=self.registry)
        self._families: dict[str, Any] = {}
        self._ranks: list[RankMetrics] = []
        self._has_external_cache = False
        self._http_requests = Counter(
            "http_requests",
            "HTTP requests, but for probes. As in vLLM, a status is like 2xx; code is exact.",
            ["handler", "method", "status", "code"],
            registry=self.registry,
        )
        self._http_seconds = Histogram(
            "http_request_duration_seconds",
            "From a request's arrival to the end of its response.",
            ["handler", "method"],
            buckets=_HTTP_SECONDS,
            registry=self.registry,
        )
        self._compiles = self._family(Counter, "flashjax_compiles", "Executables built or read.")()
        self._logged = time.monotonic(), 0.0, 0.0
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)

    def start(self, limits: SchedulerConfig, has_external_cache: bool = False) -> None:
        """Add the engine's metrics, whose buckets depend on its limits."""
        self._has_external_cache = has_external_cache
        facts = {
            "block_size": limits.block_size,
            "num_gpu_blocks": limits.num_pages,
            "enable_prefix_caching": bool(limits.num_snapshots),
        }
        about, labels = "The KV cache of each rank.", [*facts, "engine"]
        info = Gauge("vllm:cache_config_info", about, labels, registry=self.registry)
        for rank in range(limits.ranks):
            info.labels(*facts.values(), rank).set(1)
            family = functools.partial(self._family, rank=rank)
            self._ranks.append(RankMetrics(family, limits.max_model_len))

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

    def observe_http(self, handler: str, method: str, status: int, seconds: float) -> None:
        self._http_requests.labels(handler, method, f"{status // 100}xx", status).inc()
        self._http_seconds.labels(handler, method).observe(seconds)

    def observe(self, stats: RequestStats, output: RequestOutput, began: float, now: float) -> None:
        """Record one sequence's output from the step that ran between `began` and `now`."""
        own, hit, stats.rank = self._ranks[output.rank], output.cache_hit, output.rank
        if stats.admitted is None and output.num_cached_tokens is not None:
            stats.admitted = began
            own.queue.observe(max(began - stats.arrived, 0))
            own.queries.inc(stats.prompt_length)
            own.hits.inc(hit.local)
            if self._has_external_cache:
                own.external_queries.inc(stats.prompt_length - hit.local)
                own.external_hits.inc(hit.external)
        if gained := len(output.token_ids):
            own.generated.inc(gained)
            own.step_tokens += gained
            if stats.first_token is None:
                stats.first_token, stats.first_tokens = now, gained
                own.cached.inc(sum(hit))
                own.step_tokens += stats.prompt_length - sum(hit)  # vLLM also counts them only now.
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
            own.max_tokens.observe(stats.max_tokens)
            if stats.admitted is not None:
                own.inference.observe(now - stats.admitted)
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
            self._ranks[rank].step_tokens += gained * sequences
            self._ranks[rank].count_drafts(drafted, gained - 1, sequences)

    def observe_choices(self, sequences: Sequence[RequestStats], n: int) -> None:
        """Record a finished request's prompts, each of which has `n` of these sequences."""
        for choices in itertools.batched(sequences, n):
            own = self._ranks[choices[0].rank]
            own.n.observe(n)
            own.longest.observe(max(each.tokens for each in choices))

    def end_step(self) -> None:
        for own in self._ranks:
            if own.step_tokens:
                own.step.observe(own.step_tokens)
                own.step_tokens = 0

    def observe_engine(self, stats: EngineStats, num_held: int = 0) -> None:
        """Sequences that the engine has not been given yet count as waiting on the first rank."""
        for rank, each in enumerate(stats.ranks):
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
        hits = total("hits") + total("external_hits")
        if prompt or generated or total("running"):
            logger.info(
                f"prompt {prompt / seconds:.0f} tokens/s, generation {generated / seconds:.0f} "
                f"tokens/s, {total('running'):.0f} running, {total('waiting'):.0f} "
                f"waiting, KV cache {total('usage') / len(self._ranks):.1%} used, prefix hits "
                f"{hits / max(total('queries'), 1):.0%}, drafts accepted "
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
