"""Putting an engine together."""

from flashjax.engine.core import Engine
from flashjax.engine.replay import Replay
from flashjax.engine.residency import Residency
from flashjax.engine.runner import Runner
from flashjax.engine.scheduler import Limits, Scheduler
from flashjax.engine.speculation import Speculation, StepTimes, look_up
from flashjax.inputs.engram import NgramHasher
from flashjax.model.transformer import Transformer
from flashjax.options import Options


def assemble(
    model: Transformer, hasher: NgramHasher | None, limits: Limits, options: Options
) -> Engine:
    runner = Runner(model, hasher, limits)
    if options.warmup:
        runner.warm_up()
    replay = Replay(model.config, options.decoder_replay)
    residency = Residency(replay, limits.block_size, limits.num_pages, limits.num_snapshots)
    drafts = limits.num_drafts
    speculation = Speculation(
        limits,
        look_up if drafts and options.speculative_method == "ngram" else None,
        StepTimes(runner.sizes) if drafts and options.adaptive_verification else None,
    )
    return Engine(Scheduler(limits, residency), runner, speculation)
