"""The estimates of speed that `flashjax plan` prints, and chooses its layouts by."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.machines import Gpu
from flashjax.planning.speed import SpeedEstimate
from flashjax.utils.table import text_table
from sharding.parallel_config import ParallelConfig

SEQUENCES, PROMPTS = (1, 64, 256), {"8K": 2**13, "128K": 2**17, "1M": 2**20}
_CONTEXT, _STEPS = PROMPTS["8K"], 256  # The request by which layouts are compared.


class Speeds(NamedTuple):
    """One layout's estimates, in seconds."""

    layout: ParallelConfig
    steps: list[float]  # For each of `SEQUENCES`.
    prefills: list[float | None]  # For each of `PROMPTS`, unless it is too long.
    request_alone: float
    request_among_many: float  # Its share of the time, when every rank is busy.

    @classmethod
    def of(
        cls, model: Transformer, gpu: Gpu, layout: ParallelConfig, limits: SchedulerConfig
    ) -> Self:
        estimate, longest = SpeedEstimate(model, gpu, layout, limits), limits.max_model_len

        def prefill(length: int, ranks: int = 1) -> float:
            return sum(estimate.prefill(length, ranks).values()) / ranks

        context = min(_CONTEXT, longest)
        steps = [sum(estimate.decode(count, context).values()) for count in SEQUENCES]
        return cls(
            layout,
            steps,
            [prefill(length) if length <= longest else None for length in PROMPTS.values()],
            request_alone=prefill(context) + _STEPS * steps[0],
            request_among_many=prefill(context, layout.data) + _STEPS * steps[-1] / SEQUENCES[-1],
        )


def speed_table(speeds: Sequence[Speeds]) -> str:
    steps = (f"Step of {count}, ms" for count in SEQUENCES)
    rows = [["An estimate, not measured", *steps, *(f"Prefill {name}, s" for name in PROMPTS)]]
    for each in speeds:
        prefills = ("too long" if time is None else _seconds(time) for time in each.prefills)
        rows.append([each.layout.flags, *(f"{1000 * time:.1f}" for time in each.steps), *prefills])
    return (
        f"{text_table(rows)}\n"
        "A step decodes that many sequences of up to 8K tokens, with the default drafts.\n"
        "A prefill is of one prompt. All come from bytes, counted instructions and links."
    )


def splitting_pays(
    model: Transformer, gpu: Gpu, layout: ParallelConfig, limits: SchedulerConfig
) -> str:
    """What the copies of attention's weights buy."""
    split, unsplit = (
        sum(SpeedEstimate(model, gpu, layout, each).prefill(limits.max_model_len).values())
        for each in (limits, limits._replace(context_parallel_from=0))
    )
    return (
        f"The copies let steps of {limits.context_parallel_from} tokens or more be split: that "
        f"context's prefill takes an estimated {_seconds(split)} s, and not {_seconds(unsplit)} s"
    )


def _seconds(time: float) -> str:
    return f"{time:.3f}" if time < 1 else f"{time:.1f}"
