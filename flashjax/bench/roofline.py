"""The best that a machine could do for a model, to set beside what was measured."""

import dataclasses
from collections.abc import Sequence

import jax

from flashjax.bench.metrics import RequestResult, Row, peak_concurrency
from flashjax.bench.peak_rates import PeakRates, measure_peak_rates
from flashjax.checkpoint.config_file import read_config
from flashjax.checkpoint.source import CONFIG, Source
from flashjax.config import RELEASE, ModelConfig
from flashjax.engine.loader import execution_config
from flashjax.model.transformer import ExecutionConfig, Transformer
from flashjax.options import Options
from flashjax.planning.flops import ModelWork, Work
from flashjax.runtime.device import make_mesh, start_jax


def config_of(name: str | None, revision: str | None = None) -> ModelConfig:
    """A checkpoint's, or with no name the release's."""
    return RELEASE if name is None else read_config(Source(name, revision).folder / CONFIG)


def abstract_model(name: str | None, options: Options) -> Transformer:
    """It needs no weights."""
    execution = execution_config(options, start_jax(options))
    config = config_of(name, options.revision)
    return Transformer(config, dataclasses.replace(execution, mesh=make_mesh(options)))


def machine_facts(execution: ExecutionConfig, peaks: PeakRates) -> Row:
    return {
        "device": jax.local_devices()[0].device_kind,
        "devices": execution.mesh.size,
        "jax": jax.__version__,
        "dtype": execution.dtype,
        "ceilings": peaks._asdict(),
    }


class Roofline:
    def __init__(
        self, model: Transformer, options: Options, peaks: PeakRates | None = None
    ) -> None:
        """Unless the ceilings are known, this should come before the weights fill the memory."""
        self.work = ModelWork(model, options.decoder_replay)
        self.peaks = peaks or measure_peak_rates(model.execution)
        self.facts = machine_facts(model.execution, self.peaks)

    def beside(self, work: Work, tokens: float, rate: float) -> Row:
        """For some tokens that need this work, and came at this rate."""
        best = tokens / self.peaks.seconds(work)
        return {"tokens_per_s": best, "share": rate / best, "bound": self.peaks.bound(work)}

    def beside_load(self, results: Sequence[RequestResult], rate: float) -> Row | None:
        """For the rate of output tokens, had every step been as full as the run's busiest moment.

        A prompt can ride on the reads of decoding steps, so only its arithmetic is added.
        """
        if not (answered := [result for result in results if not result.error]):
            return None
        tokens = sum(result.output_tokens for result in answered)
        steps_of_each = [len(result.deliveries) - 1 for result in answered]
        steps = max(sum(steps_of_each) / max(peak_concurrency(answered), 1), *steps_of_each)
        decode = self.work.decode(tokens - len(answered), steps)
        prefill = self.work.prefill((t.prompt_tokens, t.cached_tokens) for t in answered)
        work = Work(max(decode.bytes, prefill.bytes), decode.flops + prefill.flops)
        return self.beside(work, tokens, rate)
