"""Serving adapters, and changing an engine's weights."""

import json
import threading

import jax
import numpy as np
import pytest
from compiling import recording_compiles
from conformance import DEMO_ENGINE, TINY, assert_close, assert_idle, greedy, random_tokens
from flax import nnx
from training import EXACT, adapted, move, sampled_logprobs

import flashjax
from flashjax import LLM, FlashjaxError
from flashjax.cli.main import main
from flashjax.engine.sync_engine import running
from pallas_kernels.cpp import library

pytestmark = pytest.mark.slow

OPTIONS = DEMO_ENGINE | EXACT | {"block_size": 8, "max_model_len": 512, "max_lora_rank": 4}
PROMPT = random_tokens(0, 30)
REPLY = greedy(10, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def versions():
    return [adapted("demo", seed) for seed in range(2)]


@pytest.fixture
def llm():
    with LLM(**OPTIONS) as llm:
        yield llm


def assert_from(completion, module):
    wanted = module.logprobs(completion.prompt_token_ids + completion.token_ids)
    assert_close(sampled_logprobs(completion), wanted[completion.prompt_tokens - 1 :])


def assert_serves(llm, module):
    assert_from(llm.generate([PROMPT], REPLY)[0], module)


def test_each_way_to_serve_an_adapter_gives_the_modules_logits(platform, versions, tmp_path):
    (module, _), options = versions, OPTIONS | {"max_lora_rank": None}
    flashjax.save_lora(module, tmp_path)
    base = flashjax.load("demo", **EXACT)
    assert np.abs(module(PROMPT) - base(PROMPT)).max() > 0.1
    for model, lora in (module, None), ("demo", tmp_path), (base, tmp_path):
        with LLM(model, lora=lora, **options) as llm:
            assert "lora_rank=4" in repr(llm)
            assert_close(llm.logits(PROMPT), module(PROMPT))


@pytest.mark.parametrize("fuse_layers", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_no_update_compiles(platform, versions, fuse_layers):
    committed, base = nnx.clone(versions[1]), flashjax.load("demo", **EXACT)
    nnx.update(committed, jax.device_put(nnx.state(committed), jax.devices()[0]))
    narrow = nnx.clone(versions[1])
    nnx.update(
        narrow, jax.tree.map(lambda a: a.astype("bfloat16"), nnx.state(narrow, nnx.LoRAParam))
    )
    modules = [versions[0], committed, narrow, adapted("demo", 2, 3, targets=["attn.wo_a"]), base]
    with LLM(**OPTIONS, fuse_layers=fuse_layers, warmup=True) as llm:
        with recording_compiles() as seen:
            replies = []
            for module in modules:
                llm.update_weights(module)
                replies += llm.generate([PROMPT], REPLY)
        assert not seen
    for reply, module in zip(replies, modules, strict=True):
        assert reply.cached_tokens == 0
        assert_from(reply, module)


def test_the_engine_keeps_its_own_copy_of_what_is_trained(llm):
    module = adapted("demo")
    llm.update_weights(module)
    for array in jax.tree.leaves(nnx.state(module, nnx.Param)):
        array.delete()  # As donating them to a step would.
    assert_serves(llm, adapted("demo"))


@pytest.mark.parametrize(("ours", "theirs"), [("auto", "auto"), ("device", "disk")])
def test_every_kind_of_weight_is_updated(ours, theirs, tmp_path):
    module = flashjax.load("demo", **EXACT)
    module.head.weight[...] *= 0.5
    module.layers[0].attn.wo_b.scale[...] += 1
    module.layers[1].engram.embed.scale[...] += 1
    module.layers[2].ffn.experts.w2.scale[...] += 1
    flashjax.save(module, tmp_path)
    with LLM(**OPTIONS, engram=ours) as llm:
        for name in tmp_path, "demo":
            llm.update_weights(module := flashjax.load(name, **EXACT, engram=theirs))
            assert_serves(llm, module)


@pytest.mark.exhaustive
def test_repacked_weights_are_updated(monkeypatch):
    monkeypatch.setattr(library, "ROUNDS_FROM", 1)
    module = flashjax.load("demo")
    module.head.weight[...] *= 0.5
    module.layers[0].attn.wo_b.scale[...] += 1
    with LLM(**DEMO_ENGINE) as llm, LLM(module, **DEMO_ENGINE) as wanted:
        assert "activations=int8" in repr(llm)
        assert np.abs(llm.logits(PROMPT) - wanted.logits(PROMPT)).max() > 1
        with recording_compiles() as seen:
            llm.update_weights(module)
            np.testing.assert_array_equal(llm.logits(PROMPT), wanted.logits(PROMPT))
        assert not seen


def test_earlier_requests_finish_with_the_old_weights_and_later_ones_get_the_new(
    llm, versions, monkeypatch
):
    def requests(count):
        return [llm.engine.input_processor.process(PROMPT, REPLY)[0] for _ in range(count)]

    llm.update_weights(versions[0])
    late, step = [], llm.engine.step

    def step_and_send():
        outputs = step()
        if not late:
            late.extend(llm.engine.add_requests(requests(3)))
            llm.engine.abort([late[0].id])
        return outputs

    with running(llm.engine, requests(12)) as early:  # Some decode, and some wait for a slot.
        while not early[0].token_ids:
            step()
        monkeypatch.setattr(llm.engine, "step", step_and_send)
        llm.update_weights(versions[1])
        assert [state.finish_reason for state in late] == ["abort", None, None]
    for state in early:
        assert_from(state.completion(), versions[0])
    for state in late[1:]:
        while not state.finish_reason:
            step()
        assert_from(state.completion(), versions[1])
    assert_idle(llm)


def test_updates_from_another_thread_never_mix_in_a_reply(llm, versions):
    wanted = []
    for module in versions:
        llm.update_weights(module)
        wanted.append(sampled_logprobs(llm.generate([PROMPT], REPLY)[0]))
    updates = threading.Thread(target=lambda: [*map(llm.update_weights, versions * 3)])
    updates.start()
    seen = set()
    for completion in llm.map(iter(lambda: updates.is_alive() and PROMPT, False), REPLY):
        distances = [np.abs(sampled_logprobs(completion) - own).max() for own in wanted]
        assert min(distances) < 1e-4
        seen.add(np.argmin(distances))
    assert seen == {0, 1}


def test_an_interrupted_update_leaves_the_old_weights(llm, versions, monkeypatch):
    llm.update_weights(versions[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(llm.engine, "step", lambda: (_ for _ in ()).throw(KeyboardInterrupt))
        llm.update_weights(versions[1])
    assert_serves(llm, versions[0])


def test_no_offloaded_prefix_outlives_its_weights(versions, tmp_path):
    def hit(llm):
        llm.engine.reset_prefix_cache()  # Of the device alone.
        (reply,) = llm.generate([PROMPT], REPLY)
        llm.engine.offload.flush()
        return reply

    options = OPTIONS | {"kv_offloading_size": 0.1, "kv_offloading_dir": tmp_path / "kv"}
    with LLM(**options) as llm:
        assert [hit(llm).cached_tokens for _ in range(2)] == [0, 24]
        files = sorted((tmp_path / "kv").rglob("*"))
        for module in versions:
            llm.update_weights(module)
            for cached in 0, 24:
                assert_from(reply := hit(llm), module)
                assert reply.cached_tokens == cached
        llm.reset_prefix_cache()
        assert hit(llm).cached_tokens == 0
    assert sorted((tmp_path / "kv").rglob("*")) == files
    for module, cached in zip([*versions, versions[0]], (0, 0, 24), strict=True):
        flashjax.save_lora(module, tmp_path / "adapter")
        with LLM(**options, lora=tmp_path / "adapter") as llm:
            assert_from(reply := hit(llm), module)
            assert reply.cached_tokens == cached


def with_a_parameter():
    module = flashjax.load("demo", **EXACT)
    module.layers[0].gain = nnx.Param(np.ones(1))
    return module


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "demo", "one that flashjax.load returned"),
        (lambda: flashjax.load(TINY), "config is not that"),
        (lambda: flashjax.load("demo", dequantize=True), r"float32.*quantize\(\) first"),
        (lambda: adapted("demo", rank=5), "rank is 5.*higher max_lora_rank"),
        (lambda: adapted("demo", targets=["gate"]), "layers.0.ffn.gate.*lora_target_modules"),
        (with_a_parameter, "no layers.0.gain"),
    ],
)
def test_a_module_that_does_not_fit_is_refused_and_changes_nothing(llm, versions, make, cause):
    llm.update_weights(versions[0])
    with pytest.raises(FlashjaxError, match=cause):
        llm.update_weights(make())
    assert_serves(llm, versions[0])


def test_an_engine_with_no_room_or_another_cache_says_so(versions, notices):
    with LLM(**DEMO_ENGINE) as llm:
        with pytest.raises(FlashjaxError, match="set max_lora_rank"):
            llm.update_weights(versions[0])
        assert "differ in kv_cache_dtype" in notices.text
    with pytest.raises(FlashjaxError, match="closed"):
        llm.update_weights(versions[0])


def test_an_engine_of_a_module_in_training_warns_at_once(versions, notices):
    LLM(flashjax.load("demo"), **DEMO_ENGINE).close()
    assert "differ" not in notices.text
    LLM(versions[0], **DEMO_ENGINE, dtype="bfloat16").close()
    assert "differ in kv_cache_dtype" in notices.text
    assert "differ in dtype" in notices.text


def test_training_goes_on_without_reaching_the_engine(versions):
    module = nnx.clone(versions[0])
    with LLM(module, **OPTIONS) as llm:
        move(module, 5)
        assert_serves(llm, versions[0])
        llm.update_weights(module)
        assert_serves(llm, module)


def test_the_commands_take_an_adapter(versions, tmp_path, capsys):
    flashjax.save_lora(versions[0], tmp_path)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    flags += ["--json", "--logprobs=0", "--max-tokens=3", "--lora", str(tmp_path)]
    assert main(["generate", "Hello", *flags, "--lora-target-modules", "wo_a", "gate"]) == 0
    fields = json.loads(capsys.readouterr().out)
    fields["logprobs"] = [{int(k): v for k, v in row.items()} for row in fields["logprobs"]]
    assert_from(flashjax.Completion(**fields), versions[0])
