"""Adding adapters, PEFT's files, and modules that users have changed."""

import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from conformance import DATA, DEMO_ENGINE, TINY, assert_close, random_tokens
from flax import nnx
from training import EXACT, adapted

import flashjax
from flashjax import LLM, FlashjaxError, load_lora, save_lora
from flashjax.checkpoint.peft_format import BASE, CONFIG, WEIGHTS, SavedAdapter
from flashjax.checkpoint.safetensors_format import TensorSpec, read_header
from flashjax.checkpoint.writer import encode_header
from flashjax.model.adapters import adapters_of

IDS = np.array([random_tokens(seed, 40) for seed in range(2)])


@pytest.fixture(scope="module")
def trained():
    return adapted("demo")


@pytest.fixture
def module():
    return flashjax.load("demo", **EXACT)


@pytest.fixture
def folder(trained, tmp_path):
    save_lora(trained, tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def arrays_in(folder):
    tensors = read_header(folder / WEIGHTS).items()
    return {
        key: own.mapped().view(np.float32).reshape(own.spec.shape).copy() for key, own in tensors
    }


def write_arrays(folder, arrays, kind="F32"):
    """The header's writer knows no F16, which has the size of BF16."""
    known = "BF16" if kind == "F16" else kind
    header = encode_header({key: TensorSpec(known, own.shape) for key, own in arrays.items()})
    header = header.replace(b'"BF16"', f'"{kind}"'.ljust(6).encode())
    (folder / WEIGHTS).write_bytes(header + b"".join(own.tobytes() for own in arrays.values()))


def assert_same_adapters(actual, wanted):
    jax.tree.map(np.testing.assert_array_equal, adapters_of(actual), adapters_of(wanted))


def test_the_files_have_pefts_layout_and_the_checkpoints_names(folder):
    config, arrays = json.loads((folder / CONFIG).read_text()), arrays_in(folder)
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 4, 8)
    assert {"attn.wq_a", "ffn.shared_experts.w2"} < set(config["target_modules"])
    assert arrays["base_model.model.layers.3.attn.wq_b.lora_A.weight"].shape == (4, 64)
    assert arrays["base_model.model.layers.3.attn.wq_b.lora_B.weight"].shape == (256, 4)
    stored = json.loads(
        (DATA.parents[1] / "flashjax/demo/model.safetensors.index.json").read_text()
    )
    for key in arrays:
        assert f"{key.split('.', 2)[2].split('.lora_')[0]}.weight" in stored["weight_map"]


def test_loading_replaces_a_modules_adapter_and_saving_a_folders(trained, module, folder):
    flashjax.add_lora(module, 2, targets=["gate"])
    load_lora(module, folder)
    assert_same_adapters(module, trained)
    save_lora(other := adapted("demo", 1, 3, targets=r"layers\.[12]\..*\.wkv"), folder)
    load_lora(module, str(folder))
    assert_same_adapters(module, other)
    assert sorted(path.name for path in folder.iterdir()) == [CONFIG, WEIGHTS, BASE]


def test_an_adapter_is_its_product_added_to_the_weight(trained):
    merged = flashjax.load("demo", dequantize=True, **EXACT)
    for name, (a, b, alpha) in adapters_of(trained).items():
        _, layer, *path = name.split(".")
        linear = merged.layers[int(layer)]
        for part in path:
            linear = getattr(linear, part)
        linear.weight[...] += alpha / len(a) * np.asarray(b) @ np.asarray(a)
    assert_close(trained(IDS), merged(IDS))


def test_format_1_keeps_opening():
    module = flashjax.load(TINY, **EXACT)
    load_lora(module, DATA / "adapter_v1")
    ((name, (a, b, alpha)),) = adapters_of(module).items()
    assert (name, a.shape, b.shape, alpha) == ("layers.2.attn.wkv", (2, 128), (64, 2), 4)
    assert (float(a[1, 5]), float(b[7, 0])) == (1.25, -0.5)


@pytest.mark.parametrize(("kind", "dtype"), [("BF16", ml_dtypes.bfloat16), ("F16", np.float16)])
def test_an_adapter_from_another_program(trained, module, folder, notices, kind, dtype):
    arrays = {
        key.replace("model.layers", "model.model.layers"): own.astype(dtype)
        for key, own in arrays_in(folder).items()
    }
    write_arrays(folder, arrays, kind)
    edit_config(
        folder, use_rslora=True, lora_alpha=4, base_model_name_or_path="a/b", use_dora=False
    )
    (folder / CONFIG).write_bytes((folder / CONFIG).read_text().encode("utf-8-sig"))
    (folder / BASE).unlink()
    load_lora(module, folder)
    assert "'a/b' as its base model" in notices.text
    jax.tree.map(lambda *both: assert_close(*both, 1e-3), *map(adapters_of, (module, trained)))


def without_a_b(folder):
    write_arrays(folder, dict([*arrays_in(folder).items()][:-1]))


def with_tensor(name, value=0.0):
    halves = {f"{name}.lora_{half}.weight": np.full((4, 4), value, np.float32) for half in "AB"}
    return lambda folder: write_arrays(folder, arrays_in(folder) | halves)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "there is no .*adapter_config.json"),
        (lambda folder: (folder / WEIGHTS).unlink(), "as safetensors"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"PK"), "cut off"),
        (lambda folder: (folder / CONFIG).write_text("{"), "cannot read"),
        (lambda folder: (folder / BASE).write_text('{"format": 2}'), "format 2.*upgrade"),
        (lambda folder: edit_config(folder, r=8), "wrong shape for layers.0.attn.*at rank 8"),
        (lambda folder: edit_config(folder, r="4"), "r in .*an integer"),
        (lambda folder: edit_config(folder, lora_alpha=None), "lora_alpha"),
        (lambda folder: edit_config(folder, use_dora=True), "use_dora"),
        (lambda folder: edit_config(folder, peft_type="IA3"), "must be LORA"),
        (without_a_b, "lacks a lora_A or a lora_B"),
        (with_tensor("layers.0.ffn.experts.0.w1"), "experts.0.w1', which is not among"),
        (with_tensor("layers.0.ffn.gate", np.nan), "NaN"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(trained, folder, damage, cause):
    damage(folder)
    module = nnx.clone(trained)
    with pytest.raises(FlashjaxError, match=cause):
        load_lora(module, folder)
    assert_same_adapters(module, trained)


def test_a_model_of_other_sizes_is_refused_before_its_weights_are_read(folder, checkpoint):
    for shard in checkpoint.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(FlashjaxError, match=r"wrong shape.*made for, 'demo'"):
        LLM(checkpoint, lora=folder)


def test_a_fine_tune_of_the_base_model_is_refused(module, folder, tmp_path):
    module.head.weight[...] *= 2
    flashjax.save(module, tmp_path / "other")
    other = flashjax.load(tmp_path / "other")
    for refused in load_lora, lambda _, lora: LLM(tmp_path / "other", lora=lora, **DEMO_ENGINE):
        with pytest.raises(FlashjaxError, match="another base model, then named 'demo'"):
            refused(other, folder)
    (folder / BASE).unlink()
    load_lora(other, folder)


def test_an_adapters_digest_follows_its_values(folder):
    before = SavedAdapter.read(folder).digest()
    edit_config(folder, lora_alpha=9)
    assert SavedAdapter.read(folder).digest() != before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 0}, "rank is 0"),
        ({"rank": 10**9}, "at most 1024"),
        ({"alpha": float("nan")}, "alpha"),
        ({"targets": ["q_proj"]}, "matches 'q_proj'; give a list of some of attn.wkv"),
        ({"targets": "wq_a"}, "matches 'wq_a'; give a list"),
        ({"targets": "("}, "not a regex"),
        ({"targets": []}, "a list of module names"),
        ({"rngs": 0}, "nnx.Rngs"),
        ({"rngs": nnx.Rngs(dropout=0)}, "a params key"),
        ({"alpha": 1e300}, "at most 1e9"),
    ],
)
def test_bad_settings_are_refused(module, options, cause):
    with pytest.raises(FlashjaxError, match=cause):
        flashjax.add_lora(module, **options)
    assert not adapters_of(module)


def test_a_second_adapter_none_and_a_diverged_one_are_refused(trained, module, tmp_path):
    with pytest.raises(FlashjaxError, match="already has an adapter"):
        flashjax.add_lora(trained)
    with pytest.raises(FlashjaxError, match="has no adapter"):
        save_lora(module, tmp_path)
    flashjax.add_lora(module)
    module.layers[0].attn.wkv.lora.b[...] *= np.nan
    with pytest.raises(FlashjaxError, match=r"layers\.0\.attn\.wkv\.lora_B\.weight holds NaN"):
        save_lora(module, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m.layers[1], "gain", nnx.Param(np.ones(3))), "layers.1.gain; change"),
        (lambda m: setattr(m.head, "weight", nnx.Param(m.head.weight[...])), "head.weight"),
        (lambda m: delattr(m.layers[0].attn, "attn_sink"), "lacks layers.0.attn.attn_sink"),
        (flashjax.add_lora, "save_lora"),
    ],
)
def test_save_refuses_what_the_format_has_no_place_for(module, tmp_path, change, cause):
    change(module)
    with pytest.raises(FlashjaxError, match=cause):
        flashjax.save(module, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_an_overridden_call_takes_effect_in_the_module_and_the_engine(module):
    class Scaled(type(module.head)):
        def __call__(self, x, backend):
            return super().__call__(x, backend) * self.gain[...]

    wanted = flashjax.load("demo", **EXACT)
    for name in "attn.wq_b", "attn.wo_a", "ffn.shared_experts.w1":
        ours, theirs = module.layers[1], wanted.layers[1]
        for part in name.split("."):
            ours, theirs = getattr(ours, part), getattr(theirs, part)
        ours.__class__, ours.gain = Scaled, nnx.Param(np.float32(2))
        theirs.scale[...] += 1
    assert_close(module(IDS), wanted(IDS))
    with LLM(module, **DEMO_ENGINE | EXACT) as llm:
        assert_close(llm.logits(IDS[0]), wanted(IDS)[0])
    module.head.__class__ = Scaled
    with pytest.raises(FlashjaxError, match="head's own __call__"):
        LLM(module)
