"""The roofline: the best rate that a machine could reach for a model, given its peak rates."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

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


def config_of(
    name: str | None, revision: str | None = None, download_dir: str | Path | None = None
) -> ModelConfig:
    """Read a checkpoint's config. With no name, return the full checkpoint's."""
    return (
        RELEASE
        if name is None
        else read_config(Source(name, revision, download_dir).folder / CONFIG)
    )


def abstract_model(name: str | None, options: Options) -> Transformer:
    """Start JAX, and build a model that has shapes but no weights."""
    execution = execution_config(options, start_jax(options))
    config = config_of(name, options.revision, options.download_dir)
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
    """Holds a model's work and the machine's peak rates, to compare measured rates with."""

    def __init__(
        self, model: Transformer, options: Options, peaks: PeakRates | None = None
    ) -> None:
        """Without `peaks` this measures them, so call it before the weights fill the memory."""
        self.work = ModelWork(model, options.decoder_replay)
        self.peaks = peaks or measure_peak_rates(model.execution)
        self.facts = machine_facts(model.execution, self.peaks)

    def compare(self, work: Work, tokens: float, rate: float) -> Row:
        """Compare the measured `rate` with the roofline of `tokens` that need this `work`."""
        best = tokens / self.peaks.seconds(work)
        return {"tokens_per_s": best, "share": rate / best, "bound": self.peaks.bound(work)}

    def compare_load(self, results: Sequence[RequestResult], rate: float) -> Row | None:
        """Compare a load's output rate with the roofline, were every step at peak concurrency.

        Chunked prefill shares the weight reads of decode steps, so only its FLOPs are added.
        """
        if not (answered := [result for result in results if not result.error]):
            return None
        tokens = sum(result.output_tokens for result in answered)
        steps_of_each = [len(result.deliveries) - 1 for result in answered]
        steps = max(sum(steps_of_each) / max(peak_concurrency(answered), 1), *steps_of_each)
        decode = self.work.decode(tokens - len(answered), steps)
        prefill = self.work.prefill((t.prompt_tokens, t.cached_tokens) for t in answered)
        work = Work(max(decode.bytes, prefill.bytes), decode.flops + prefill.flops)
        return self.compare(work, tokens, rate)
