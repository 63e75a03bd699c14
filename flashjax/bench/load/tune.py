"""Searching for the engine options with the best goodput for a workload."""

import dataclasses
import math
import statistics
from typing import Any

from flashjax.bench.load.engines import Engines
from flashjax.bench.load.workload import Workload
from flashjax.bench.metrics import Row, Targets, summarize
from flashjax.bench.search import Candidate, Score, Unordered, coordinate_search, ladder
from flashjax.errors import FlashjaxError
from flashjax.options import Options
from flashjax.planning.limits import SchedulerConfig
from flashjax.utils.log import logger

_LEAST_STEP, _MOST_STEP = 16, 16_384


def search_space(
    workload: Workload, limits: SchedulerConfig, options: Options
) -> tuple[dict[str, list[int]], Candidate]:
    """Return the values to try, and the start: the defaults, capped at what the workload can use.

    An option that the user has set keeps its value.
    """
    at_once = math.ceil(workload.concurrency / limits.ranks)
    tokens = at_once * max(workload.prompt_len, 1 + limits.num_drafts)
    most_seqs = _power_of_two(at_once)
    most_tokens = min(max(_power_of_two(tokens), _LEAST_STEP), _MOST_STEP)
    seqs = min(limits.max_num_seqs, most_seqs)
    step, drafts = min(limits.max_num_batched_tokens, most_tokens), limits.num_drafts
    axes = {
        "max_num_seqs": (seqs, ladder(seqs, 1, most_seqs)),
        "max_num_batched_tokens": (step, ladder(step, _LEAST_STEP, most_tokens)),
        # Zero drafts also saves the drafter's time, so it may win whatever the trend.
        "num_speculative_tokens": (drafts, Unordered(dict.fromkeys([0, drafts, drafts // 2]))),
    }
    for name in axes:
        if (given := getattr(options, name)) is not None:
            axes[name] = given, [given]
    start = {name: first for name, (first, _) in axes.items()}
    return {name: values for name, (_, values) in axes.items()}, start


def tune(engines: Engines, workload: Workload, targets: Targets) -> tuple[list[Row], Row]:
    """Return every trial's row in order, and the best row."""
    engines.check(workload)
    rows: list[Row] = []

    def trial(settings: Candidate) -> Score:
        changes: dict[str, Any] = settings
        options = dataclasses.replace(engines.options, **changes)
        try:
            if engines.limits_for(options).max_model_len < engines.limits.max_model_len:
                raise FlashjaxError("it would leave room only for a shorter context")
        except FlashjaxError as error:
            logger.info("%s is skipped: %s", flags(settings), error)
            return Score(0, math.inf)
        logger.info("trying %s", flags(settings))
        (results,) = engines.run_loads(options, [workload])
        row = {"settings": settings, **summarize(results, targets)}
        row["roofline"] = engines.roofline.compare_load(results, row["output_tokens_per_s"])
        rows.append(row)
        slo_ratio = statistics.median(result.slo_ratio(targets) for result in results)
        return Score(row["goodput_per_s"], slo_ratio)

    best = coordinate_search(*search_space(workload, engines.limits, engines.options), trial)
    return rows, next(row for row in rows if row["settings"] == best)


def flags(settings: Candidate) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
