"""Putting an engine together."""

import sys
from collections.abc import Callable

from flashjax.cache.layout import CacheLayout
from flashjax.cache.offload.manager import Offload
from flashjax.cache.offload.stores import Folder, writable_folder
from flashjax.cache.replay import Replay
from flashjax.engine.core import Engine
from flashjax.engine.multihost import LeadingRunner, follow
from flashjax.engine.runner.kv_copy import rehearsal
from flashjax.engine.runner.model_runner import Runner
from flashjax.engine.scheduler.data_parallel import Ranks
from flashjax.engine.scheduler.kv_cache_manager import Residency
from flashjax.engine.scheduler.scheduler import Scheduler
from flashjax.engine.scheduler.spec_decode import Speculation, StepTimes, look_up
from flashjax.inputs.engram import NgramHasher
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning.limits import Limits
from flashjax.runtime.device import hosts_of
from flashjax.utils.log import logger


def assemble(
    model: Transformer,
    hasher: NgramHasher | None,
    limits: Limits,
    options: Options,
    identity: Callable[[], bytes] | None = None,
) -> Engine:
    """`identity` tells this engine's state from any other's, and only a folder needs it."""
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
    offload = _offload(options, runner.layout, identity)
    if offload and options.warmup:
        runner.run([], list(rehearsal(runner.layout)))
    sizes = limits.block_size, limits.num_pages, limits.num_snapshots
    schedulers = [
        Scheduler(limits, Residency(replay, *sizes, offload)) for _ in range(limits.ranks)
    ]
    drafts = limits.num_drafts
    speculation = Speculation(
        limits,
        look_up if drafts and options.speculative_method == "ngram" else None,
        StepTimes(runner.sizes, limits.ranks) if drafts and options.adaptive_verification else None,
    )
    scheduler = Ranks(schedulers) if limits.ranks > 1 else schedulers[0]
    return Engine(scheduler, runner, speculation, offload)


def _offload(
    options: Options, layout: CacheLayout, identity: Callable[[], bytes] | None
) -> Offload | None:
    folder = None
    if options.kv_offloading_dir is not None:
        assert identity is not None
        capacity = int(options.kv_offloading_dir_size * 2**30)
        folder = Folder(writable_folder(options.kv_offloading_dir), identity(), capacity)
    if not (folder or options.kv_offloading_size):
        return None
    return Offload(int(options.kv_offloading_size * 2**30), folder, len(layout.abstract().windows))
