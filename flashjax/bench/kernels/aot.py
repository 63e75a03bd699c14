"""Ahead-of-time compilation of every kernel in a model's step, with no GPU present.

The kernels are found by lowering the engine's own stages, so the list cannot fall behind the model.
"""

import functools
import itertools
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from flashjax.bench.metrics import Row
from flashjax.checkpoint.weights import spread_abstract_weights
from flashjax.config import ModelConfig
from flashjax.engine.runner.abstract import AbstractRunner
from flashjax.engine.runner.executables import StageProgram, run_calls
from flashjax.model.transformer import ExecutionConfig, Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.placement import check_layout
from flashjax.utils.log import progress
from pallas_kernels.backend import Backend
from pallas_kernels.pallas_triton import aot
from sharding.mesh import DeviceMesh
from sharding.parallel_config import EVERY, ParallelConfig

_SLOTS, _BLOCK_SIZE, _PAGES = 256, 64, 600_000  # An H200's KV cache, with offsets past 4 GiB.


def calls_of(config: ModelConfig, target: str, tensor: int, tokens: int) -> list[aot.Call]:
    """List the distinct kernel calls of a step, and of the drafter at its largest batch."""
    devices: Any = aot.abstract_mesh(target, (1, tensor), EVERY)
    parallel, backend = ParallelConfig(tensor=tensor), Backend("pallas", "gpu", target)
    mesh = DeviceMesh(parallel, devices if tensor > 1 else None)
    model = Transformer(config, ExecutionConfig("bfloat16", True, backend, mesh))
    check_layout(model, parallel)
    spread_abstract_weights(model)
    block_size = config.whole_groups * -(-_BLOCK_SIZE // config.whole_groups)
    drafted = min(tokens, _SLOTS) * config.dspark_block_size
    sizes = config.max_position_embeddings, _SLOTS, max(tokens, drafted), 0, block_size, _PAGES
    runner = AbstractRunner(model, SchedulerConfig(*sizes))
    weights, cache = runner.weights, runner.cache
    found, kernel_mesh = [], devices if tensor > 1 else aot.abstract_mesh(target)
    for part, rows in ("encoder", tokens), ("decoder", tokens), ("drafter", drafted or tokens):
        carry, prepared = runner.stage_inputs(rows)
        batch = prepared.encoder if part == "encoder" else prepared.decoder
        # Stages of one kind differ only in their weights' values.
        pairs = zip(StageProgram(model, part, 0).inner_calls, getattr(weights, part), strict=True)
        for call, own in {call.function: (call, own) for call, own in pairs}.values():
            stage = functools.partial(run_calls, (call,))
            found += aot.triton_calls(stage, [own], cache, carry, batch, mesh=kernel_mesh)
    return list(dict.fromkeys(found))


def compile_kernels(
    config: ModelConfig, targets: Sequence[str], tensors: Sequence[int], token_counts: Sequence[int]
) -> Iterator[Row]:
    cases = [
        (target, tensor, tokens, call)
        for target, tensor, tokens in itertools.product(targets, tensors, token_counts)
        for call in calls_of(config, target, tensor, tokens)
    ]
    # Processes, because Triton holds the GIL.
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    with pool, progress("Compiling", len(cases)) as advance:
        distinct = dict.fromkeys((call, target) for target, _, _, call in cases)
        reports = {key: pool.submit(aot.compile_call, *key) for key in distinct}
        for target, tensor, tokens, call in cases:
            report = reports[call, target].result()
            advance(1)
            yield {
                "op": call.name,
                "target": target,
                "shape": call.shape,
                "tokens": tokens,
                "tensor_parallel_size": tensor,
                "programs": call.programs,
                **report._asdict(),
            }
