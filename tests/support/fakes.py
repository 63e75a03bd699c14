"""A scheduler with no engine, and a runner with no model."""

import dataclasses
import time

import numpy as np

from flashjax.cache.replay import Replay
from flashjax.config import RELEASE
from flashjax.engine.scheduler.data_parallel import DataParallelScheduler
from flashjax.engine.scheduler.kv_cache_manager import KVCacheManager
from flashjax.engine.scheduler.spec_decode import DraftPlanner
from flashjax.engine.step import PendingOutput, RunnerOutput, SampledTokens


def scheduler_for(limits, window=2, mode="exact"):
    replay, futures = Replay(dataclasses.replace(RELEASE, sliding_window=window), mode), {}
    caches = [KVCacheManager(limits, replay, rank, None, futures) for rank in range(limits.ranks)]
    return DataParallelScheduler(limits, caches, DraftPlanner(limits, None, None))


def sampled(limits, tokens, verified=None):
    """A step's result, from the tokens and the number of drafts verified, by slot index."""
    size, drafts = limits.ranks * limits.max_num_seqs, limits.num_drafts
    shapes = [size, (size, drafts + 1), size, (size, drafts)]
    result = SampledTokens(*(np.zeros(s, np.int32) for s in shapes), np.ones(shapes[-1], "f4"))
    for index, own in tokens.items():
        result.num_tokens[index], result.num_verified[index] = (
            len(own),
            (verified or {}).get(index, 0),
        )
        result.tokens[index] = (own + own[-1:] * drafts)[: drafts + 1]
    return RunnerOutput(result)


def step_without_a_model(scheduler):
    """Every request that samples gets a 3."""
    scheduler.schedule()
    sampling = np.flatnonzero(scheduler.unread[0].most_tokens)
    output = scheduler.update(sampled(scheduler.limits, dict.fromkeys(sampling, [3])))  # noqa: RUF024
    scheduler.acknowledge({})
    scheduler.free_finished()
    return output.others


def say(engine, monkeypatch, tokens):
    """Makes the model reply with these tokens, with no grammar to stop it."""
    runner, scheduler = engine.runner, engine.scheduler

    def sample(_):
        time.sleep(0.001)  # So that a stream is read between tokens.
        sampling = np.flatnonzero(scheduler.unread[0].most_tokens)
        said = {i: [tokens[scheduler.decoding.requests[i].num_output_tokens]] for i in sampling}
        return PendingOutput(lambda: sampled(engine.limits, said))

    monkeypatch.setattr(runner, "execute", lambda _: None)
    monkeypatch.setattr(runner, "sample", sample)
    monkeypatch.setattr("flashjax.engine.input_processor.grammar_for", lambda *_: None)
    # No window is computed, so nothing of this may be found in the prefix cache later.
    kv_cache = engine.scheduler.ranks[0].kv_cache
    monkeypatch.setattr(kv_cache, "_limits", engine.limits._replace(num_snapshots=0))
