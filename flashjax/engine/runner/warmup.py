"""Compiling everything that a step can call, before the first request."""

from typing import Any

import jax
import numpy as np

from flashjax.engine.runner.input_batch import Half, InputBatch
from flashjax.engine.runner.logits import fetch_logprobs
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.step import CopySnapshot, SchedulerOutput, SetPageTable
from flashjax.runtime.xla_options import compile_at_once
from flashjax.utils.log import progress


def warm_up(runner: ModelRunner) -> None:
    """Only what is cheap on padding is run."""
    drafter, scorer, sampler, mesh = runner.drafter, runner.scorer, runner.sampler, runner.mesh
    weights, draft_buckets = runner.weights, drafter.buckets if drafter else []
    least_large = next(filter(runner.limits.is_large, runner.buckets), 0)
    _compile_layers(runner)
    with progress("Warming up", len(runner.buckets + sampler.buckets + draft_buckets)) as advance:
        for size in runner.buckets:
            if size < least_large:  # A large step's decoder may be small.
                _run_padding(runner, least_large, size)
            batch, step = _run_padding(runner, size, size)
            rows, hidden, inputs, _ = step.hidden
            scorer.logits(weights.head, rows, 0, 0, scorer.buckets[0])
            advance(1)
        for size in sampler.buckets:
            sampled = sampler.sample(
                weights.head, hidden, inputs, batch._replace(sampled_rows=size), {}
            )
            fetch_logprobs(mesh, sampled.logits, sampled.tokens, [-1])()
            advance(1)
        for size in scorer.buckets:
            logits = scorer.logits(weights.head, rows, 0, 0, size)
            fetch_logprobs(mesh, logits, mesh.put(np.zeros(len(logits), np.int32)), [-1])()
        for size in draft_buckets:
            assert drafter is not None
            runner.cache, state, _ = drafter(
                weights, runner.cache, inputs.table, runner.state, size
            )
            state.block_until_ready()
            advance(1)
    if runner.images and weights.vision:
        runner.images.warm_up(weights.vision)
    sampler.warm_up()
    if runner.layout.num_snapshots:
        copies = [CopySnapshot(0, 0, 0, 0, saves) for saves in (True, False)]
        runner.execute(SchedulerOutput(cache_ops=[*copies, SetPageTable(0, 0, [])]))


def _run_padding(runner: ModelRunner, encoder: int, decoder: int) -> tuple[InputBatch, Any]:
    """As if a row decoded and the decoder skipped some, so that all that may run does."""
    ranks = runner.mesh.data
    batch = runner.builder.blank(encoder)._replace(
        decoder=Half((), decoder),
        decode_rows=[1] * ranks,
        decoder_sources=np.full(ranks * decoder, -1, np.int32),
    )
    runner.finish(step := runner.start(SchedulerOutput(), batch), {}).result()
    return batch, step


def _compile_layers(runner: ModelRunner) -> None:
    """Nothing runs meanwhile, since a collective that runs while XLA autotunes can hang."""
    weights, cache, state, slots = runner.weights, runner.cache, runner.state, runner.slots
    images, lowerings = runner.images and runner.images.no_embeddings, dict[Any, Any]()
    for size in runner.buckets:
        batch = runner.builder.blank(size)
        lowerings |= runner.forward.lowerings(weights, cache, state, batch, images)
    if runner.drafter:
        table = runner.mesh.abstract(slots.abstract_table(runner.mesh.data))
        lowerings |= runner.drafter.lowerings(weights, cache, table, state)
    jax.block_until_ready((cache, state, images))
    with progress("Compiling the layers", len(lowerings)) as advance:
        compile_at_once((lower() for lower in lowerings.values()), advance)
