"""Timing each heavy operation with the chosen kernels and with XLA's."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from flashjax.bench.ceilings import Ceilings, cache_bytes
from flashjax.bench.metrics import Row
from flashjax.bench.operations import OPERATIONS, Case, Operands
from flashjax.device import free_device_memory
from flashjax.engine.forward import compiler_options
from flashjax.model.transformer import Transformer
from flashjax.report import logger
from pallas_kernels.backend import Backend

_ROUNDS, _ROUND_SECONDS = 5, 0.03
_CACHES_ROTATED = 4
_CPU_STACK_BYTES = 2**30


def measure_kernels(
    model: Transformer,
    ceilings: Ceilings,
    names: Sequence[str],
    token_counts: Sequence[int],
    context: int,
) -> Iterator[Row]:
    chosen = model.numerics.backend
    backends = list(dict.fromkeys([chosen, Backend("xla", chosen.platform)]))
    cache, room = cache_bytes(chosen.on_cpu), free_device_memory() // 4
    rotation = min(_CACHES_ROTATED * cache, room)
    room = min(room, max(rotation, _CPU_STACK_BYTES)) if chosen.on_cpu else room
    operands = Operands(model.config, model.numerics, context, rotation, room)
    for name, tokens in itertools.product(names, token_counts):
        logger.info("%s, batch %d", name, tokens)
        if (case := OPERATIONS[name](operands, tokens)) is None:
            continue
        times, work = _seconds(case, backends), case.work
        for backend, seconds in zip(backends, times, strict=True):
            yield {
                "operation": name,
                "shape": case.shape,
                "tokens": tokens,
                "kernels": str(backend),
                "ms": 1000 * seconds,
                "bytes_per_s": work.bytes / seconds,
                "flops_per_s": work.flops / seconds,
                "roofline": {
                    "ms": 1000 * ceilings.seconds(work),
                    "share": ceilings.seconds(work) / seconds,
                    "bound": ceilings.bound(work),
                },
                "speedup_over_xla": times[-1] / seconds,
                "fits_in_cache": case.rotated_bytes < 2 * cache,
            }
        del case  # Before the next one's weights are made.


def _seconds(case: Case, backends: Sequence[Backend]) -> list[float]:
    """For a call. The back ends take turns, so that drift reaches them alike."""
    turns = itertools.cycle(case.turns)

    def mean_seconds(function: Callable[..., Any], calls: int) -> float:
        start = time.perf_counter()
        for operands in itertools.islice(turns, calls):
            result = function(*operands)
            if backends[0].on_cpu:  # Its calls could overlap. A GPU's queue hides the launches.
                jax.block_until_ready(result)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    timers = []
    for backend in backends:
        function = jax.jit(
            functools.partial(case.function, backend=backend),
            compiler_options=compiler_options(backend),
        )
        mean_seconds(function, 1)  # This compiles.
        calls = max(int(_ROUND_SECONDS / mean_seconds(function, 1)), 1)
        timers.append(functools.partial(mean_seconds, function, calls))
    rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]
