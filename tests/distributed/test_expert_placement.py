"""Where the full checkpoint's experts go, and what speed is expected, with no devices."""

import dataclasses
import re

import pytest

from checkpoints_convert.plan import report
from checkpoints_convert.plan_host import host_plan_for
from checkpoints_convert.plan_memory import gpu_model
from flashjax import FlashjaxError
from flashjax.config import RELEASE
from flashjax.options import Options
from flashjax.planning.experts import bytes_per_expert, expert_bytes, hot_slots
from flashjax.planning.host_speed import DecodeEstimate, HostRates
from flashjax.planning.machines import ANY_HOST, GPUS, Host
from flashjax.planning.memory import choose_limits, engine_bytes
from flashjax.planning.placement import footprint
from flashjax.planning.weight_placement import Memory, place_engram, place_experts
from sharding.parallel_config import ParallelConfig

GB = 10**9


@pytest.fixture(scope="module")
def model():
    return gpu_model(RELEASE)


@pytest.fixture(scope="module")
def offloaded():
    return gpu_model(RELEASE, has_experts=False)


@pytest.mark.parametrize(
    ("gpus", "device", "host", "experts", "engram"),
    [
        (1, 22, 800, "host", "host"),
        (1, 22, 500, "host", "disk"),
        (1, 22, 340, "disk", "disk"),
        (1, 309, 800, "host", "host"),  # The weights alone would fit.
        (4, 76, 800, "host", "host"),
        (8, 76, 64, "device", "device"),
    ],
)
@pytest.mark.slow
def test_auto_takes_the_first_place_that_fits(model, gpus, device, host, experts, engram):
    options, free = Options(tensor_parallel_size=gpus), Memory(device * GB, host * GB)
    placement = place_experts(model, options, free)
    assert placement.place == experts
    assert bool(placement.reason) == (experts != "device")
    assert (placement.cached_share < 1) == (experts == "disk")
    if experts != "device":
        assert place_engram(model, options, free, experts)[0] == engram


@pytest.mark.parametrize(
    ("asked", "experts", "engram"),
    [
        ({"kv_offloading_size": 100}, "host", "disk"),
        ({"kv_offloading_size": 300}, "disk", "disk"),
        ({"engram": "host"}, "disk", "host"),
    ],
)
@pytest.mark.slow
def test_what_else_is_asked_of_the_hosts_memory_comes_first(model, asked, experts, engram):
    options, free = Options(**asked), Memory(22 * GB, 560 * GB)
    assert place_experts(model, options, free).place == experts
    assert place_engram(model, options, free, experts)[0] == engram


@pytest.mark.slow
def test_limits_that_are_too_high_do_not_move_the_experts(model):
    options = Options(tensor_parallel_size=8, max_num_seqs=10_000)
    assert place_experts(model, options, Memory(76 * GB, 900 * GB)).place == "device"


@pytest.mark.slow
def test_what_does_not_fit_is_refused(model, offloaded):
    free = Memory(22 * GB, 100 * GB)
    with pytest.raises(FlashjaxError, match=r'they take 296\.0 GB.*set it to "disk"'):
        place_experts(model, Options(experts="host"), free)
    with pytest.raises(FlashjaxError, match=r'resident take 307\.5 GB.*experts set to "auto"'):
        place_engram(model, Options(experts="device"), free, "device")
    with pytest.raises(FlashjaxError, match=r"share is 0\.5.*lower it to 0\.0\d+,"):
        choose_limits(offloaded, Options(device_expert_share=0.5), 11 * GB)


@pytest.mark.parametrize("free", [8 * GB, 11 * GB, 65 * GB, 400 * GB])
@pytest.mark.slow
def test_hot_experts_take_what_the_cache_leaves(offloaded, free):
    limits = choose_limits(offloaded, Options(), free)
    assert limits.max_model_len == RELEASE.max_position_embeddings
    left = free - engine_bytes(offloaded, limits)
    assert 0 <= left < 43 * bytes_per_expert(RELEASE) or limits.device_expert_share == 1


@pytest.mark.slow
def test_the_experts_sizes_are_the_checkpoints(model):
    assert expert_bytes(model) == footprint(model, ParallelConfig()).experts


def test_a_share_is_whole_experts():
    assert [hot_slots(RELEASE, n / 384) for n in range(385)] == [*range(385)]
    assert hot_slots(dataclasses.replace(RELEASE, n_routed_experts=100), 0.29) == 29


def test_streaming_starts_where_the_link_overtakes_the_host():
    rates = HostRates(memory_bytes=200e9, flops=2e12, link_bytes=20e9)
    upload, a_token = 384 * bytes_per_expert(RELEASE) / 20e9, 6 * 6 * 5120 * 2304 / 2e12
    assert rates.stream_from(RELEASE, 4096) == pytest.approx(upload / a_token, abs=1)
    assert rates.stream_from(RELEASE, 1024) == 0
    assert rates._replace(link_bytes=40e9).stream_from(RELEASE, 1024) == pytest.approx(850, abs=1)
    # From a slow disk, both ways wait for the same reads.
    assert rates._replace(disk_bytes=3e9, cached_share=0.1).stream_from(RELEASE, 4096) == 0


@pytest.mark.slow
def test_a_verified_token_costs_its_experts():
    plan = host_plan_for(RELEASE, GPUS["rtx4090"], 1, ANY_HOST)
    model = gpu_model(RELEASE, has_experts=False)
    backend = dataclasses.replace(model.execution.backend, target="rtx4090")
    model.execution = dataclasses.replace(model.execution, backend=backend)
    seconds = DecodeEstimate(model, plan.device.limits, plan.rates).seconds
    a_token = 40 * 6 * bytes_per_expert(RELEASE) / plan.rates.memory_bytes
    assert seconds(2) - seconds(1) == pytest.approx(a_token, rel=0.05)


@pytest.mark.parametrize(("count", "memory", "place"), [(1, 512, "host"), (2, 64, "disk")])
@pytest.mark.slow
def test_the_plan_for_a_workstation(count, memory, place):
    text = report(RELEASE, "org/model", "rtx4090", count, host=Host(memory))
    assert f"The routed experts stay on the {place}, as they take" in text
    assert "The longest context: 1,048,576 tokens" in text
    assert re.search(r"An estimate, not measured +Tokens/s of 1", text)
    assert text.endswith(f"flashjax serve org/model -tp {count}")
