"""The work and the traffic of each device in a 4,096-token step of the full model, on 8 H200.

    uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt \\
        python benchmarks/aot/large_step.py [8K] [1M]

It compiles the step, prints JSON, and runs nothing. "Before" is a step that is not split and whose
sums are sent in float32, as in release 0.1.0.

Bytes are read from the compiled collectives, as a ring sends them. Work is what the busiest
device's launches cover, times the kernels' counted instructions for each unit, against that of one
device that does it all. The indexer's loops depend on the data, so its work is worked out from the
launches' tiles and each device's positions: a tile scores as many keys as its last row sees.
"""

import collections
import contextlib
import functools
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from absent_gpus import AbstractFullModel
from traffic import bytes_sent

from flashjax.config import RELEASE
from flashjax.engine.runner import executables, forward
from flashjax.model import attention, stages
from flashjax.planning import speed
from pallas_kernels.indexer import FIRST_GPU_SPAN
from pallas_kernels.instruction_counts import COUNTS
from pallas_kernels.launches import Launch
from sharding import expert_parallel
from sharding.context_parallel import by_device
from sharding.parallel_config import ParallelConfig

TOKENS, CONTEXTS, TARGET = 4096, {"8K": 2**13, "1M": 2**20}, "h100"
TP, DP = ParallelConfig(tensor=8), ParallelConfig(data=8, expert_parallel=True)


@contextlib.contextmanager
def sums_in_float32() -> Iterator[None]:
    def widened(collective: Callable[..., Any]) -> Callable[..., Any]:
        def run(parallel: ParallelConfig, partial: Any) -> Any:
            # Without the barrier, XLA could narrow it again.
            wide = jax.lax.optimization_barrier(partial.astype("float32"))
            return collective(parallel, wide).astype(partial.dtype)

        return run

    sums = (attention, "all_reduce"), (stages, "sum_for_own_tokens")
    with contextlib.ExitStack() as stack:
        for module, name in *sums, (expert_parallel, "sum_for_own_rank"):
            stack.enter_context(mock.patch.object(module, name, widened(getattr(module, name))))
        yield


def stage_calls(full: AbstractFullModel) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each stage of the step, with its operands."""
    runner = full.runner
    programs, (carry, prepared) = runner.forward.programs(TOKENS), runner.stage_inputs(TOKENS)
    weights = runner.weights.for_mesh(programs.mesh)
    for part in "encoder", "decoder":
        for call, own in zip(getattr(programs, part).calls, getattr(weights, part), strict=True):
            yield (
                call,
                executables.operands_of(call, own, runner.cache, carry, getattr(prepared, part)),
            )


def traffic(full: AbstractFullModel) -> float:
    """The bytes that a device sends, from the embedding to the last layer's rows in order."""
    runner, branch = full.runner, capacity_for_even_routing(full.mesh.parallel)
    programs, sent = runner.forward.programs(TOKENS), {}
    weights, cache, state, batch, images = runner._operands(TOKENS)
    inputs = forward._embed_inputs(weights, state, full.mesh.abstract(batch.upload), images)
    launches = [(call.function, operands) for call, operands in stage_calls(full)]
    launches.append((programs.embed, (*inputs[:2], cache.page_table, *inputs[2:])))
    carry, prepared = runner.stage_inputs(TOKENS)
    last = functools.partial(forward._hidden, programs.mesh)
    launches.append((jax.jit(last), (carry, prepared.sampler.rows)))
    for function, operands in launches:
        if function not in sent:
            hlo = function.lower(*operands).compile().as_text()
            sent[function] = bytes_sent(hlo, full.mesh.size, branch)
    return sum(sent[function] for function, _ in launches)


def capacity_for_even_routing(parallel: ParallelConfig) -> int:
    """Which of the all-to-all's sizes a layer takes, if the experts are drawn at random."""
    experts, top_k = RELEASE.n_routed_experts, RELEASE.num_experts_per_tok
    ids = np.random.default_rng(0).random((parallel.data, TOKENS, experts)).argsort()[..., :top_k]
    held = experts // parallel.size
    most = max((ids // held == device).any(2).sum(1).max() for device in range(parallel.size))
    return int(np.searchsorted(expert_parallel.capacities(TOKENS, top_k, held, experts), most))


def work(make: Callable[..., AbstractFullModel], context: int) -> dict[str, float]:
    """The instructions of a step that ends at this context, on its busiest device."""
    found: list[Launch] = []
    full = make(record_launch=lambda launch: found.append(launch))
    parallel = full.runner.forward.programs(TOKENS).mesh.parallel
    totals, traced = collections.defaultdict[str, float](float), {}
    for call, operands in stage_calls(full):
        if call.function not in traced:
            found.clear()
            jax.eval_shape(call.function, *operands)
            traced[call.function] = {launch.name: launch for launch in found}
        launches, counts = traced[call.function], COUNTS[TARGET]
        if call.kind.name == "select":
            tile = next(each for name, each in launches.items() if "indexer" in name).results[0]
            totals["indexer"] += indexer_instructions(parallel, call.layer, len(tile), context)
        elif "attention" in launches:
            each = counts.attention[parallel.parts("heads") == 1]
            totals["attention"] += each * items_in(launches["attention"])
        elif "seam" in launches:
            totals["hyper_connections"] += counts.hyper_connection * items_in(launches["seam"])
    return dict(totals)


def items_in(launch: Launch) -> int:
    assert launch.work is not None
    return round(launch.work.items * math.prod(launch.work.iterations) * math.prod(launch.grid))


def indexer_instructions(parallel: ParallelConfig, layer: int, tile: int, context: int) -> int:
    role, counts = RELEASE.role(layer), COUNTS[TARGET]
    visible = by_device(parallel, np.arange(context - TOKENS, context) + 1) // role.ratio
    keys = visible.reshape(parallel.parts("tokens"), -1, tile).max(2)
    first = np.minimum(keys, FIRST_GPU_SPAN)
    each = first * counts.first_keys + (keys - first) * counts.later_keys
    if role.uses_candidates:
        listed = RELEASE.candidate_topk_blocks * RELEASE.candidate_block_size
        each = np.minimum(keys, listed) * counts.own_keys
    return int(each.sum(1).max()) * tile


def measure(context: int) -> dict[str, Any]:
    def model(
        layout: ParallelConfig, least: int | None = None, **backend: Any
    ) -> AbstractFullModel:
        limits: dict[str, Any] = {"max_model_len": context}
        if least is not None:
            limits |= {"context_parallel_from": least, "all_to_all_from": least}
        return AbstractFullModel("h200", layout, limits, backend)

    results: dict[str, Any] = {}
    for layout in TP, DP:
        with sums_in_float32(), (before := model(layout, 0)).on_its_gpus():
            sent = {"before": traffic(before)}
        with (after := model(layout)).on_its_gpus():
            sent["after"] = traffic(after)
        large = after.plan.limits.applied_to(layout).for_large_steps
        planned = sum(sum(speed.bytes_sent(each, TOKENS, large)) for each in after.model.layers)
        ratio = sent["before"] / sent["after"]
        results[layout.flags] = sent | {"times_fewer_bytes": round(ratio, 2), "planned": planned}
    # The experts are sharded in every case, but a rank of one device does all the rest.
    cases = {"alone": (DP, 0), "before": (TP, 0), "after": (TP, None)}
    counts = {name: work(functools.partial(model, *case), context) for name, case in cases.items()}
    for part, alone in counts["alone"].items():
        shares = {name: round(8 * counts[name][part] / alone, 2) for name in ("before", "after")}
        results[part] = {"instructions_alone": round(alone), "eighths_of_that": shares}
    return results


if __name__ == "__main__":
    print(
        json.dumps({name: measure(CONTEXTS[name]) for name in sys.argv[1:] or CONTEXTS}, indent=2)
    )
