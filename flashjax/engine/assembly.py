"""Putting an engine together."""

import sys

from flashjax.device import hosts_of
from flashjax.engine.core import Engine
from flashjax.engine.following import LeadingRunner, follow
from flashjax.engine.ranks import Ranks
from flashjax.engine.replay import Replay
from flashjax.engine.residency import Residency
from flashjax.engine.runner import Runner
from flashjax.engine.scheduler import Limits, Scheduler
from flashjax.engine.speculation import Speculation, StepTimes, look_up
from flashjax.inputs.engram import NgramHasher
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.report import logger


def assemble(
    model: Transformer, hasher: NgramHasher | None, limits: Limits, options: Options
) -> Engine:
    hosts = hosts_of(options)
    runner = (LeadingRunner if hosts and hosts.leads else Runner)(model, hasher, limits)
    if hosts:
        hosts.meet()
    if options.warmup:
        runner.warm_up()
    if hosts and isinstance(runner, LeadingRunner):
        runner.lead(hosts)
    elif hosts:
        logger.info("this host follows the first, until that one ends")
        follow(runner, hosts)
        sys.exit()
    replay = Replay(model.config, options.decoder_replay)
    schedulers = [
        Scheduler(
            limits, Residency(replay, limits.block_size, limits.num_pages, limits.num_snapshots)
        )
        for _ in range(limits.ranks)
    ]
    drafts = limits.num_drafts
    speculation = Speculation(
        limits,
        look_up if drafts and options.speculative_method == "ngram" else None,
        StepTimes(runner.sizes, limits.ranks) if drafts and options.adaptive_verification else None,
    )
    return Engine(Ranks(schedulers) if limits.ranks > 1 else schedulers[0], runner, speculation)
