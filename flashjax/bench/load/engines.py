"""Engines to measure. They share one copy of the weights."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.monitoring

from flashjax.bench.load.driver import run_load
from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import RequestResult, Row
from flashjax.bench.roofline import Roofline
from flashjax.engine.core import Engine
from flashjax.engine.loader import Loader
from flashjax.errors import FlashjaxError
from flashjax.model.repack import describe_activations
from flashjax.options import Options
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.memory import choose_limits
from flashjax.utils.log import logger

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"  # Also for code found on disk.
_MOST_TRIES = 8


class Engines:
    """Owns a loader, and builds engines from it for the benchmarks, on the main thread.

    No weights are read until the first engine, so a bad workload is refused early.
    """

    def __init__(self, model: str, options: Options) -> None:
        # Random tokens say nothing of which experts a user's requests take.
        self.options = options
        self._loader = Loader.from_checkpoint(model, options, keeps_counts=False)
        self.config, self.limits = self._loader.model.config, self.limits_for(options)

    def limits_for(self, options: Options) -> SchedulerConfig:
        return choose_limits(self._loader.model, options, self._loader.free_after_loading)

    def check(self, workload: Workload) -> None:
        if workload.prompt_len + workload.output_len > self.limits.max_model_len:
            raise FlashjaxError(
                f"a prompt of {workload.prompt_len} tokens and a reply of {workload.output_len} "
                f"exceed max_model_len, {self.limits.max_model_len}; shorten them or raise it"
            )

    @functools.cached_property
    def roofline(self) -> Roofline:
        return Roofline(self._loader.model, self.options)

    @property
    def facts(self) -> Row:
        limits, options, on_host = self.limits, self.options, self._loader.experts != "device"
        return {
            "model": self._loader.name,
            "kernels": str(self._loader.model.execution.backend),
            **self.roofline.facts,
            "activations": describe_activations(self._loader.model),
            "kv_cache_dtype": options.kv_cache_dtype,
            "engram": self._loader.engram,
            "experts": self._loader.experts,
            **({"device_expert_share": limits.device_expert_share} if on_host else {}),
            "decoder_replay": options.decoder_replay,
            "enable_prefix_caching": options.enable_prefix_caching,
            "max_num_seqs": limits.max_num_seqs,
            "max_num_batched_tokens": limits.max_num_batched_tokens,
            "num_speculative_tokens": limits.num_drafts,
        }

    def running(self, options: Options) -> contextlib.closing[Engine]:
        """Build an engine. Close it before the next, since its KV cache may fill the device."""
        self.roofline  # noqa: B018  Measuring it needs memory that the weights are about to take.
        return contextlib.closing(Engine.from_options(self._loader, options))

    def run_loads(self, options: Options, loads: Sequence[Workload]) -> list[list[RequestResult]]:
        """Send each workload's requests through one engine."""
        for workload in loads:
            self.check(workload)
        # Random arrivals hit other batch buckets in each run, so repeating would not settle.
        if any(math.isfinite(workload.request_rate) for workload in loads):
            options = dataclasses.replace(options, warmup=True)
        with self.running(options) as engine:
            return [without_compiling(functools.partial(run_load, engine, w)) for w in loads]


def without_compiling[T](run: Callable[[], T]) -> T:
    """Repeat a run until nothing compiles in it. Only running shows which buckets it needs."""
    compiles = []

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        if event == _COMPILE_EVENT:
            compiles.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for _ in range(_MOST_TRIES):
            compiles.clear()
            result = run()
            if not compiles:
                return result
            logger.info("that run had to compile, so it is repeated")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    raise FlashjaxError(f"{_MOST_TRIES} runs in a row had to compile; add --warmup")
