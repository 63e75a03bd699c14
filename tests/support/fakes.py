"""A scheduler with no engine, and a runner with no model."""

import dataclasses
import time
from collections import Counter

from flashjax.cache.replay import Replay
from flashjax.config import RELEASE
from flashjax.engine.scheduler.data_parallel import DataParallelScheduler
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.spec_decode import DraftPlanner
from flashjax.engine.step import PendingOutput, RunnerOutput


def scheduler_for(limits):
    replay, futures = Replay(dataclasses.replace(RELEASE, sliding_window=2), "exact"), {}
    caches = [KVCacheManager(limits, replay, rank, None, futures) for rank in range(limits.ranks)]
    return DataParallelScheduler(limits, caches, DraftPlanner(limits, None, None))


def step_without_a_model(scheduler):
    """Every request that samples gets a 3."""
    plan = scheduler.schedule()
    outputs = scheduler.update(plan, RunnerOutput({s.id: [3] for s in plan.scheduled if s.samples}))
    scheduler.acknowledge({})
    scheduler.free_finished()
    return outputs


def say(engine, monkeypatch, tokens):
    """Makes the model reply with these tokens, with no grammar to stop it."""
    plans, said, runner = [], Counter(), engine.runner

    def sample(_):
        time.sleep(0.001)  # So that a stream is read between tokens.
        ids = [each.id for each in plans[-1].scheduled if each.samples]
        said.update(ids)
        return PendingOutput(lambda: RunnerOutput({key: [tokens[said[key] - 1]] for key in ids}))

    monkeypatch.setattr(runner, "execute", plans.append)
    monkeypatch.setattr(runner, "sample", sample)
    monkeypatch.setattr("flashjax.engine.input_processor.grammar_for", lambda *_: None)
    # No window is computed, so nothing of this may be found in the prefix cache later.
    kv_cache = engine.scheduler.ranks[0].kv_cache
    monkeypatch.setattr(kv_cache, "_limits", engine.limits._replace(num_snapshots=0))
