"""Parallel layouts, data-parallel ranks and plans, with no devices."""

import re

import pytest
from conformance import TINY, greedy
from fakes import scheduler_for, step_without_a_model

from checkpoints_convert.plan import report
from checkpoints_convert.plan_memory import gpu_model, plan_for
from flashjax import LLM, FlashjaxError
from flashjax.config import RELEASE
from flashjax.engine.request import Request
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.machines import GPUS
from flashjax.planning.placement import footprint, workable_layouts
from sharding.parallel_config import ParallelConfig


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_parallel_size": 8}, "4 output groups.*on 8 devices, use `-tp 4 -dp 2 --enable-e"),
        ({"data_parallel_size": 8}, "expert_width axis.*`-dp 8 --enable-expert-parallel`"),
        ({"tensor_parallel_size": 3}, "on 2 devices, use `-tp 2`"),
        ({"nnodes": 2}, "a divisor"),
        ({"node_rank": 1}, "below nnodes"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_with_those_that_can(options, cause):
    with pytest.raises(FlashjaxError, match=cause):
        LLM(TINY, **options)


def test_a_request_goes_to_its_prefix_or_else_to_the_least_loaded_rank():
    scheduler = scheduler_for(
        SchedulerConfig(64, 2, 64, 0, block_size=4, num_pages=16, num_snapshots=4, ranks=3)
    )

    def rank_for(token):
        scheduler.add(request := Request([token] * 9, greedy(1), 10))
        return request.rank

    assert [rank_for(token) for token in (5, 6, 7)] == [0, 1, 2]
    step_without_a_model(scheduler)
    assert not any(rank.stats().num_used_pages for rank in scheduler.ranks)
    # The third finds its rank's slots taken.
    assert [rank_for(token) for token in (7, 7, 7, 8)] == [2, 2, 0, 1]


def test_a_shared_system_prompt_leaves_no_rank_idle():
    scheduler = scheduler_for(
        SchedulerConfig(64, 256, 256, 0, block_size=4, num_pages=999, num_snapshots=4, ranks=2)
    )
    scheduler.add(Request([5] * 9, greedy(1), 10))
    step_without_a_model(scheduler)
    for token in range(100):
        scheduler.add(Request([5] * 4 + [token] * 9, greedy(1), 20))
    assert [rank.stats().num_waiting for rank in scheduler.ranks] in ([52, 48], [53, 47])


@pytest.mark.slow
def test_the_full_checkpoints_shards():
    model = gpu_model(RELEASE)
    assert len(workable_layouts(model, 8)) == 8
    whole, split = footprint(model, ParallelConfig()), footprint(model, ParallelConfig(tensor=8))
    assert whole.weights + whole.tables == 510_286_023_000
    assert whole.weights / 8 < split.weights < whole.weights / 8 + 2.5e9
    assert split.table_shards == (48_000_771 + 48_002_086) * 264
    assert plan_for(model, GPUS["h100"], ParallelConfig(tensor=4)) is None


@pytest.mark.parametrize("gpu", ["h100", "gb200", "mi355x", "a100", "rtx6000"])
@pytest.mark.exhaustive
def test_a_plan_for_each_gpu(gpu):
    text = report(RELEASE, "org/model", gpu, 8)
    assert "estimate, not measured" in text
    assert "1,048,576 tokens" in text
    assert re.search("For latency, -tp 8:\n(  .*\n)+\nflashjax serve org/model -tp 8", text)
    assert re.search("throughput, .*?\nflashjax serve org/model -", text, re.DOTALL)
    assert ("--nnodes 2" in text) == (gpu == "gb200")


@pytest.mark.slow
def test_a_gpu_that_shares_its_hosts_memory_keeps_engram_on_disk():
    text = report(RELEASE, "m", "gb10", 4)
    assert "--engram disk --nnodes 4" in text
    assert "for Engram" not in text


@pytest.mark.slow
def test_a_plan_that_does_not_fit_says_what_would():
    assert "which is far faster, use --count 4." in report(RELEASE, "m", "h200", 2)
    with pytest.raises(FlashjaxError, match="does not fit in 16 x RTX4090; use --count 32"):
        report(RELEASE, "m", "rtx4090", 16)
