"""Loading a model, and building an engine's parts around it."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from jax.profiler import TraceAnnotation

from flashjax.cache.layout import CacheLayout
from flashjax.cache.offload.manager import Offload
from flashjax.cache.offload.stores import DiskStore, writable_folder
from flashjax.cache.replay import Replay
from flashjax.cache.serialization import HostKV
from flashjax.engine.expert_tuning import expert_facts, tune_for_host
from flashjax.engine.input_processor import InputProcessor
from flashjax.engine.loader import Loader
from flashjax.engine.multihost import BroadcastingRunner, run_follower
from flashjax.engine.runner.kv_copy import warmup_copies
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.runner.padding import buckets
from flashjax.engine.runner.warmup import warm_up
from flashjax.engine.scheduler.data_parallel import DataParallelScheduler
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.spec_decode import DraftPlanner, StepTimes, propose_ngram
from flashjax.engine.step import SchedulerOutput
from flashjax.engine.weight_update import WeightUpdater
from flashjax.model.repack import describe_activations
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.memory import choose_limits, engine_bytes
from flashjax.runtime.device import hosts_of
from flashjax.utils.log import logger, stage

type AnyRunner = ModelRunner | BroadcastingRunner
type ModelSource = str | os.PathLike[str] | Transformer | Loader
"""A folder, a Hub id or "demo"; a module from `load`; or a loader that engines share."""


class Description(NamedTuple):
    """What the start-up line and an LLM's repr say."""

    title: str
    facts: dict[str, object]

    def __str__(self) -> str:
        return f"{self.title}: {', '.join(f'{k}={value}' for k, value in self.facts.items())}"


class EngineParts(NamedTuple):
    input_processor: InputProcessor
    scheduler: DataParallelScheduler
    runner: AnyRunner
    offload: Offload | None
    cache_layout: CacheLayout
    kv_fingerprint: Callable[[], bytes]
    description: Description
    checkpoint_folder: Path | None  # None for a module.
    async_scheduling: bool
    updater: WeightUpdater


def build_parts(
    source: ModelSource, options: Options, check: Callable[[InputProcessor], object]
) -> EngineParts:
    if isinstance(source, Transformer):
        source = Loader.from_module(source, options)
    loader = source if isinstance(source, Loader) else Loader.from_checkpoint(source, options)
    limits = choose_limits(loader.model, options, loader.free_after_loading)
    check(inputs := InputProcessor(loader.model.config, loader.tokenizer, limits, options))
    model = loader.read(engine_bytes(loader.model, limits))
    if model.drafter and not options.wants_drafter:  # Another engine of this loader uses it.
        model = model.share_weights(model.execution, drafter=False)
    limits, step_seconds = tune_for_host(model, options, limits)
    logger.info("%s", description := _describe(loader, options, limits))

    copy_futures: dict[int, Future[HostKV]] = {}
    pays = not model.execution.backend.on_cpu or model.expert_host is not None
    fused = pays if options.fuse_layers is None else options.fuse_layers
    model_runner = ModelRunner(model, limits, fused, lambda op_id: copy_futures.pop(op_id, None))
    runner = _start(model_runner, options)
    fingerprint, layout = loader.kv_fingerprint(options, limits.block_size), model_runner.layout
    offload = _offload(options, layout, fingerprint)
    if offload and options.warmup:
        runner.execute(SchedulerOutput(cache_ops=warmup_copies(layout)))

    replay, drafts = Replay(model.config, options.decoder_replay), limits.num_drafts
    kv_caches = [
        KVCacheManager(limits, replay, rank, offload, copy_futures) for rank in range(limits.ranks)
    ]
    proposer = propose_ngram if drafts and options.speculative_method == "ngram" else None
    adapts = drafts and options.adaptive_verification
    # Even in one bucket more rows read more experts, so the small sizes are timed apart.
    most = limits.max_num_batched_tokens
    sizes = {*model_runner.buckets, *buckets(min(most, 64))}
    if step_seconds:  # On the host, nearly every row costs as much as the first.
        sizes |= {*range(1, min(most, 16)), *range(16, min(most, 64), 4)}
    times = StepTimes(sorted(sizes), step_seconds) if adapts else None
    planner = DraftPlanner(limits, proposer, times)
    scheduler = DataParallelScheduler(limits, kv_caches, planner, TraceAnnotation)
    return EngineParts(
        *(inputs, scheduler, runner, offload, layout, fingerprint, description, loader.folder),
        async_scheduling=options.async_scheduling,
        updater=WeightUpdater(model),
    )


def _start(runner: ModelRunner, options: Options) -> AnyRunner:
    if hosts := hosts_of(options):
        with stage("Waiting for the other hosts"):
            hosts.barrier()
    if options.warmup:
        warm_up(runner)
    if hosts and not hosts.leads:
        logger.info("this host follows the first, until that one ends")
        run_follower(runner, hosts)
        sys.exit()
    return BroadcastingRunner(runner, hosts) if hosts else runner


def _describe(loader: Loader, options: Options, limits: SchedulerConfig) -> Description:
    execution = loader.model.execution
    layout, on_a_mesh = options.layout, dict[str, object]()
    if layout.size > 1:
        on_a_mesh["layout"] = layout.flags
    if layout.tensor > 1:
        on_a_mesh["context_parallel_from"] = limits.context_parallel_from
    if layout.data > 1 and layout.expert_parallel:
        on_a_mesh["all_to_all_from"] = limits.all_to_all_from
    facts = {
        **on_a_mesh,
        "kernels": execution.backend,
        "dtype": execution.dtype,
        "activations": describe_activations(loader.model),
        "kv_cache_dtype": options.kv_cache_dtype,
        "engram": loader.engram,
        "experts": loader.experts,
        **expert_facts(loader.model, limits),
        **loader.adapter.facts,
        "max_model_len": limits.max_model_len,
        "num_pages": limits.num_pages,
        "num_speculative_tokens": limits.num_drafts,
    }
    return Description(f"{loader.name} on {execution.backend.platform}", facts)


def _offload(
    options: Options, layout: CacheLayout, fingerprint: Callable[[], bytes]
) -> Offload | None:
    disk = None
    if options.kv_offloading_dir is not None:
        capacity = int(options.kv_offloading_dir_size * 2**30)
        disk = DiskStore(writable_folder(options.kv_offloading_dir), fingerprint(), capacity)
    if not (disk or options.kv_offloading_size):
        return None
    return Offload(int(options.kv_offloading_size * 2**30), disk, len(layout.abstract().windows))
