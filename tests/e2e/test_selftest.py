"""`flashjax selftest` against a recording."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from conformance import DATA, DEMO_ENGINE

from flashjax import FlashjaxError
from flashjax.checkpoint.source import local_folder
from flashjax.config import RELEASE
from flashjax.selftest.prompts import prompts_for

pytest.importorskip("cyclopts")  # `pytest -m gpu` runs without it.
from servers import flags_for, serving

from flashjax.bench.load.client import Refused
from flashjax.cli.main import main
from flashjax.selftest.recording import read_recording, record
from flashjax.selftest.teacher_forcing import recorded_checks

FORMAT_1 = DATA / "recording-format-1.json"
NAMES = ["short", "past the window", "past the top-k", "past the candidate pool"]
NAMES += ["with tools", "with an image"]


def results(llm, recording):
    return {
        name: check() for name, check in recorded_checks(llm.engine, recording, has_vision=True)
    }


@pytest.fixture
def server(demo):
    """Before `capsys`: uvicorn resets logging, and absl then closes a stream that was replaced."""
    with serving(demo, api_keys=("sesame",)) as client:
        yield client


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu_plugins")
def test_the_demo_passes_against_a_recording_of_itself(server, tmp_path, capsys):
    flags = [f"--against={tmp_path}/demo.json", *flags_for(DEMO_ENGINE)]
    assert main(["selftest", f"--record={server.url}"]) == 2
    assert "HTTP 401" in capsys.readouterr().err
    assert main(["selftest", f"--record={server.url}/v1", "--api-key=sesame", *flags]) == 0
    lines = re.findall(r"^ok +(.*): \d+ prompt tokens, top-1", capsys.readouterr().out, re.M)
    assert lines == NAMES
    assert main(["selftest", f"--record={server.url}", *flags]) == 2
    assert "needs a new file" in capsys.readouterr().err


@pytest.mark.slow
def test_format_1_is_read(demo):
    found = results(demo, read_recording(FORMAT_1))
    assert {name: passed for name, (passed, _) in found.items()} == dict.fromkeys(NAMES, True)


@pytest.mark.exhaustive
def test_one_layers_rope_base_is_enough_to_fail(tmp_path, capsys):
    folder = shutil.copytree(local_folder("demo"), tmp_path / "changed")
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    assert text["compress_ratios"][: text["num_hidden_layers"]].count(0) == 1
    text["rope_theta"] = 10_000  # Only a layer of ratio 0 uses it.
    (folder / "config.json").write_text(json.dumps(config))
    options = DEMO_ENGINE | {"num_speculative_tokens": 0, "max_num_batched_tokens": 8}
    flags = [f"--against={FORMAT_1}", "--language-model-only", *flags_for(options)]
    assert main(["selftest", str(folder), *flags]) == 2
    report = capsys.readouterr().out
    assert re.search("FAIL short: .* first goes wrong at token 0 of the reply, 'I'", report)
    assert "skip with an image" in report


def test_another_template_or_another_reply_is_located(demo):
    recording = read_recording(FORMAT_1)
    short, tools = recording.replies = [recording.replies[0], recording.replies[4]]
    short.prompt_tokens += 1
    tools.positions[3:] = short.positions[3:]
    (passed, in_prompt), (also_passed, in_reply) = results(demo, recording).values()
    assert (passed, also_passed) == (False, False)
    assert "goes wrong in the prompt" in in_prompt
    assert "at token 3 of the reply" in in_reply


def test_a_reply_that_can_hardly_be_followed_does_not_pass(demo):
    recording = read_recording(FORMAT_1)
    (short,) = recording.replies = recording.replies[:1]
    short.positions[1].token, short.positions[1].bytes_ = "\ufffd", None
    passed, detail = results(demo, recording)["short"]
    assert passed is None
    assert "the last 33 tokens are left out" in detail


def test_the_full_checkpoints_prompts_pass_its_limits(demo):
    tokenizer = demo.engine.input_processor.tokenizer
    prompts = list(prompts_for(RELEASE, tokenizer))
    assert [prompt.name for prompt in prompts] == NAMES
    for prompt, limit in zip(prompts[1:4], (128, 2 * 512, 8 * 2048), strict=True):
        assert limit < len(tokenizer.encode(prompt.messages[0]["content"]).ids) < 2 * limit


def test_a_server_that_refuses_images_and_hides_greedy_logprobs(demo):
    def post(body):
        if "image_url" in json.dumps(body):
            raise Refused("HTTP 400: no images")
        other = {"token": "b", "logprob": -2.0 if body["temperature"] else -9999.0, "bytes": None}
        first = {"token": "a", "logprob": 0.0}
        logprobs = {"content": [first | {"top_logprobs": [first, other]}]}
        return {"choices": [{"message": {}, "logprobs": logprobs}], "usage": {"prompt_tokens": 1}}

    prompts = list(prompts_for(RELEASE, demo.engine.input_processor.tokenizer))
    recording = record(SimpleNamespace(post=post), "m", prompts)
    assert recording.refused == {"with an image": "HTTP 400: no images"}
    assert {reply.positions[0].top_logprobs[1].logprob for reply in recording.replies} == {-2}
    with pytest.raises(FlashjaxError, match="lacks usage or top_logprobs"):
        record(SimpleNamespace(post=lambda _: {"choices": []}, base_url="u"), "m", prompts)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "cannot read"), ('{"format": 2}', "newer format"), ('{"format": 1}', "not a recording")],
)
def test_a_bad_recording_is_refused_before_the_model_is_opened(tmp_path, capsys, text, cause):
    (tmp_path / "bad.json").write_text(text)
    assert main(["selftest", str(tmp_path / "absent"), f"--against={tmp_path}/bad.json"]) == 2
    assert cause in capsys.readouterr().err
