"""Timing a call that may be quicker than Python can dispatch it."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flashjax.kernel_check.operands import LEAST_CALLS, Case

type Timer = Callable[[], float]
"""A function that runs briefly, and returns the mean seconds per call."""

LAPS = 16  # How many times one executable loops over its calls.
_ROUNDS, _ROUND_SECONDS = 5, 0.03
_HIDES_DISPATCH = 2e-4  # Calls that take this long keep a GPU's queue full.


def seconds_of(case: Case, functions: Sequence[Callable[..., Any]], on_cpu: bool) -> list[float]:
    """Time one call of each function. Their runs are interleaved, so drift affects them alike."""
    operand_sets = itertools.cycle(case.operand_sets)
    timers = [_timer(case, function, operand_sets, on_cpu) for function in functions]
    rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def many_calls(case: Case, function: Callable[..., Any]) -> tuple[Callable[[], Any], int]:
    """Build one executable that loops over the operand sets, and count the calls that it makes.

    XLA cannot merge calls, as each has parameters of its own, nor drop them, as each result is
    returned. Barriers keep them in order and inside the loop, and cost no launch.
    """
    count = max(len(case.operand_sets), LEAST_CALLS)
    operand_sets = list(itertools.islice(itertools.cycle(case.operand_sets), count))

    @jax.jit
    def run(operand_sets: list[tuple[Any, ...]]) -> Any:
        def lap(_: Any, state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            laps, earlier = state
            results = [laps + 1]
            for operands, own in zip(operand_sets, earlier, strict=True):
                if case.in_place:  # Otherwise each call would copy the updated operand.
                    operands = own[-1], *operands[1:]
                operands, results[-1] = lax.optimization_barrier((operands, results[-1]))
                results.append(function(*operands))
            return results[0], results[1:]

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *operand_sets[0]))
        return lax.fori_loop(0, LAPS, lap, (jnp.int32(0), [blank] * count))

    return functools.partial(run, operand_sets), LAPS * count


def _timer(
    case: Case, function: Callable[..., Any], operand_sets: Iterator[tuple[Any, ...]], on_cpu: bool
) -> Timer:
    def mean_seconds(run: Callable[[], Any], runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            result = run()
            if on_cpu:  # Calls on a CPU could overlap otherwise.
                jax.block_until_ready(result)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / runs

    is_carried = on_cpu and case.in_place  # The function may then take over its first operand.
    carried = jax.tree.map(jnp.copy, case.operand_sets[0][0]) if is_carried else None

    def one_call() -> Any:
        nonlocal carried
        if not is_carried:
            return function(*next(operand_sets))
        *others, carried = function(carried, *next(operand_sets)[1:])
        return others, carried

    run: Callable[[], Any] = one_call
    calls = 1
    mean_seconds(run, 1)  # This may compile.
    seconds = mean_seconds(run, 1 if on_cpu else 4)
    if not on_cpu and seconds < _HIDES_DISPATCH:
        run, calls = many_calls(case, function)
        mean_seconds(run, 1)
        seconds = mean_seconds(run, 1)
    runs = max(int(_ROUND_SECONDS / seconds), 1)
    return lambda: mean_seconds(run, runs) / calls
