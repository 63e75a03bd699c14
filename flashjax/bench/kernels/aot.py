"""Ahead-of-time compilation of a model's GPU kernels, with no GPU present.

The kernels are found by tracing the engine's own stages, so the list cannot fall behind the model.
For named operations, they are found by tracing the cases that the timed benchmark runs.
"""

import dataclasses
import functools
import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType

from flashjax.bench.metrics import Row
from flashjax.checkpoint.weights import spread_abstract_weights
from flashjax.config import ModelConfig
from flashjax.engine.runner.abstract import AbstractRunner
from flashjax.engine.runner.executables import StageProgram, run_calls
from flashjax.kernel_check.cases import OPERATIONS
from flashjax.kernel_check.operands import AbstractOperands
from flashjax.model.transformer import ExecutionConfig, Transformer
from flashjax.planning.limits import CONTEXT_PARALLEL_FROM, SchedulerConfig
from flashjax.planning.placement import check_layout
from flashjax.utils.log import progress
from pallas_kernels.backend import Backend
from pallas_kernels.defaults import backend_for
from pallas_kernels.launches import Launch
from pallas_kernels.offline import compilers
from pallas_kernels.offline.report import Compiled, report
from sharding.mesh import DeviceMesh
from sharding.parallel_config import EVERY, ParallelConfig

_SLOTS, _BLOCK_SIZE, _PAGES = 256, 64, 600_000  # An H200's KV cache, with offsets past 4 GiB.


class Job(NamedTuple):
    """What to compile, on each GPU and at each size."""

    config: ModelConfig
    operations: tuple[str, ...]  # With none, a whole step and the drafter.
    context: int
    kernels: str = "auto"  # That covers both back ends.
    may_round: bool = True


def compile_kernels(
    job: Job, targets: Sequence[str], tensors: Sequence[int], token_counts: Sequence[int]
) -> Iterator[Row]:
    cases = list(itertools.product(targets, tensors, token_counts))
    by_launch: dict[Any, Future[Compiled]] = {}
    by_source: dict[Any, Future[Compiled]] = {}
    rows: list[tuple[Row, Launch, Future[Compiled]]] = []
    pool = ThreadPoolExecutor(os.cpu_count())

    def compiled(launch: Launch, target: str) -> Future[Compiled]:
        if (key := (target, _identity(launch))) not in by_launch:
            lowered = compilers.lower(launch, target)
            if (source := (target, compilers.source_of(lowered, launch))) not in by_source:
                by_source[source] = pool.submit(_compile, lowered, launch, target)
            by_launch[key] = by_source[source]
        return by_launch[key]

    try:
        with progress("Compiling", len(cases)) as advance:
            for target, tensor, tokens in cases:
                place: Row = {"target": target, "tokens": tokens, "tensor_parallel_size": tensor}
                for launch, is_default in _launches(job, target, tensor, tokens):
                    row = _describe(launch) | place | {"default": is_default}
                    rows.append((row, launch, compiled(launch, target)))
                advance(1)
            for row, launch, future in rows:
                yield row | report(future.result(), launch, row["target"])._asdict()
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(lowered: Any, launch: Launch, target: str) -> Compiled:
    return Compiled.of(compilers.compile_lowered(lowered, launch, target), target)


def _launches(job: Job, target: str, tensor: int, tokens: int) -> Iterator[tuple[Launch, bool]]:
    """Each distinct launch, and whether `kernels="auto"` makes it."""

    @functools.cache
    def traced(backend: Backend) -> dict[Any, Launch]:
        found: list[Launch] = []
        recording = dataclasses.replace(backend, record_launch=lambda launch: found.append(launch))
        (_trace_cases if job.operations else _trace_step)(job, recording, tensor, tokens)
        return {_identity(launch): launch for launch in found}

    choices = ("auto", "pallas", "triton") if job.kernels == "auto" else (job.kernels,)
    defaults = traced(backend_for(target, "auto", job.may_round))
    launches: dict[Any, Launch] = {}
    for kernels in choices:
        launches |= traced(backend_for(target, kernels, job.may_round))
    return ((launch, identity in defaults) for identity, launch in launches.items())


def _trace_cases(job: Job, backend: Backend, tensor: int, tokens: int) -> None:
    # Making a case may trace the matmul before it, which is not to be recorded.
    silent = dataclasses.replace(backend, record_launch=None)
    execution, layout = ExecutionConfig("bfloat16", True, silent), ParallelConfig(tensor=tensor)
    check_layout(Transformer(job.config, execution), layout)
    operands = AbstractOperands(job.config, execution, job.context, 1, sys.maxsize, layout)
    for name in job.operations:
        if case := OPERATIONS[name](operands, tokens):
            jax.eval_shape(functools.partial(case.function, backend=backend), *case.operand_sets[0])


def _trace_step(job: Job, backend: Backend, tensor: int, tokens: int) -> None:
    """The drafter gets a block of drafts for each token, up to its largest batch."""
    config, parallel = job.config, ParallelConfig(tensor=tensor)
    devices: Any = AbstractMesh((1, tensor), EVERY, (AxisType.Auto,) * len(EVERY))
    mesh = DeviceMesh(parallel, devices if tensor > 1 else None)
    model = Transformer(config, ExecutionConfig("bfloat16", True, backend, mesh))
    check_layout(model, parallel)
    spread_abstract_weights(model)
    block_size = config.whole_groups * -(-_BLOCK_SIZE // config.whole_groups)
    drafted = min(tokens, _SLOTS) * config.dspark_block_size
    sizes = job.context, _SLOTS, max(tokens, drafted), 0, block_size, _PAGES
    limits = SchedulerConfig(*sizes, context_parallel_from=CONTEXT_PARALLEL_FROM * (tensor > 1))
    runner_for = functools.cache(functools.partial(AbstractRunner, model))
    for part, rows in ("encoder", tokens), ("decoder", tokens), ("drafter", drafted or tokens):
        is_large = part != "drafter" and limits.is_large(rows)
        runner = runner_for(limits if is_large else SchedulerConfig(*sizes))
        carry, prepared = runner.stage_inputs(rows + -rows % tensor if is_large else rows)
        if part == "drafter":  # Its routers are not recorded, and may choose fewer experts.
            carry = carry._replace(routed_experts=None)
        batch = prepared.encoder if part == "encoder" else prepared.decoder
        calls = StageProgram(model, part, 0, mesh.for_large_steps if is_large else mesh).inner_calls
        pairs = zip(calls, getattr(runner.weights, part), strict=True)
        # Stages of one kind differ only in their weights' values.
        for call, own in {call.function: (call, own) for call, own in pairs}.values():
            jax.eval_shape(functools.partial(run_calls, (call,)), [own], runner.cache, carry, batch)


def _identity(launch: Launch) -> Any:
    structure = str(jax.tree.structure(launch.operands))
    return *_describe(launch).values(), structure, launch.tile, launch.work


def _describe(launch: Launch) -> Row:
    sides = (
        " ".join(map(_type_name, jax.tree.leaves(own))) for own in (launch.operands, launch.results)
    )
    return {
        "op": launch.name,
        "kernels": launch.kernels,
        "shape": " -> ".join(sides),
        "programs": math.prod(launch.grid),
    }


def _type_name(array: jax.ShapeDtypeStruct) -> str:
    """As MLIR writes it."""
    name = array.dtype.name.replace("float", "f").replace("int", "i")
    return "x".join([*map(str, array.shape), name])
