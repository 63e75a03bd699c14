"""Bad input gets one line that names the cause and the fix, before any long work."""

import contextlib
import json

import numpy as np
import pytest
from conformance import SMALL_ENGINE, TINY, assert_idle, greedy

import flashjax
from flashjax import LLM, FlashjaxError, SamplingParams
from flashjax.checkpoint.config_file import config_to_json, read_config
from flashjax.checkpoint.safetensors_format import TensorSpec, read_headers, shard_names
from flashjax.checkpoint.writer import write_shards
from flashjax.config import RELEASE

SHARD = "model-00002-of-00003.safetensors"


@contextlib.contextmanager
def refused(pattern):
    with pytest.MonkeyPatch.context() as patch:
        for long_work in (
            "flashjax.engine.loader.read_weights",
            "flashjax.engine.runner.model_runner.ModelRunner.execute",
        ):
            patch.setattr(long_work, lambda *_: pytest.fail("the work began"))
        with pytest.raises(FlashjaxError, match=pattern) as caught:
            yield
    assert "\n" not in str(caught.value)


def edit_json(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("damage", "pattern"),
    [
        (lambda data: None, "is missing"),
        (lambda data: data[:-1], "is cut off at"),
        (lambda data: data[:100], "is cut off"),
        (lambda data: b"", "is cut off"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "not a safetensors file"),
        (lambda data: data[:8] + b"?" + data[9:], "damaged header"),
    ],
)
def test_a_damaged_shard(checkpoint, damage, pattern):
    data = damage((checkpoint / SHARD).read_bytes())
    (checkpoint / SHARD).unlink()
    if data is not None:
        (checkpoint / SHARD).write_bytes(data)
    with refused(f"{SHARD} .*{pattern}.*; download"):
        LLM(checkpoint)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_an_fp8_weight_with_a_nan(checkpoint, code):
    name = "layers.3.attn.wkv.weight"
    tensor = read_headers(checkpoint, shard_names(checkpoint))[name]
    with tensor.path.open("r+b") as file:
        file.seek(tensor.end - 1)
        file.write(bytes([code]))
    with pytest.raises(FlashjaxError, match=f"{name} holds NaN.*; download"):
        LLM(checkpoint)


@pytest.mark.parametrize(
    ("name", "spec", "pattern"),
    [
        ("layers.3.ffn.experts.7.w2.scale", None, "missing the tensor"),
        ("mtp.2.markov_head.head.weight", None, "missing the tensor"),
        ("vision.blocks.2.norm1.weight", TensorSpec("BF16", (64,)), "unexpected tensor"),
        ("layers.3.attn.extra.weight", TensorSpec("F32", (2,)), "unexpected tensor"),
        ("layers.3.attn.wkv.weight", TensorSpec("F8_E4M3", (128, 64)), r"wrong shape.*\[64, 128\]"),
        ("layers.3.attn.wkv.weight", TensorSpec("BF16", (64, 128)), "wrong type.*BF16"),
    ],
)
@pytest.mark.slow_if(name=["mtp.2.markov_head.head.weight", "vision.blocks.2.norm1.weight"])
def test_a_wrong_tensor(checkpoint, name, spec, pattern):
    specs = {n: t.spec for n, t in read_headers(TINY, shard_names(TINY)).items()} | {name: spec}
    specs = {name: spec for name, spec in specs.items() if spec}
    write_shards(checkpoint, specs, lambda _, spec: [np.zeros(spec.size, np.uint8)])
    with refused(f"(?=.*{name}).*{pattern}.*; use"):
        LLM(checkpoint)


@pytest.mark.parametrize(
    ("section", "key", "value", "pattern"),
    [
        (None, "model_type", "llama", "architecture is 'llama'.*use a DeepSeek"),
        (None, "architectures", ["DeepseekV4ForCausalLM"], "architecture is"),
        (None, "quantization_config", None, "quantization_config is None"),
        ("quantization_config", "quant_method", "awq", "'awq'.*use DeepSeek's own"),
        ("quantization_config", "weight_block_size", [128, 128], "weight_block_size"),
        ("text_config", "scoring_func", "softmax", "scoring_func.*sqrtsoftplus"),
        ("text_config", "hidden_size", "128", "hidden_size is '128'.*integer"),
        ("text_config", "sliding_window", 0, "sliding_window must be above 0"),
        ("text_config", "compress_ratios", [0, 0], "compress_ratios"),
        ("text_config", "kv_source_layer_ids", [4, 6], "layer 2 must follow"),
        ("text_config", "engram_vocab_size", 200, "engram_num_embeddings"),
        ("text_config", "rope_scaling", {"rope_type": "linear"}, "yarn"),
        ("text_config", "rope_scaling", {"rope_type": "yarn"}, "factor is missing"),
    ],
)
def test_a_config_that_cannot_run(checkpoint, section, key, value, pattern):
    edit_json(checkpoint / "config.json", lambda c: c.get(section, c).update({key: value}))
    with refused(pattern):
        LLM(checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(checkpoint, encoding):
    path = checkpoint / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_config(path) == read_config(TINY / "config.json")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_a_small_file_that_is_cut_off(checkpoint, name):
    (checkpoint / name).write_bytes((TINY / name).read_bytes()[:200])
    with refused(f"cannot read .*{name}"):
        LLM(checkpoint)


def test_a_tokenizer_that_does_not_fit_engram(checkpoint):
    edit_json(checkpoint / "tokenizer.json", lambda t: t["added_tokens"][-1].update(content="THE"))
    with refused("630 Engram token classes.*631.*use the tokenizer.json"):
        LLM(checkpoint)


@pytest.mark.slow
def test_weights_that_exceed_memory(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(config_to_json(RELEASE)))
    for probe in "free_host_memory", "free_device_memory":
        monkeypatch.setattr(f"flashjax.runtime.device.{probe}", lambda *_: 80 * 10**9)
    with refused(r"resident take 307.5 GB a device, but 80.0 GB .* more memory.*auto"):
        LLM(tmp_path, kernels="xla", experts="device")
    monkeypatch.setattr("flashjax.runtime.device.free_device_memory", lambda *_: 8 * 10**9)
    with refused(r"resident take 11.5 GB a device, but 8.0 GB .* more memory$"):
        LLM(tmp_path, kernels="xla")
    for probe in "free_host_memory", "free_device_memory":
        monkeypatch.setattr(f"flashjax.runtime.device.{probe}", lambda *_: 400 * 10**9)
    with refused('Engram tables take 202.8 GB.*set engram to "disk"'):
        LLM(tmp_path, kernels="xla", engram="device")


def test_no_such_model(tmp_path):
    with refused("no folder"):
        LLM(tmp_path / "absent")
    with refused("has no config.json"):
        LLM(tmp_path)
    with refused("is a file"):
        LLM(TINY / "config.json")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"max_num_seq": 2}, "no option 'max_num_seq'; did you mean max_num_seqs"),
        ({"dtype": "float16"}, "one of auto, bfloat16, float32"),
        ({"max_num_seqs": 0}, "at least 1"),
        ({"max_num_batched_tokens": 2.5}, "integer"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"warmup": "yes"}, "True or False"),
        ({"num_speculative_tokens": 6}, "at most 5"),
        ({"block_size": 7}, "multiple of 2"),
        ({"max_model_len": 16385}, "the model's 16384"),
        ({"num_pages": 31}, "hold 248 tokens; lower it or raise num_pages"),
        ({"num_pages": 10**12}, "lower it to"),
        ({"max_num_seqs": 10**9}, "lower max_num_seqs"),
    ],
)
def test_a_bad_option(options, pattern):
    with refused(pattern):
        LLM(TINY, **SMALL_ENGINE | options)


@pytest.mark.parametrize(
    "params",
    [
        {"max_token": 1},
        {"max_tokens": 0},
        {"min_tokens": 5, "max_tokens": 4},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 2},
        {"seed": 0.5},
        {"n": True},
        {"stop": [""]},
        {"stop_token_ids": ["a"]},
        {"logprobs": -2},
        {"logit_bias": {1: float("inf")}},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"json_schema": "{"},
        {"regex": "a", "choices": ["a"]},
        {"choices": []},
        {"thinking_budget": -1},
    ],
)
def test_a_bad_sampling_parameter(params):
    with refused(next(iter(params))):
        SamplingParams(**params)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda llm: llm.generate(["fine", ""]), "prompt 1 is empty"),
        (lambda llm: llm.generate([[]]), "is empty"),
        (lambda llm: llm.stream(""), "is empty"),
        (lambda llm: llm.logits([]), "is empty"),
        (lambda llm: llm.generate([[5] * 256]), "256 tokens.*max_model_len is 256; shorten"),
        (lambda llm: llm.generate([[5] * 250], greedy(9, min_tokens=7)), "at least 7"),
        (lambda llm: llm.logits([5] * 257), "too long"),
        (lambda llm: llm.generate([[5, 768]]), "id 768.*0 to 767"),
        (lambda llm: llm.logits(np.array([-1])), "id -1"),
        (lambda llm: llm.generate([[5, 2**70]]), "outside the vocabulary"),
        (lambda llm: llm.generate([[0.5]]), "list of token ids"),
        (lambda llm: llm.generate(["\ud800"]), "not valid Unicode"),
        (lambda llm: llm.generate(None), "a list of texts"),
        (lambda llm: llm.generate(["a"], greedy(1, logit_bias={768: 1})), "768 in logit_bias"),
        (lambda llm: llm.generate(["a"], greedy(1, stop_token_ids=[768])), "in stop_token_ids"),
        (lambda llm: llm.generate(["a"], [greedy(1)] * 2), "one a prompt"),
        (lambda llm: llm.generate(["a"], {"max_tokens": 1}), "a SamplingParams"),
        (lambda llm: llm.stream("a", greedy(1, n=2)), "n is 2"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat([{"role": "robot", "content": "a"}]), "robot"),
        (
            lambda llm: llm.chat([{"role": "user", "content": "a"}], reasoning_effort=101),
            "1 to 100",
        ),
    ],
)
def test_a_bad_request(llm, call, pattern):
    with refused(pattern):
        call(llm)
    assert_idle(llm)


def test_the_plain_module_refuses_bad_ids():
    module = flashjax.load(TINY)
    with refused("id 768"):
        module([1, 768])
    with refused("non-empty array"):
        module([])


def test_kv_cache_memory_bytes_sizes_the_pages(llm):
    page, options = llm.engine.cache_layout.bytes_per_page, SMALL_ENGINE | {"num_pages": None}
    pages = llm.engine.limits.num_pages
    with LLM(TINY, **options, kv_cache_memory_bytes=pages * page + page - 1) as sized:
        assert sized.engine.limits.num_pages == pages
    for size, cause in (page - 1, "at least one page"), (2**60, "must be at most"):
        with pytest.raises(FlashjaxError, match=f"kv_cache_memory_bytes is .*{cause}"):
            LLM(TINY, **options, kv_cache_memory_bytes=size)
