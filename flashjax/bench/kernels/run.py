"""Checking and timing each operation with the chosen kernels and with XLA's."""

import math

from flashjax.bench.kernels.timing import seconds_of
from flashjax.bench.metrics import Row
from flashjax.bench.peak_rates import PeakRates, cache_bytes
from flashjax.config import ModelConfig
from flashjax.kernel_check.cases import OPERATIONS
from flashjax.kernel_check.compare import jit_case, tolerance
from flashjax.kernel_check.operands import Operands
from flashjax.model.transformer import ExecutionConfig
from flashjax.runtime.device import free_device_memory
from sharding.mesh import ONE_DEVICE
from sharding.parallel_config import ParallelConfig

_CACHES_ROTATED = 4
_CPU_STACK_BYTES = 2**30


def operands_for_timing(
    config: ModelConfig,
    execution: ExecutionConfig,
    context: int,
    layout: ParallelConfig = ONE_DEVICE.parallel,
) -> Operands:
    on_cpu, room = execution.backend.on_cpu, free_device_memory() // 4
    rotation = min(_CACHES_ROTATED * cache_bytes(on_cpu), room)
    room = min(room, max(rotation, _CPU_STACK_BYTES)) if on_cpu else room
    return Operands(config, execution, context, rotation, room, layout)


def measure_operation(operands: Operands, peaks: PeakRates, name: str, tokens: int) -> list[Row]:
    """Return a row for the chosen kernels and one for XLA's, if the model has the operation."""
    if (case := OPERATIONS[name](operands, tokens)) is None:
        return []
    chosen, work = operands.execution.backend, case.work
    backends = list(dict.fromkeys([chosen, chosen.xla]))
    functions = [jit_case(case, backend) for backend in backends]
    checks: list[Row] = [{"relative_error": None, "correct": None}]  # XLA is the reference.
    if len(backends) > 1:
        oracle = functions[1] if chosen.oracle == chosen.xla else jit_case(case, chosen.oracle)
        error = case.error(functions[0](*case.operand_sets[0]), oracle(*case.operand_sets[0]))
        shown = error if math.isfinite(error) else None  # JSON has no infinity.
        correct = error <= tolerance(case, operands.execution)
        checks.insert(0, {"relative_error": shown, "correct": correct})
    if chosen.on_cpu and case.in_place:  # As a step does, or each call would copy that operand.
        functions = [jit_case(case, backend, donate=True) for backend in backends]
    # Where the chosen kernels have none of their own, two timings would differ only by noise.
    if len({function.lower(*case.operand_sets[0]).as_text() for function in functions}) == 1:
        times = seconds_of(case, functions[:1], chosen.on_cpu) * len(functions)
    else:
        times = seconds_of(case, functions, chosen.on_cpu)
    return [
        {
            "operation": name,
            "shape": case.shape,
            "tokens": tokens,
            "kernels": str(backend),
            **check,
            "ms": 1000 * seconds,
            "bytes_per_s": work.bytes / seconds,
            "flops_per_s": work.flops / seconds,
            "roofline": {
                "ms": 1000 * peaks.seconds(work),
                "share": peaks.seconds(work) / seconds,
                "bound": peaks.bound(work),
            },
            "speedup_over_xla": times[-1] / seconds,
            "fits_in_cache": case.rotated_bytes < 2 * cache_bytes(chosen.on_cpu),
        }
        for backend, check, seconds in zip(backends, checks, times, strict=True)
    ]
