"""Engines whose routed experts are on the host. A CPU device stands in for a GPU."""

import functools
import gc
import itertools
import re
import shutil
from typing import NamedTuple

import jax
import numpy as np
import pytest
from compiling import recording_compiles
from conformance import (
    CASES,
    FEATURES,
    FEW_SIZES,
    SMALL_ENGINE,
    TINY,
    assert_case,
    assert_close,
    assert_same_reply,
    expected,
    greedy,
    prompt_of,
    whole_case,
)
from fuzz import assert_any_mix
from host_experts import HOST_ENGINE, assert_conformance

import flashjax
from benchmarks.engine import hot_experts
from checkpoints_convert.convert import convert
from flashjax import LLM, FlashjaxError
from flashjax.bench.load.engines import Engines
from flashjax.engine.runner.host_experts import hand_off, hot
from flashjax.engine.runner.host_experts.hand_off import HandOff
from flashjax.engine.runner.host_experts.uploads import ExpertUploader
from flashjax.engine.sync_engine import run_requests
from flashjax.options import Options
from flashjax.planning.experts import GROUPS_AHEAD
from pallas_kernels.cpp import library
from pallas_kernels.moe.host import HostExperts

pytestmark = [
    pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler"),
    pytest.mark.usefixtures("own_cache_folder"),
]
PLAIN = SMALL_ENGINE | FEW_SIZES | {"experts": "host", "device_expert_share": 0.3}


def _case(kernels, place, share):
    """The places differ only on the host, and the kernels only on the device."""
    quick = (kernels, place, share) == ("cpp", "disk", 0.3)
    in_ci = kernels == "cpp" or (kernels, place, share) == ("xla", "host", 0.3)
    marks = [] if quick else [pytest.mark.slow if in_ci else pytest.mark.exhaustive]
    return pytest.param(kernels, place, share, marks=marks)


@pytest.mark.parametrize(
    ("on_device", "place", "share"),
    [
        _case(*each)
        for each in itertools.product(["cpp", "xla", "pallas"], ["host", "disk"], [0, 0.3, 1])
    ],
)
def test_conformance(on_device, place, share):
    if jax.default_backend() != "cpu":
        pytest.skip("a GPU has a test of its own")
    with LLM(
        TINY, **HOST_ENGINE | {"kernels": on_device}, experts=place, device_expert_share=share
    ) as llm:
        assert f"experts={place}, host_kernels=cpp" in repr(llm)
        assert_conformance(llm, share)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["host", "disk"])
def test_conformance_on_a_gpu(place):
    with LLM(
        TINY, **HOST_ENGINE | {"kernels": "auto"}, experts=place, device_expert_share=0.3
    ) as llm:
        assert_conformance(llm, 0.3)


@pytest.mark.slow
def test_every_feature_at_once(llm, monkeypatch):
    with LLM(TINY, **HOST_ENGINE, experts="host", device_expert_share=0.3) as server:
        assert_any_mix(llm, server, 0, monkeypatch)


@pytest.mark.slow
def test_unfused_steps_and_traces_are_the_devices(llm):
    ids = CASES["odd"]["input_ids"]
    with LLM(TINY, **PLAIN, fuse_layers=False) as server:
        assert_close(server.logits(ids), expected("exact/odd")["logits"])
    with LLM(TINY, **PLAIN) as server:
        layers = zip(server.trace(ids).layers, llm.trace(ids).layers, strict=True)
        for actual, wanted in layers:
            np.testing.assert_array_equal(actual.experts, wanted.experts)
            assert_close(actual.moe_mixes.pre, wanted.moe_mixes.pre)


@pytest.mark.slow
def test_the_routed_experts_are_the_devices_and_weights_cannot_be_updated(llm):
    asking = [prompt_of("odd")], greedy(4, return_routed_experts=True)
    with LLM(TINY, **HOST_ENGINE, experts="host", device_expert_share=0.3) as server:
        actual, wanted = (each.generate(*asking)[0].routed_experts for each in (server, llm))
        np.testing.assert_array_equal(actual, wanted)
        with pytest.raises(FlashjaxError, match="experts are on the host"):
            server.update_weights(flashjax.load(TINY))


@pytest.mark.slow
def test_nothing_compiles_after_warm_up_or_for_a_swap():
    jax.clear_caches()
    with LLM(TINY, **HOST_ENGINE, experts="host", device_expert_share=0.3, warmup=True) as llm:
        with recording_compiles() as seen:
            assert_conformance(llm, 0.3)
        assert not seen


@pytest.mark.slow
def test_a_decoding_layer_crosses_once_while_the_device_works(monkeypatch):
    events, run, sums = [], HostExperts.run, hand_off.Sums

    class Running(NamedTuple):
        """The device's result, which nothing may wait for until the host has done its part."""

        partial: jax.Array

    def note_host(experts, layer, rows):
        events.append((layer, rows.shape))
        return run(experts, layer, rows)

    def launch(resident, *operands):
        events.append("device")
        return Running(resident(*operands))

    with LLM(TINY, **PLAIN | {"device_expert_share": 0}) as llm:
        programs = llm.engine.runner.forward.programs(1)
        for own in [*programs.encoder.hand_offs.values(), *programs.decoder.hand_offs.values()]:
            resident = functools.partial(launch, own.programs.resident)
            own.programs = own.programs._replace(resident=resident)
        monkeypatch.setattr(hand_off, "Sums", lambda running, host: sums(running.partial, host))
        monkeypatch.setattr(HostExperts, "run", note_host)
        monkeypatch.setattr(HostExperts, "gather", lambda *_: pytest.fail("weights crossed"))
        monkeypatch.setattr(jax, "block_until_ready", lambda _: pytest.fail("it waited"))
        llm.generate([[5]], greedy(3, ignore_eos=True))
    step = [event for layer in range(10) for event in ("device", (layer, (1, 128 + 2 * 4)))]
    assert events[: 3 * len(step)] == 3 * step
    assert set(events[3 * len(step) :]) <= {"device"}  # A step that ran ahead, and was dropped.


@pytest.mark.slow
def test_a_stream_runs_ahead_into_the_next_layer_and_sends_no_expert_twice(monkeypatch):
    options = SMALL_ENGINE | {"experts": "host", "device_expert_share": 0.3}
    with LLM(TINY, **options, stream_experts_from=32) as llm:
        runner, upload, wait = llm.engine.runner.host_experts, ExpertUploader.__call__, HandOff.wait
        sent, ahead, held = [], [], {layer: set(ids) for layer, ids in runner.hot.ids.items()}

        def note_upload(uploader, layer, ids, slots):
            sent.extend((layer, expert) for expert in ids if slots > 1)  # A swap has one.
            return upload(uploader, layer, ids, slots)

        def note_wait(*arguments):
            ahead.append([group.layer for group in runner.stream._ahead])
            return wait(*arguments)

        monkeypatch.setattr(ExpertUploader, "__call__", note_upload)
        monkeypatch.setattr(HandOff, "wait", note_wait)
        monkeypatch.setattr(HostExperts, "run", lambda *_: pytest.fail("the host ran them"))
        llm.logits(prompt_of("long")[:32])
    assert ahead[:3] == [[], [1] * GROUPS_AHEAD, [2] * GROUPS_AHEAD]
    assert len(set(sent)) == len(sent) > 10 * 8
    assert not any(expert in held[layer] for layer, expert in sent)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["host", "stream", "swap"])
def test_an_engine_goes_on_after_an_interrupt(fault, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def lose_the_slots(slots, *_):
        for array in slots:
            array.delete()
        interrupt()

    patches = {
        "host": (HostExperts, "run", interrupt),
        "stream": (HostExperts, "gather", interrupt),
        "swap": (hot, "_replacer", lambda *_: lose_the_slots),
    }
    prompt, params = whole_case("long")
    with LLM(TINY, **HOST_ENGINE, experts="host", device_expert_share=0.3) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(*patches[fault])
            with pytest.raises(KeyboardInterrupt):
                llm.generate([prompt], params)
        assert_case(llm.generate([prompt], params)[0], "long")


@pytest.mark.slow
@pytest.mark.parametrize("closes", [True, False])
def test_the_next_start_has_the_experts_that_were_used(closes):
    llm = LLM(TINY, **PLAIN)
    llm.logits(prompt_of("long"))
    own = llm.engine.runner.host_experts.hot
    own.count()
    counts = own.counts.by_layer
    if closes:
        llm.close()
    del llm, own
    gc.collect()
    with LLM(TINY, **PLAIN) as llm:
        for layer, ids in llm.engine.runner.host_experts.hot.ids.items():
            assert counts[layer][ids].min() > np.sort(counts[layer])[-4] - 0.02 > 0


@pytest.mark.slow
def test_a_benchmark_keeps_no_counts(tmp_path):
    engines = Engines(str(TINY), options := Options(**PLAIN))
    with engines.running(options) as engine:
        run_requests(engine, engine.input_processor.process(prompt_of("odd"), greedy(1), []))
        assert engine.runner.host_experts.hot.num_picks
    assert engines.facts["device_expert_share"] == 0.3
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.slow
def test_hot_experts_follow_skewed_routing(tmp_path):
    result = hot_experts.measure(TINY, tmp_path / "skewed")
    assert result.favoured == pytest.approx(0.7, abs=0.02)
    assert result.at_first < 0.3
    assert result.learnt >= 0.6


@pytest.mark.slow
def test_the_planner_starts_from_the_cost_of_each_row(llm):
    request = [prompt_of("short")], greedy(24, logprobs=-1, ignore_eos=True)
    options = PLAIN | FEATURES | {"adaptive_verification": True}
    with LLM(TINY, **options) as server:
        times = server.engine.scheduler.draft_planner.times
        assert times.can_choose
        assert times.sizes.tolist() == [*range(1, 9)]
        assert (np.diff(times.estimates()) > 0).all()
        assert_same_reply(server.generate(*request)[0], llm.generate(*request)[0])


@pytest.mark.slow
def test_a_converted_checkpoint_is_read_into_memory_and_not_left_on_disk(tmp_path):
    convert(str(TINY), folder := tmp_path / "converted", "orbax")
    with LLM(folder, **PLAIN) as llm:
        assert_close(llm.logits(CASES["odd"]["input_ids"]), expected("exact/odd")["logits"])
    with pytest.raises(FlashjaxError, match=r"cannot be on the disk.*convert --to hf"):
        LLM(folder, experts="disk")


@pytest.mark.slow
def test_auto_says_where_the_experts_go_and_why(monkeypatch, caplog):
    monkeypatch.setattr("flashjax.planning.weight_placement.expert_bytes", lambda _: 10**13)
    with LLM(TINY, **SMALL_ENGINE | FEW_SIZES) as llm:
        assert "engram=disk, experts=disk" in repr(llm)
        assert "device_expert_share=0.0," in repr(llm)
    assert "stay on the disk, as they take 10,000.0 GB, and" in caplog.text
    assert re.search(r"expect roughly [\d,.]+ tokens/s", caplog.text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"experts": "gpu"}, "one of auto, device, host, disk"),
        ({"device_expert_share": 30}, "from 0 to 1"),
        ({"device_expert_share": float("nan")}, "from 0 to 1"),
        ({"device_expert_share": True}, "from 0 to 1"),
        ({"stream_experts_from": -1}, "at least 0"),
        ({"experts": "device", "device_expert_share": 0.5}, 'as experts is "device"'),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(FlashjaxError, match=cause):
        LLM(TINY, **options)


def test_the_host_needs_its_kernels_and_a_checkpoint(monkeypatch):
    with pytest.raises(FlashjaxError, match="auto for a module"):
        LLM(flashjax.load(TINY), experts="host")

    def not_built():
        raise library.Unavailable("they have not been built")

    monkeypatch.setattr(library, "instruction_sets", not_built)
    with pytest.raises(FlashjaxError, match=r"cannot be on the host.*pallas_kernels\.cpp\.build"):
        LLM(TINY, experts="host", kernels="xla")
