"""Compiling everything that a step can call, before the first request."""

import itertools

import jax
import numpy as np

from flashjax.engine.runner.executables import take_rows
from flashjax.engine.runner.logits import compute_logprobs
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.engine.step import CopySnapshot, SchedulerOutput, SetPageTable
from flashjax.runtime.xla_options import compile_at_once
from flashjax.utils.log import progress


def warm_up(runner: ModelRunner) -> None:
    """Only what is cheap on padding is run."""
    drafter, head, sampler, mesh = runner.drafter, runner.head, runner.sampler, runner.mesh
    weights, draft_buckets = runner.weights, drafter.buckets if drafter else []
    _compile_layers(runner)
    with progress("Warming up", len(runner.buckets + head.buckets + draft_buckets)) as advance:
        carries = []
        for size in runner.buckets:
            rows = np.zeros(mesh.data * size, np.int32)
            carry = take_rows(mesh, runner.run_encoder([], size), rows, runner.buckets[-1])
            carries.append(carry := runner.run_decoder(carry, [], size))
            head.logits(weights.head, carry, [0])
            advance(1)
        for size in head.buckets:
            logits = sampler.apply_grammar_mask(head.logits(weights.head, carry, [0] * size), {})
            sampled = sampler.sample(logits, [], {})
            mesh.fetch((sampled, compute_logprobs(mesh, logits, sampled.tokens, [-1])))
            if drafter:
                runner.cache, _ = drafter(weights, runner.cache, [], sampled)
            advance(1)
        for size in draft_buckets:
            assert drafter is not None
            runner.cache, draft = drafter(weights, runner.cache, [], sampled, size)
            mesh.fetch((draft.tokens, draft.confidence))
            advance(1)
    if runner.images and weights.vision:
        runner.images.warm_up(weights.vision, carries)
    sampler.warm_up()
    if runner.layout.num_snapshots:
        copies = [CopySnapshot(0, 0, 0, 0, saves) for saves in (True, False)]
        runner.execute(SchedulerOutput(cache_ops=[*copies, SetPageTable(0, 0, [])]))


def _compile_layers(runner: ModelRunner) -> None:
    """The embedding has an all-reduce, and a collective that runs while XLA autotunes can hang."""
    forward, inputs, lowerings = runner.forward, [], []
    for size, half in itertools.product(runner.buckets, (forward.encoder, forward.decoder)):
        batch = runner.mesh.put(runner.builder.build([], size, half is forward.decoder))
        inputs.append((half, jax.block_until_ready(runner.embed(batch)), batch))
    for half, carry, batch in inputs:
        lowerings += half.executables(runner.weights, runner.cache, carry, batch)
    with progress("Compiling the layers", len(lowerings)) as advance:
        compile_at_once((lower() for lower in lowerings), advance)
