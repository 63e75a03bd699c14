"""Compile the full model's steps for absent GPUs, and print a line of JSON for each.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/full_size.py [h100_dp-prefill ...]

That shows memory and collectives, and nothing about speed. `mi355x_tp` runs only if it is named,
as it needs `uv run --isolated --group offline`.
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

from flashjax.cache.layout import size_in_bytes
from flashjax.engine.runner.vision import ImageEncoder, _on_every_device
from flashjax.inputs.images import Grid
from flashjax.planning.experts import GROUPS_AHEAD, group_slots
from flashjax.planning.machines import GPUS
from sharding.parallel_config import ParallelConfig

MACHINES = {
    "h100_tp": ("h100", ParallelConfig(tensor=8)),
    "h100_dp": ("h100", ParallelConfig(data=8, expert_parallel=True)),
    "b200_tp": ("b200", ParallelConfig(tensor=4)),
    "mi355x_tp": ("mi355x", ParallelConfig(tensor=4)),
    "a100_tp": ("a100", ParallelConfig(tensor=8)),
    # With the experts on the host.
    "rtx4090_one": ("rtx4090", ParallelConfig()),
    "rtx4090_two": ("rtx4090", ParallelConfig(tensor=2)),
    "h100_one": ("h100", ParallelConfig()),
}
ROWS = {"decode": 1, "verify": 8, "full_batch": 1536, "prefill": 4096}  # Of each rank.
_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all)(?:-start)?\(")


def other_parts(full: AbstractFullModel) -> Iterator[Any]:
    """The drafter at its largest, and for the smaller machines the ViT."""
    model, mesh, weights = full.model, full.mesh, full.runner.weights
    drafter = full.runner.drafter_lowerings()
    yield from (lower() for lower in (drafter if full.runner.host_experts else drafter[-1:]))
    if mesh.size <= 4:
        images = ImageEncoder(model)
        image = images.blank(images.buckets[-1]), images.layout(Grid(1, 1, 1, 1))
        stacked = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((mesh.size, *a.shape), a.dtype), image
        )
        yield _on_every_device(mesh, model.execution.backend).lower(weights.vision, *stacked)


def between_launches(full: AbstractFullModel, rows: int) -> int:
    """With the experts on the host: a hand-off's three arrays, and the experts being uploaded."""
    if not (host := full.runner.host_experts):
        return 0
    config, streams = full.model.config, full.plan.limits.streams_experts(rows)
    group = host.upload.abstract(0, group_slots(config) if streams else 1)
    shards = sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in group)
    return (GROUPS_AHEAD + 1) * shards + 4 * rows * (
        3 * config.hidden_size + 2 * config.num_experts_per_tok
    )


def compile_step(gpu: str, layout: ParallelConfig, step: str) -> dict[str, Any]:
    start, full = time.perf_counter(), AbstractFullModel(gpu, layout)
    model, mesh, plan, runner = full.model, full.mesh, full.plan, full.runner
    scratch, texts = 0, []
    with full.on_its_gpus():
        # Everything that stays on a device, as XLA lays it out.
        snapshots = mesh.abstract(runner.layout.abstract_snapshots())
        hot = runner.host_experts.hot.slots if runner.host_experts else {}
        arrays = {id(each): each for each in jax.tree.leaves((model, runner.weights.large, hot))}
        kept = [*arrays.values()], runner.cache, snapshots, runner.penalties, runner.masks
        hold = jax.jit(lambda *_: 0, keep_unused=True, out_shardings=mesh.sharding(jax.P()))
        resident: Any = hold.lower(*kept).compile().memory_analysis()
        # The encoder's, and the two copies by which the decoder takes its rows. One is never split.
        whole = size_in_bytes(runner.stage_inputs(ROWS[step])[0]) // layout.data
        parts = runner.forward.programs(ROWS[step]).mesh.parallel.parts("tokens")
        carries = whole + 2 * whole // parts
        carries += between_launches(full, ROWS[step])
        for lowered in full.lower(ROWS[step]):
            compiled = lowered.compile()
            memory = compiled.memory_analysis()
            scratch = max(scratch, memory.temp_size_in_bytes + carries)
            texts.append(compiled.as_text())
        if step == "verify":
            for lowered in other_parts(full):
                scratch = max(scratch, lowered.compile().memory_analysis().temp_size_in_bytes)
        if step == "prefill":  # The largest step may also sample for every slot and draft.
            memory = runner.lower_sampler(plan.limits.sampled_rows).compile().memory_analysis()
            logits = memory.output_size_in_bytes - memory.alias_size_in_bytes
            scratch = max(scratch, memory.temp_size_in_bytes + 2 * logits + carries)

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
        "token_parts": parts,
        "gathered": sorted(gathered),
        "seconds": round(time.perf_counter() - start),
    }


def main(wanted: list[str]) -> None:
    for machine, (gpu, layout) in MACHINES.items():
        for step in ROWS:
            if f"{machine}-{step}" in wanted or not (wanted or gpu.startswith("mi")):
                print(json.dumps(compile_step(gpu, layout, step)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
