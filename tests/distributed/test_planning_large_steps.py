"""Which steps are split, the memory that it takes, and the estimate of speed, with no devices."""

import functools
import re

import pytest
from conformance import TINY

from checkpoints_convert.plan import report
from checkpoints_convert.plan_memory import gpu_model, plan_for
from flashjax import FlashjaxError
from flashjax.checkpoint.config_file import read_config
from flashjax.cli.main import main
from flashjax.config import RELEASE
from flashjax.engine.runner.padding import step_buckets, token_buckets
from flashjax.options import Options
from flashjax.planning import memory
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.machines import GPUS
from flashjax.planning.placement import bytes_held_twice
from flashjax.planning.speed import SpeedEstimate
from flashjax.planning.training import TrainingMemory
from sharding.parallel_config import ParallelConfig

TP8 = ParallelConfig(tensor=8)
TP, EP = {"tensor_parallel_size": 2}, {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def tiny():
    return gpu_model(read_config(TINY / "config.json"))


@pytest.fixture(scope="module")
def release():
    return gpu_model(RELEASE)


@pytest.mark.parametrize(
    ("options", "split", "all_to_all"),
    [
        ({"context_parallel_from": 8}, 0, 0),
        ({"data_parallel_size": 2, "context_parallel_from": 8}, 0, 0),
        (EP, 0, 1024),
        (EP | TP, 256, 1024),
        (EP | TP | {"context_parallel_from": 0}, 0, 0),
        (EP | TP | {"context_parallel_from": 7}, 7, 7),
        (TP | {"enable_expert_parallel": True}, 256, 0),
        (TP | {"max_num_batched_tokens": 128}, 0, 0),
    ],
)
def test_which_steps_are_large(tiny, options, split, all_to_all):
    limits = memory.choose_limits(tiny, options := Options(**options), 2**32)
    assert (limits.context_parallel_from, limits.all_to_all_from) == (split, all_to_all)
    assert bool(memory.copy_bytes(tiny, limits, options.layout)) == bool(split)


@pytest.mark.slow
def test_the_engram_tables_never_take_the_room_of_the_copies(release):
    plans = [plan_for(release, GPUS["h100"]._replace(gibibytes=n), TP8) for n in (80, 83, 88, 98)]
    assert all(plan.copies for plan in plans)
    assert [bool(plan.tables) for plan in plans] == [False, False, False, True]


@pytest.mark.slow
def test_the_copies_take_no_room_that_was_asked_for(release, caplog):
    def limits(free, **options):
        return memory.choose_limits(release, Options(tensor_parallel_size=8, **options), free)

    roomy, tight = 40 * 10**9, 9 * 10**9
    unsplit, split = limits(roomy, context_parallel_from=0), limits(roomy)
    assert split.context_parallel_from
    assert split.num_pages < unsplit.num_pages
    assert not caplog.text

    assert limits(roomy, num_pages=unsplit.num_pages) == unsplit
    assert limits(2 * tight) == limits(2 * tight, context_parallel_from=0)
    assert "would take 4.7 GB from the KV cache" in caplog.text
    assert limits(2 * tight, context_parallel_from=512).context_parallel_from == 512
    with pytest.raises(FlashjaxError, match="or set context_parallel_from to 0"):
        limits(tight, context_parallel_from=512)


@pytest.mark.parametrize("tensor", [1, 2, 3, 8, 64])
@pytest.mark.parametrize("least", [0, 1, 70, 256])
def test_the_devices_divide_every_large_bucket_and_the_small_ones_stay(tensor, least):
    for most in 1, 11, 300, 4096, 5000:
        limits = SchedulerConfig(2, 1, most, 0, 1, 1, context_parallel_from=least)
        sizes = step_buckets(limits, tensor)
        assert sizes[-1] >= most
        assert all(size % tensor == 0 for size in filter(limits.is_large, sizes))
        small = [size for size in token_buckets(most) if not limits.is_large(size)]
        assert [size for size in sizes if not limits.is_large(size)] == small


@pytest.mark.slow
def test_the_estimate_follows_the_work_and_the_machine(release):
    limits = plan_for(release, h200 := GPUS["h200"], TP8).limits
    estimate = functools.partial(SpeedEstimate, release)
    split = estimate(h200, TP8, limits).prefill(2**17)
    unsplit = estimate(h200, TP8, limits._replace(context_parallel_from=0)).prefill(2**17)
    for part in "indexer", "hyper-connections":
        assert unsplit[part] == pytest.approx(8 * split[part], rel=0.01)
    assert unsplit["experts"] == split["experts"]

    over_a_network = estimate(h200._replace(per_host=4), TP8, limits).prefill(2**17)
    assert over_a_network.pop("collectives") > 7 * split.pop("collectives")
    assert over_a_network == split
    # So many sequences read every expert of the 40 layers, at no more than the memory's rate.
    every_expert = 40 * 384 * 3 * 5120 * 2304 * 17 / 32
    assert estimate(h200, TP8, limits).decode(256, 8192)["experts"] > every_expert / 8 / 4.8e12


@pytest.mark.slow
def test_the_plan_for_eight_h200(release):
    text = report(RELEASE, "m", "h200", 8)
    sizes, times = (row.split() for row in re.findall(r"^-tp 8  +(\d.*)", text, re.MULTILINE))
    assert float(sizes[1]) == round(bytes_held_twice(release, TP8) / 1e9, 1) == 4.7
    steps, prefills = list(map(float, times[:3])), list(map(float, times[3:]))
    assert steps == sorted(steps)
    assert prefills[0] < prefills[1] < prefills[2] < 15
    split, unsplit = map(float, re.search(r"estimated (\S+) s, and not (\S+) s", text).groups())
    assert split == pytest.approx(prefills[2], abs=0.06)
    assert unsplit > 2 * split
    assert len(re.findall("^For (latency|throughput), .*:$", text, re.MULTILINE)) == 2


def test_a_plan_for_a_model_with_a_short_context(tiny):
    text = report(tiny.config, "m", "h100", 1)
    assert re.search(r"\d +too long +too long\n", text)
    assert text.count("flashjax serve") == 1
    assert "For latency and throughput, -tp 1:" in text


@pytest.mark.parametrize(
    ("layout", "tokens", "xla_bytes"),
    [
        (ParallelConfig(tensor=8), 4096, 83.2e9),
        (ParallelConfig(tensor=8), 8192, 102.6e9),
        (ParallelConfig(data=8, expert_parallel=True), 32768, 118.0e9),
    ],
)
def test_the_plan_for_a_lora_step_is_just_above_what_xla_took(release, layout, tokens, xla_bytes):
    memory = TrainingMemory.of(release, layout, 16, tables=True)
    assert xla_bytes < memory.total(tokens) < 1.15 * xla_bytes
    assert memory.most_tokens(memory.total(tokens)) == tokens


def test_the_plan_for_training(capsys):
    assert main(["plan", "--gpu", "h200", "--lora-rank", "16"]) == 0
    (row,) = re.findall(r"^-tp 8  .*", capsys.readouterr().out, re.M)
    assert 8192 < int(row.split()[-1].replace(",", "")) < 16384
    assert main(["plan", "--gpu", "rtx4090", "--count", "1", "--lora-rank", "16"]) == 2
    assert "needs every expert on a GPU" in capsys.readouterr().err
