"""Autotuning: finding the fastest tile sizes for each tuning key of the GPU kernels."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from flashjax.bench.kernels.timing import seconds_of
from flashjax.bench.metrics import Row
from flashjax.bench.search import Candidate, Score, coordinate_search, ladder
from flashjax.errors import first_line
from flashjax.kernel_check.cases import OPERATIONS
from flashjax.kernel_check.compare import jit_case, tolerance
from flashjax.kernel_check.operands import Case, Operands
from flashjax.model.transformer import ExecutionConfig
from flashjax.utils.log import logger
from pallas_kernels import tile_configs
from pallas_kernels.backend import Backend
from pallas_kernels.tuning import Tile, TuningKey

_WARPS, _STAGES = {"warps": (1, 16)}, {"stages": (1, 6)}
_MATMUL = {"tokens": (8, 256), "rows": (16, 256), "inner": (32, 1024)} | _WARPS | _STAGES
_DOWN = {"rows": (16, 256)} | _WARPS | _STAGES
BOUNDS: dict[str, dict[str, tuple[int, int]]] = {
    "fp8": _MATMUL,
    "fp8_of_parts": _MATMUL,
    "experts_swiglu": _MATMUL,
    "sparse_attention": {"rows": (16, 128), "inner": (16, 64)} | _WARPS | _STAGES,
    "attention_merge": _WARPS,
    "hyper_products": {"tokens": (16, 128), "inner": (32, 512)} | _WARPS | _STAGES,
    "seam": {"inner": (256, 8192)} | _WARPS,
    "rows": _WARPS,
    "router": _WARPS,
    "experts_down": _DOWN | {"inner": (32, 1024)},
    "experts_narrow_down": _DOWN,
    "indexer_scan": {"tokens": (8, 64), "rows": (16, 512)} | _WARPS | _STAGES,
    "indexer_mixed": {"tokens": (1, 64), "rows": (16, 512)} | _WARPS | _STAGES,
    "indexer_candidates": {"rows": (16, 512)} | _WARPS | _STAGES,
    "run_maxima": {"inner": (1024, 32768)} | _WARPS,
    "radix_select": {"inner": (1024, 16384)} | _WARPS,
}
"""The tile fields that each kernel uses, with the smallest and largest values to try."""


def bounds_of(kernel: str) -> dict[str, tuple[int, int]]:
    """A native Triton kernel has those of its Pallas twin."""
    return BOUNDS[kernel.removesuffix("_triton").removesuffix("_scaled")]


def tuning_keys(case: Case, backend: Backend) -> list[TuningKey]:
    """Trace a case and record its tuning keys, so that the list cannot fall behind the kernels."""
    keys: list[TuningKey] = []
    recording = dataclasses.replace(backend, record_key=keys.append)
    jax.eval_shape(functools.partial(case.function, backend=recording), *case.operand_sets[0])
    return list(dict.fromkeys(keys))


def search_tiles(
    operands: Operands,
    names: Sequence[str],
    token_counts: Sequence[int],
    keep: Callable[[TuningKey, Tile], None],
) -> Iterator[Row]:
    """Yield a row for each tuning key of the named operations, and pass better tiles to `keep`.

    A tile is judged on every case that shares its key, whether or not that was named.
    """
    execution = operands.execution
    reached = {
        (name, tokens): tuning_keys(case, execution.backend)
        for name, tokens in itertools.product(OPERATIONS, token_counts)
        if (case := OPERATIONS[name](operands, tokens))
    }
    searched: set[TuningKey] = set()
    while True:
        named = (key for (name, _), keys in reached.items() if name in names for key in keys)
        if (key := next((key for key in named if key not in searched), None)) is None:
            return
        searched.add(key)
        cases = {
            (name, tokens): case
            for (name, tokens), keys in reached.items()
            if key in keys and (case := OPERATIONS[name](operands, tokens))
        }
        start = tile_configs.tile_for(execution.backend, *key)
        best, seconds = _search_key(key, start, list(cases.values()), execution)
        if best != start:
            keep(key, best)
            backend = _with_tile(execution.backend, key, best)
            execution = dataclasses.replace(execution, backend=backend)
            # One kernel's tile may set the shape of the next.
            reached |= {at: tuning_keys(case, backend) for at, case in cases.items()}
        yield {
            **key._asdict(),
            "tile": {name: getattr(best, name) for name in bounds_of(key.kernel)},
            "ms_before": _milliseconds(seconds[start]),
            "ms": _milliseconds(seconds[best]),
            "tried": len(seconds),
            "skipped": sum(map(math.isinf, seconds.values())),
        }


def _search_key(
    key: TuningKey, start: Tile, cases: Sequence[Case], execution: ExecutionConfig
) -> tuple[Tile, dict[Tile, float]]:
    """Return the best tile, and the seconds for each tile tried: infinite if it did not work."""
    backend, seconds = execution.backend, {}
    wanted = [jit_case(case, backend.oracle)(*case.operand_sets[0]) for case in cases]

    def time_case(case: Case, result: Any, tile: Tile) -> float:
        function = jit_case(case, _with_tile(backend, key, tile))
        error = case.error(function(*case.operand_sets[0]), result)
        if error > tolerance(case, execution):
            raise ValueError(f"its relative error is {error:.1e}")
        return seconds_of(case, [function], backend.on_cpu)[0]

    def trial(settings: Candidate) -> Score:
        tile = start._replace(**settings)
        try:
            seconds[tile] = sum(map(time_case, cases, wanted, itertools.repeat(tile)))
        except Exception as error:  # Pallas, Triton and XLA each refuse a tile in their own way.
            logger.info("%s is skipped: %s", tile, first_line(error)[:200])
            seconds[tile] = math.inf
        return Score(1 / seconds[tile], math.inf)

    logger.info("searching %s", key)
    first = {name: getattr(start, name) for name in bounds_of(key.kernel)}
    axes = {
        name: sorted({first[name], *range(least, most + 1)})
        if name == "stages"
        else ladder(first[name], least, most)
        for name, (least, most) in bounds_of(key.kernel).items()
    }
    return start._replace(**coordinate_search(axes, first, trial)), seconds


def _milliseconds(seconds: float) -> float | None:
    return 1000 * seconds if math.isfinite(seconds) else None


def _with_tile(backend: Backend, key: TuningKey, tile: Tile) -> Backend:
    return dataclasses.replace(backend, tuned=tuple((dict(backend.tuned) | {key: tile}).items()))
