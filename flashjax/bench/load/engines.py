"""Engines to measure. They share one copy of the weights."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator

import jax.monitoring

from flashjax.bench.load.metrics import Row
from flashjax.bench.load.workload import Workload
from flashjax.bench.roofline import Roofline
from flashjax.engine.build import assemble
from flashjax.engine.core import Engine
from flashjax.engine.input_processor import InputProcessor
from flashjax.engine.loader import Adopter, Loader
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.memory import choose_limits
from flashjax.utils.log import logger

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"  # Also for code found on disk.
_MOST_TRIES = 8


class Engines:
    """Made from the small files alone, so that a workload is checked before any long work."""

    def __init__(self, model: str, options: Options) -> None:
        self.options, self._loader = options, Loader(model, options)
        self.config, self.limits = self._loader.config, self.limits_for(options)
        self.requests = InputProcessor(
            self.config, self._loader.tokenizer, self.limits.max_model_len, takes_images=False
        )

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
        limits, options = self.limits, self.options
        return {
            "model": self._loader.name,
            "kernels": str(self._loader.model.execution.backend),
            **self.roofline.facts,
            "kv_cache_dtype": options.kv_cache_dtype,
            "engram": self._loader.engram,
            "decoder_replay": options.decoder_replay,
            "enable_prefix_caching": options.enable_prefix_caching,
            "max_num_seqs": limits.max_num_seqs,
            "max_num_batched_tokens": limits.max_num_batched_tokens,
            "num_speculative_tokens": limits.num_drafts,
        }

    @contextlib.contextmanager
    def running(self, options: Options) -> Iterator[Engine]:
        """One at a time, since an engine's cache may fill the device."""
        model = self._model
        if hasattr(model, "drafter") and not options.wants_drafter:  # It would still run.
            # The weights are the checkpoint's, so unlike a module's they keep its folder.
            adopted = dataclasses.replace(options, engram="auto", kv_offloading_dir=None)
            model = Adopter(model, adopted).read()
        limits = self.limits_for(options)
        fingerprint = self._loader.fingerprint(options, limits.block_size)
        engine = assemble(model, self._loader.hasher, limits, options, fingerprint)
        try:
            yield engine
        finally:
            engine.close()
            gc.collect(0)

    @functools.cached_property
    def _model(self) -> Transformer:
        self.roofline  # noqa: B018  It needs memory that the weights are about to take.
        return self._loader.read()


def without_compiling[T](run: Callable[[], T]) -> T:
    """Repeat a run until nothing compiles in it. Only running shows which sizes it needs."""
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
