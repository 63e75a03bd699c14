"""Launch lines and config files that were written for vLLM."""

import json
import os
import random
import shlex

import pytest
from launching import launched, parsed
from servers import CHAT, wait_until

from serving.flag_values import expand_number, json_value
from serving.launch import vllm_only

PUBLISHED = {
    "speculation": """-tp 2 -pp 1 -ep --enforce-eager --max-model-len auto
        --kv-cache-dtype fp8_ds_mla --spec-method dspark --spec-tokens 5 --load-format auto --seed 0
        --disable-uvicorn-access-log""",
    "ranks": """--data-parallel-size 2 --enable-expert-parallel --all2all-backend deepep_low_latency
        --attention_config.use_fp4_indexer_cache=True --engram-config.cpu_offload false
        --block-size 256 --max-model-len 8K --max-num-batched-tokens 2k --enable-chunked-prefill
        --async-scheduling""",
    "front": """--distributed-executor-backend mp --no-enable-flashinfer-autotune
        --no-enable-log-requests --generation-config vllm
        --override-generation-config '{"temperature": 0.6}' --root-path /llm
        --allowed-origins '["https://example.org"]' --enable-request-id-headers
        --scheduling-policy priority""",
    "nixl": """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""",
}


@pytest.mark.slow
@pytest.mark.exhaustive_if(warms_up=True)
@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_line_starts_the_demo(name, warms_up, tmp_path):
    if name == "nixl":
        pytest.importorskip("nixl_cu13")
    line = PUBLISHED[name].replace("-tp 2", "-tp 1")  # The demo is too narrow to split.
    line, log = f"demo {line}{'' if warms_up else ' --no-warmup'}", tmp_path / "log"
    with launched(line, log) as (process, client):
        wait_until(lambda: process.poll() is not None or "ready at" in log.read_text(), 900)
        assert process.poll() is None, log.read_text()
        assert client.get("/health").ok
        if warms_up:
            reply = client.ask(CHAT, temperature=0).json()
            assert reply["choices"][0]["message"]["content"] == "323"
        process.terminate()
        assert process.wait(60) == 0


def has(launch, **wanted):
    return {name: getattr(launch, name) for name in wanted} == wanted


def test_what_the_published_lines_mean(capfd):
    _, options, settings, _ = parsed(PUBLISHED["speculation"])
    assert has(options, tensor_parallel_size=2, enable_expert_parallel=True, max_model_len=None)
    assert has(options, kv_cache_dtype="packed", num_speculative_tokens=5, warmup=True)
    assert (settings.seed, settings.http.logs_successes) == (0, False)
    assert (
        "ignored: --pipeline-parallel-size, --enforce-eager, --load-format\n"
        in capfd.readouterr().err
    )

    options = parsed(PUBLISHED["ranks"]).options
    assert has(options, max_model_len=8192, max_num_batched_tokens=2000, engram="device")
    assert "ignored: --all2all-backend, --attention-config\n" in capfd.readouterr().err

    settings = parsed(PUBLISHED["front"]).settings
    assert has(settings, generation_overrides={"temperature": 0.6}, scheduling_policy="priority")
    assert has(settings.http, root_path="/llm", logs_successes=False)
    assert settings.http.cors["allow_origins"] == ["https://example.org"]


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (
            "--max_model_len=1M --max-num-seqs 1 --max_num_seqs 3",
            {"max_model_len": 2**20, "max_num_seqs": 3},
        ),
        ("--max-model-len 25.6k", {"max_model_len": 25_600}),
        ("--max-model-len -1", {"max_model_len": None}),
        ("--enforce-eager demo -O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 -tp=1", {}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        (
            "--no_enable_prefix_caching --warmup=false",
            {"enable_prefix_caching": False, "warmup": False},
        ),
        (
            "--num-gpu-blocks-override 9 --kv-cache-memory-bytes 4G",
            {"num_pages": 9, "kv_cache_memory_bytes": 2**32},
        ),
        (
            "--kv-cache-dtype fp8_e4m3 --download-dir /w",
            {"kv_cache_dtype": "packed", "download_dir": "/w"},
        ),
        (
            '-sc.method ngram -sc \'{"num_speculative_tokens": 3, "x": 1}\'',
            {"speculative_method": "ngram", "num_speculative_tokens": 3},
        ),
        (
            "--engram_config.cpu_offload=True --swa-bounded-replay",
            {"engram": "host", "decoder_replay": "bounded"},
        ),
        ("--model demo --tokenizer demo --hf-overrides {} --no-enable-lora --hf-token", {}),
        ("--structured-outputs-config.backend xgrammar -q deepseek_v4_fp8 --log-level INFO", {}),
        ("--kv-events-config.enable_kv_cache_events false --chat-template None", {}),
        ("--revision None -sc None --kv-transfer-config None", {"revision": None}),
        (
            "-dp 4 -dpl 2 -dpa 10.0.0.1 -dpp 13345",
            {"nnodes": 2, "node_rank": 0, "master_port": 13345},
        ),
        (
            "-dp 4 -dpl 2 -dpa h --headless -dpr 2",
            {"nnodes": 2, "node_rank": 1, "master_addr": "h"},
        ),
        ("-tp 2 -n 2 -r 1 --headless", {"nnodes": 2, "node_rank": 1}),
    ],
)
def test_spellings_of_options(line, wanted):
    launch = parsed(line)
    assert launch.model == "demo"
    assert has(launch.options, **wanted)


def test_a_word_after_a_flag_with_an_equals_sign_is_the_model():
    model, _, settings, _ = parsed("--api-key=k someone/model --served-model-name=a b")
    assert (model, settings.api_keys, settings.names) == ("someone/model", ("k",), ("a", "b"))


def test_vllms_logging_config_and_a_misspelt_key(capfd):
    assert parsed(
        "--logging-config.formatter json --log-level WARNING --engram-config.cpu_ofload 1"
    )
    assert "did you mean cpu_offload?" in json.loads(capfd.readouterr().err)["message"]


def test_spellings_of_server_flags(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "old")
    settings = parsed(
        "demo --served_model_name a_b 4K --api-key=-x --api-key y --limit-mm-per-prompt.image 1k "
        "--profiler-config.profiler torch --profiler-config.torch_profiler_dir /p --hf-token new "
        "--max-num-queued-reqs 7 --allowed-origins HTTPS://Example.org/ http://a:1 --root-path llm/"
    ).settings
    assert has(settings, names=("a_b", "4K"), api_keys=("-x", "y"), max_images=1000)
    assert (str(settings.profile_dir), settings.max_sequences_in_flight) == ("/p", 7)
    assert settings.http.cors["allow_origins"] == ["https://example.org", "http://a:1"]
    assert (settings.http.root_path, os.environ["HF_TOKEN"]) == ("/llm", "new")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--max-modle-len 8K", "did you mean --max-model-len?"),
        ("--enforce_eagre", "did you mean --enforce-eager?"),
        ("--tensor-parallel 2", "did you mean --tensor-parallel-size?"),
        ("--max-model-len 1.5K", "write 1.5k"),
        ("--max-model-len --port 1", "--max-model-len needs a value"),
        ("--port.x 1", "not a JSON flag"),
        ("-sc.method x -sc.method.y z", "must be an object"),
        ("demo --enforce-eager true", "no flag takes 'true'"),
        ("-pp 2", "no pipeline parallelism"),
        ("--load-format dummy", "flashjax synthesize"),
        ("--hf-overrides.rope_scaling.factor 2", "its own config.json"),
        ("--structured-outputs-config.enable_in_reasoning true", "not implemented"),
        ("--allowed-local-media-path /", "never read"),
        ("--middleware auth.Check", "no plug-ins"),
        ("--kv-cache-dtype bfloat16", "--kv-cache-dtype"),
        ("--tokenizer other/model", "the model's own"),
        ("--headless", "cannot be --headless"),
        ("-dp 4 -dpl 3", "a divisor of -dp"),
        ("--override-generation-config.temprature 1", "did you mean temperature?"),
        ("--override-generation-config.top_p 7", "top_p is 7"),
        ("--generation-config nowhere", "nowhere/generation_config.json"),
        ("--allowed-origins example.org", "like https://example.org"),
        ("--api-key ''", "not empty"),
        ("--api-key k someone/model", "name the model first"),
        ("--kv-events-config.enable_kv_cache_events true", "no such routes or events"),
        ("--ssl-keyfile key.pem", "need --ssl-certfile"),
        ("--ssl-certfile absent.pem", "must be a file"),
        (f"--ssl-certfile {shlex.quote(__file__)}", "give a PEM certificate"),
        ("--config absent.yaml", "cannot read --config absent.yaml"),
    ],
)
def test_refusals_name_their_cause(line, cause, capfd):
    assert parsed(line) is None
    assert cause in capfd.readouterr().err.splitlines()[-1]


def test_every_switch_of_vllms_is_noticed_or_refused_and_its_negation_is_harmless(capfd):
    switches = [flag for flag in vllm_only.FLAGS.values() if flag.arity == "switch"]
    assert parsed(" ".join(f"--no-{flag.name[2:]}" for flag in switches))
    assert capfd.readouterr().err.count("--no-") == len(switches)
    assert parsed(" ".join(flag.name for flag in switches if not flag.refusal))
    for flag in switches[-20:-3]:
        assert bool(parsed(flag.name)) != bool(flag.refusal)


CONFIG = """\
# As a Helm chart writes it.
model: demo
max_model_len: 4K
max-num-seqs: 8
api-key: 0123
served-model-name: [no, 1.10]
enable-prefix-caching: false
enforce-eager: True
revision:
allowed-origins:
  - https://example.org
speculative-config:
  method: ngram
  num_speculative_tokens: 3
default-chat-template-kwargs: '{"thinking": false}'
engram-config.cpu_offload: true
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_and_the_flags_that_overrule_it(tmp_path, encoding):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    _, options, settings, _ = parsed(f"--config {path}")
    assert has(options, max_model_len=4096, enable_prefix_caching=False, engram="host")
    assert has(options, speculative_method="ngram", num_speculative_tokens=3, revision=None)
    assert has(settings, api_keys=("0123",), names=("no", "1.10"))
    assert settings.template_defaults == {"thinking": False}
    model, options, settings, _ = parsed(
        f"other --max-num-seqs 2 --config={path} --enable-prefix-caching --api-key new "
        "-sc.num_speculative_tokens 2"
    )
    assert (model, settings.api_keys) == ("other", ("new",))
    assert has(options, max_num_seqs=2, enable_prefix_caching=True, max_model_len=4096)
    assert has(options, speculative_method="ngram", num_speculative_tokens=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\nmax-modle-len: 2", "line 2: there is no flag --max-modle-len; did you mean"),
        ("port: 1\nport: 2", "line 2: --port already has another value"),
        ("port: [1, 2]", "one value"),
        ("warmup: maybe", "true or false"),
        ("api-key:\nport: 1", "line 1: --api-key has no value"),
        ("api-key: false", "has no value"),
        ("api-key: [a, null]", "has no value"),
        ("a: b\n\tc: d", "line 2 is not valid YAML"),
        ("--port 8000", "a flag on each line"),
        ("", "a flag on each line"),
        ("config: other.yaml", "cannot name another"),
        ("pipeline-parallel-size: 2", "no pipeline parallelism"),
        ("hf-overrides: !!python/object/apply:os.getpid [{}]", "not valid YAML"),
        (
            "hf-overrides:\n  0: &0 [x]\n"
            + "".join(f"  {i + 1}: &{i + 1} [*{i}, *{i}]\n" for i in range(40)),
            "too large",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_file_is_refused_by_its_line(tmp_path, capfd, text, cause):
    (path := tmp_path / "serve.yaml").write_text(text)
    assert parsed(f"--config {path}") is None
    assert cause in capfd.readouterr().err


def test_numbers_are_expanded_everywhere_but_in_strings():
    rng = random.Random(0)
    for _ in range(200):
        number, power = rng.randrange(10**4), rng.randrange(4)
        small, large = "kmgt"[power], "KMGT"[power]
        assert int(expand_number("", f"{number}{large}")) == number * 1024 ** (power + 1)
        assert int(expand_number("", f"{number / 100}{small}")) == number * 10 * 1000**power
        text = "".join(rng.choices(['"', "\\", " ", "4K", "1m", ":"], k=6))
        wanted = [text, number * 1000 ** (power + 1)]
        assert json_value("", f"[{json.dumps(text)}, {number}{small}]") == wanted
