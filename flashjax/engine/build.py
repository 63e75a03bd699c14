"""Putting an engine together."""

import sys
from collections.abc import Callable

from flashjax.cache.layout import CacheLayout
from flashjax.cache.offload.manager import Offload
from flashjax.cache.offload.stores import DiskStore, writable_folder
from flashjax.cache.replay import Replay
from flashjax.engine.core import Engine
from flashjax.engine.multihost import BroadcastingRunner, run_follower
from flashjax.engine.runner.kv_copy import warmup_copies
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.scheduler.data_parallel import DataParallelScheduler
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.scheduler import Scheduler
from flashjax.engine.scheduler.spec_decode import DraftPlanner, StepTimes, propose_ngram
from flashjax.inputs.engram import NgramHasher
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning.limits import SchedulerConfig
from flashjax.runtime.device import hosts_of
from flashjax.utils.log import logger


def assemble(
    model: Transformer,
    hasher: NgramHasher | None,
    limits: SchedulerConfig,
    options: Options,
    fingerprint: Callable[[], bytes] | None = None,
) -> Engine:
    """`fingerprint` tells this engine's state from any other's, and only a folder needs it."""
    hosts = hosts_of(options)
    runner = (BroadcastingRunner if hosts and hosts.leads else ModelRunner)(model, hasher, limits)
    if hosts:
        hosts.barrier()
    if options.warmup:
        runner.warm_up()
    if hosts and isinstance(runner, BroadcastingRunner):
        runner.lead(hosts)
    elif hosts:
        logger.info("this host follows the first, until that one ends")
        run_follower(runner, hosts)
        sys.exit()
    replay = Replay(model.config, options.decoder_replay)
    offload = _offload(options, runner.layout, fingerprint)
    if offload and options.warmup:
        runner.run([], list(warmup_copies(runner.layout)))
    sizes = limits.block_size, limits.num_pages, limits.num_snapshots
    schedulers = [
        Scheduler(limits, KVCacheManager(replay, *sizes, offload)) for _ in range(limits.ranks)
    ]
    drafts = limits.num_drafts
    speculation = DraftPlanner(
        limits,
        propose_ngram if drafts and options.speculative_method == "ngram" else None,
        StepTimes(runner.sizes, limits.ranks) if drafts and options.adaptive_verification else None,
    )
    scheduler = DataParallelScheduler(schedulers) if limits.ranks > 1 else schedulers[0]
    return Engine(scheduler, runner, speculation, offload)


def _offload(
    options: Options, layout: CacheLayout, fingerprint: Callable[[], bytes] | None
) -> Offload | None:
    folder = None
    if options.kv_offloading_dir is not None:
        assert fingerprint is not None
        capacity = int(options.kv_offloading_dir_size * 2**30)
        folder = DiskStore(writable_folder(options.kv_offloading_dir), fingerprint(), capacity)
    if not (folder or options.kv_offloading_size):
        return None
    return Offload(int(options.kv_offloading_size * 2**30), folder, len(layout.abstract().windows))
