"""Compile the full model's steps for absent NVIDIA GPUs, and print a line of JSON for each.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/full_size.py [h100_dp-prefill ...]

That shows memory and collectives, and nothing about speed.
"""

import json
import math
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
from absent_gpus import AbstractFullModel

from checkpoints_convert.plan import GPUS
from flashjax.config import RELEASE
from flashjax.engine.runner.drafter import DSparkRunner
from flashjax.engine.runner.executables import ForwardExecutables
from flashjax.engine.runner.input_batch import Batch, BatchBuilder
from flashjax.engine.runner.logits import Head
from flashjax.engine.runner.sampler import PenaltyState, _sample, pack_metadata
from flashjax.engine.runner.vision import ImageEncoder, _on_every_device
from flashjax.engine.runner.weights import ModelWeights
from flashjax.inputs.images import Grid
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from sharding.parallel_config import ParallelConfig

MACHINES = {
    "h100_tp": ("h100", ParallelConfig(tensor=8)),
    "h100_dp": ("h100", ParallelConfig(data=8, expert_parallel=True)),
    "b200_tp": ("b200", ParallelConfig(tensor=4)),
}
ROWS = {"decode": 1, "verify": 8, "prefill": 4096}  # Of each rank.
_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all)(?:-start)?\(")


def sampler_inputs(limits: SchedulerConfig) -> tuple[Any, ...]:
    """Abstract logits, penalty state and sampling metadata."""
    rows, slots, vocab = limits.sampled_rows, limits.ranks * limits.max_num_seqs, RELEASE.vocab_size
    penalties = PenaltyState._make(
        jax.ShapeDtypeStruct((slots, vocab), t) for t in ("i4", "f4", bool)
    )
    metadata = pack_metadata([], rows, vocab, limits.ranks)
    return jax.ShapeDtypeStruct((limits.ranks * rows, vocab), "f4"), penalties, *metadata


def other_parts(
    model: Transformer,
    forward: ForwardExecutables,
    limits: SchedulerConfig,
    cache: Any,
    by_rank: Any,
) -> Iterator[Any]:
    """The embedding, the head and the drafter at their largest, and for one machine the ViT."""
    mesh, rows = model.execution.mesh, limits.max_num_seqs * RELEASE.dspark_block_size
    fields = by_rank(BatchBuilder(RELEASE, 64, None, mesh.data).build([], rows, True)).tokens
    weights = ModelWeights.of(model)
    embedding = weights.embedding, cache.page_table, fields
    yield forward.embed.lower(*embedding)
    carry, head = (
        by_rank(jax.eval_shape(forward.embed, *embedding)[1]),
        Head(model, limits._replace(max_num_seqs=rows, num_drafts=0)),
    )
    yield head.project.compiled(mesh, size=rows).lower(weights.head, carry.input)
    drafter = DSparkRunner(model, limits, fused=True)
    blocks = drafter.blocks
    yield blocks.run.lower(blocks.calls, weights.drafter, cache, carry, Batch(fields, {}))
    metadata = by_rank(pack_metadata([], limits.max_num_seqs, RELEASE.vocab_size, mesh.data))
    yield drafter.head.lower(weights.draft_head, carry, fields, *metadata)
    if mesh.size == 4:
        images = ImageEncoder(model)
        image = images.blank(images.buckets[-1]), images.layout(Grid(1, 1, 1, 1))
        stacked = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((mesh.size, *a.shape), a.dtype), image
        )
        yield _on_every_device(mesh, model.execution.backend).lower(weights.vision, *stacked)


def compile_step(gpu: str, layout: ParallelConfig, step: str) -> dict[str, Any]:
    start, full = time.perf_counter(), AbstractFullModel(gpu, layout)
    model, mesh, plan, by_rank = full.model, full.mesh, full.plan, full.by_rank
    pools, cache, forward = full.pools, full.cache, full.forward
    scratch, texts = 0, []
    with full.on_its_gpus():
        # Everything that stays on a device, as XLA lays it out.
        kept = (
            jax.tree.leaves(model),
            cache,
            by_rank((pools.abstract_snapshots(), sampler_inputs(plan.limits)[1])),
        )
        hold = jax.jit(lambda *_: 0, keep_unused=True, out_shardings=mesh.sharding(jax.P()))
        resident: Any = hold.lower(*kept).compile().memory_analysis()
        for half in forward.encoder, forward.decoder:
            compiled = full.lower(half, ROWS[step]).compile()
            memory = compiled.memory_analysis()
            carries = 2 * (memory.output_size_in_bytes - memory.alias_size_in_bytes)
            scratch = max(scratch, memory.temp_size_in_bytes + carries)
            texts.append(compiled.as_text())
        if step == "verify":
            for lowered in other_parts(model, forward, plan.limits, cache, by_rank):
                scratch = max(scratch, lowered.compile().memory_analysis().temp_size_in_bytes)
        if step == "prefill":  # The largest step may also sample for every slot and draft.
            logits, *others = by_rank(sampler_inputs(plan.limits))
            sample = _sample.compiled(mesh, max_drafts=RELEASE.max_drafts)
            memory = sample.lower(others[0], logits, *others[1:]).compile().memory_analysis()
            scratch = max(
                scratch, memory.temp_size_in_bytes + 4 * logits.size // layout.data + carries
            )

    collectives = _COLLECTIVE.findall("\n".join(texts))
    gathered = {
        shape
        for result, kind in collectives
        for shape in re.findall(r"\w+\[[\d,]*\]", result)
        if kind == "all-gather"
    }
    return {
        "gpu": gpu,
        "layout": layout.flags,
        "step": step,
        "rows": ROWS[step] * layout.data,
        "max_model_len": plan.limits.max_model_len,
        "xla_bytes": resident.argument_size_in_bytes + scratch,
        "scratch_bytes": scratch,
        "plan_bytes": plan.total,
        "plan_scratch_bytes": plan.scratch,
        "gpu_bytes": math.floor(GPUS[gpu].gibibytes * 2**30),
        "collectives": len(collectives),
        "gathered": sorted(gathered),
        "seconds": round(time.perf_counter() - start),
    }


def main(wanted: list[str]) -> None:
    for machine, (gpu, layout) in MACHINES.items():
        for step in ROWS:
            if not wanted or f"{machine}-{step}" in wanted:
                print(json.dumps(compile_step(gpu, layout, step)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
