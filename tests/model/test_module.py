"""Traces, profiles, and modules that are served and saved."""

import gzip
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import CASES, PICTURES, SMALL_ENGINE, TINY, assert_close, expected, greedy
from flax import nnx

import flashjax
from flashjax import LLM, Completion, FlashjaxError
from flashjax.checkpoint.safetensors_format import read_headers, shard_names
from pallas_kernels.formats import dequantize_tiles, quantize_tiles

IDS = CASES["short"]["input_ids"]


def tensors(folder):
    found = read_headers(folder, shard_names(folder))
    return {name: (tensor.spec, tensor.mapped().tobytes()) for name, tensor in found.items()}


@pytest.mark.parametrize("engram", ["device", "disk"])
@pytest.mark.slow
def test_saving_a_packed_module_writes_the_same_bytes(tmp_path, engram):
    flashjax.save(flashjax.load(TINY, engram=engram), tmp_path)
    assert tensors(tmp_path) == tensors(TINY)
    for name in "config.json", "tokenizer.json":
        assert (tmp_path / name).read_bytes() == (TINY / name).read_bytes()


@pytest.mark.slow
def test_float_weights_are_packed_again(tmp_path):
    module = flashjax.load(TINY, dequantize=True)
    module.layers[0].ffn.experts.w1.weight[3] *= 2
    module.head.weight[...] *= -1
    flashjax.save(module, tmp_path)
    again = flashjax.load(tmp_path, dequantize=True)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(again), nnx.state(module))


@pytest.mark.parametrize("shape", [(64, 96), (40, 70)])
def test_tiles_are_rounded_to_the_nearest_value(shape):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal(shape, np.float32) * 10 ** rng.uniform(-9, 3, (shape[0], 1))
    weight[:32, :32] = 0
    packed = quantize_tiles(jnp.asarray(weight))
    scale = (2.0 ** (np.asarray(packed.scale, int) - 127)).repeat(32, 0).repeat(32, 1)
    scale = scale[: shape[0], : shape[1]]
    wanted = (weight.astype(np.float32) / scale).astype(jnp.float8_e4m3fn).astype(float) * scale
    np.testing.assert_array_equal(dequantize_tiles(packed, jnp.float32), wanted)
    assert 224 < np.abs(weight / scale)[32:, :32].max() <= 448


@pytest.mark.slow
def test_what_cannot_be_saved_harms_nothing(tmp_path):
    module = flashjax.load(TINY, dequantize=True)
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(FlashjaxError, match="not an empty folder"):
        flashjax.save(module, tmp_path)
    with pytest.raises(FlashjaxError, match=r"flashjax\.load"):
        flashjax.save(nnx.state(module), tmp_path / "new")
    module.layers[2].attn.wkv.weight[0, 0] = jnp.nan
    with pytest.raises(FlashjaxError, match=r"layers\.2\.attn\.wkv\.weight holds NaN"):
        flashjax.save(module, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_a_module_is_served_as_it_was_when_given():
    module = flashjax.load(TINY)
    module.head.weight[...] *= 2
    with LLM(module, **SMALL_ENGINE) as llm:
        module.head.weight[...] *= 0
        assert_close(llm.logits(IDS) / 2, expected("exact/short")["logits"])
    assert module.drafter is not None


def test_a_trace_holds_the_references_values(featured):
    llm, case = featured(), CASES["odd"]
    llm.generate(case["input_ids"], greedy(1))  # A cached prefix must not be skipped.
    trace, wanted = llm.trace(case["input_ids"], stream=True), expected("exact/odd")
    for index, layer in enumerate(trace.layers):
        own = {k.split(".")[2]: v for k, v in wanted.items() if k.startswith(f"layers.{index}.")}
        np.testing.assert_array_equal(np.sort(layer.experts), own["router_indices"])
        assert_close(np.sort(layer.expert_weights), np.sort(own["router_weights"]))
        assert_close(layer.stream, own["stream"])
        assert_close(layer.moe_mixes.pre, own["pre_mix"])
        for name, mix in layer.attention_mixes._asdict().items():
            assert_close(mix, own[f"hc_attn_{name}"])
        if "engram_gate" in own:
            assert_close(layer.engram_gates, own["engram_gate"])
        if "topk_indices" in own:
            groups = np.sort(layer.selected // layer.ratio)
            np.testing.assert_array_equal(groups, np.sort(own["topk_indices"]))
    assert "".join(trace.tokens).startswith(case["prompt"])
    assert [layer.engram_gates is not None for layer in trace.layers[:3]] == [False, True, False]
    assert llm.trace(IDS).layers[0].stream is None


def test_a_trace_of_a_chat_with_an_image(llm):
    trace = llm.trace([{"role": "user", "content": [PICTURES[0], "naive"]}], thinking=False)
    in_image, gates = trace.token_ids == 759, trace.layers[1].engram_gates
    assert in_image.sum() > 4
    assert not gates[in_image].any()
    assert ((gates[~in_image] > 0) & (gates[~in_image] < 1)).all()


@pytest.mark.slow
def test_a_fused_engine_is_traced_stage_by_stage(llm, engine):
    actual, wanted = (each.trace(IDS).layers[-1] for each in (engine(fuse_layers=True), llm))
    np.testing.assert_array_equal(actual.selected, wanted.selected)


@pytest.mark.slow
def test_a_profile_names_the_models_parts_and_the_engines_phases(featured, tmp_path):
    llm, messages = featured(), [{"role": "user", "content": [PICTURES[0], "naive"]}]
    llm.chat(messages, greedy(3))
    with featured().profile(tmp_path):
        llm.chat(messages, greedy(3))
        with pytest.raises(FlashjaxError, match="end any that is running"), llm.profile(tmp_path):
            pass
    (perfetto,) = tmp_path.rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(perfetto.read_bytes()))["traceEvents"]
    phases = {"schedule", "vision", "encoder", "decoder", "sample", "draft", "read_back", "record"}
    assert phases <= {event.get("name") for event in events}
    parts = "engram compressor indexer attention moe hyper_connection head draft_head".split()  # noqa: SIM905
    assert {f"jit_{part}" for part in parts} <= {
        e.get("args", {}).get("hlo_module") for e in events
    }
    (xplane,) = tmp_path.rglob("*.xplane.pb")
    for scope in b"moe/router", b"moe/routed_experts", b"moe/shared_expert":
        assert scope in xplane.read_bytes()


def test_printing(llm):
    made = Completion(text="<b>", token_ids=[7] * 999, finish_reason="stop", prompt_tokens=3)
    assert repr(made) == (
        "Completion(text='<b>', finish_reason='stop', prompt_tokens=3, len(token_ids)=999)"
    )
    assert "&lt;b&gt;" in made._repr_html_()
    assert "kernels" in llm._repr_html_()


@pytest.mark.slow
def test_the_module_traces_with_64_bit_types_on():
    module = flashjax.load(TINY, kernels="xla")
    with jax.enable_x64():
        logits = jax.eval_shape(module, np.arange(64))
    assert (logits.shape, logits.dtype) == ((64, 768), jnp.float32)
