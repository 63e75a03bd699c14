import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conformance import CASES, DEMO_ENGINE, PICTURES, SMALL_ENGINE, TINY, greedy

from flashjax.kernel_check.cases import OPERATIONS
from flashjax.utils.log import logger
from flashjax.utils.table import text_table

pytest.importorskip("cyclopts")  # `pytest -m gpu` runs without it.
from flashjax.cli.main import main

ROOT, SHORT = Path(__file__).parents[2], CASES["short"]
ENGINE = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_ENGINE.items()]
GREEDY = ["--model", str(TINY), "--temperature", "0", "--max-tokens", "24", *ENGINE]


def test_generate(capsys, monkeypatch):
    assert main(["generate", SHORT["prompt"], *GREEDY]) == 0
    out, _ = capsys.readouterr()
    assert out == SHORT["greedy_text"] + "\n"

    monkeypatch.setattr(sys, "stdin", io.StringIO(SHORT["prompt"]))
    assert main(["generate", "--stop", "old", "--stop", "never", *GREEDY]) == 0
    assert capsys.readouterr().out == "al.me! \n"


def test_generate_a_batch_as_json(capsys):
    flags = ["--json", "--logprobs", "1", "--logit-bias", '{"1": -50}', "--return-routed-experts"]
    assert main(["generate", SHORT["prompt"], CASES["odd"]["prompt"], *flags, *GREEDY]) == 0
    first, second = map(json.loads, capsys.readouterr().out.split("\n")[:-1])
    assert (first["text"], len(first["logprobs"])) == (SHORT["greedy_text"], 24)
    assert np.shape(first["routed_experts"]) == (len(first["prompt_token_ids"]) + 23, 10, 4)
    assert second["token_ids"][:8] == CASES["odd"]["greedy_ids"]


def test_chat_sends_the_answer_to_standard_output_and_reasoning_to_standard_error(capsys, llm):
    assert main(["chat", "naive", "--no-thinking", *GREEDY]) == 0
    assert capsys.readouterr().out == SHORT["greedy_text"] + "\n"

    wanted = llm.chat([{"role": "user", "content": "naive"}], greedy(24), reasoning_effort=25)
    assert main(["chat", "naive", "--reasoning-effort", "25", *GREEDY]) == 0
    out, err = capsys.readouterr()
    assert wanted.reasoning
    assert wanted.reasoning in err
    assert out == wanted.text + "\n"


@pytest.mark.slow
def test_chat_with_images_and_a_choice(capsys, llm):
    flags = [f"--image={path}" for path in PICTURES]
    assert main(["chat", "Which?", *flags, "--no-thinking", *GREEDY]) == 0
    wanted = llm.chat([{"role": "user", "content": [*PICTURES, "Which?"]}], greedy(24), False)
    assert capsys.readouterr().out == wanted.text + "\n"
    assert main(["chat", "Well?", "--choices", "yes", "no", "--thinking-budget", "2", *GREEDY]) == 0
    assert capsys.readouterr().out in ("yes\n", "no\n")


@pytest.mark.slow
def test_a_conversation_remembers_its_turns(capsys, monkeypatch, llm):
    monkeypatch.setattr(sys, "stdin", io.StringIO("naive\n\nand then\n"))
    assert main(["chat", "--no-thinking", *GREEDY]) == 0
    turns = zip(
        ["user", "assistant", "user"], ["naive", SHORT["greedy_text"], "and then"], strict=True
    )
    messages = [{"role": role, "content": content} for role, content in turns]
    second = llm.chat(messages, greedy(24), thinking=False).text
    assert capsys.readouterr().out == f"{SHORT['greedy_text']}\n{second}\n"


@pytest.mark.slow
def test_a_conversation_forgets_its_oldest_turns_when_the_context_is_full(monkeypatch, caplog):
    monkeypatch.setattr(sys, "stdin", io.StringIO((" the" * 100 + "\n") * 3))
    assert main(["chat", "--no-thinking", *GREEDY]) == 0
    assert caplog.text.count("oldest turn is forgotten") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve --port 70000", "cannot listen"),
        ("serve -tp 0", "tensor.parallel.size"),
        ("serve --speculative-config nope", "--speculative-config is not JSON"),
        ('serve --speculative-config \'{"method": "eagle"}\'', "dspark, ngram"),
        ("serve --default-chat-template-kwargs '{\"think\": true}'", "did you mean thinking"),
        ("serve --api-key ''", "not empty"),
        ("batch /absent/in /absent/out", "cannot read"),
        ("chat hello --model /absent/folder", "no folder"),
        ("chat hello --model m --reasoning-effort 0", "1 to 100"),
        ("generate '' --model m", "empty"),
        ("generate a --model m --dtype float16", "bfloat16"),
        ("generate a --model m --top-p 2", "at most 1"),
        ("generate a --model m --max-tokens many", "--max-tokens"),
        ("generate a --model m --top-k 0.9", "integer"),
        ("generate a --model m --max-tokens 2.5", "integer"),
        (f"generate a --model {'m' * 300}", "no folder"),
        (f"generate 'a b c d e' --model {TINY} --max-model-len 4", "too long"),
        (f"generate a --model {TINY} --stop-token-ids 5 768", "768 in stop_token_ids"),
        (f"chat caf\udce9 --model {TINY}", "not valid Unicode"),
        ("generate a --model m --max-token 3", "--max-tokens"),
        ("generate a --model m --logprobs 3", "--json"),
        ("synthesize --preset huge out", "slice"),
        (f"synthesize --preset slice {TINY}", "not an empty folder"),
        ("serve-tea", "serve-tea"),
    ],
)
def test_errors_are_one_line(capsys, arguments, cause, monkeypatch):
    monkeypatch.setattr(
        "flashjax.engine.loader.Loader.read", lambda *_: pytest.fail("the work began")
    )
    assert main(shlex.split(arguments)) == 2
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(f"flashjax: error: .*{cause}.*\n", err)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("convert {model} {out}", 0),  # A warning names the folder that is not copied.
        ("inspect {model}/{name}", 2),
        ("plan --gpu h100 --count 1 --model {model}", 0),
        ("batch {name} {out}", 2),
        ("inspect {model} --{name}", 2),
    ],
)
@pytest.mark.slow_if(status=0)
def test_control_characters_in_names_are_escaped(capsys, monkeypatch, tmp_path, arguments, status):
    monkeypatch.setattr(logger, "propagate", False)
    name = "é\x1b[2J\x9b\u202e\nx"
    (shutil.copytree(TINY, model := tmp_path / name) / name).mkdir()
    words = [word.format(model=model, name=name, out=tmp_path / "o") for word in arguments.split()]
    assert main(words) == status
    printed = "".join(capsys.readouterr())
    assert r"é\x1b[2J\x9b\u202e" in printed
    assert printed.replace("\n", "").isprintable()
    assert "\nx" not in printed


@pytest.mark.slow
def test_tables_log_lines_and_tracebacks_are_escaped(caplog):
    assert text_table([["a\x1b\n", "b"]]) == r"a\x1b\n  b"
    logger.warning("the key %s", "a\x1b\n")
    logger.error("a\x1b\n  traceback")
    assert caplog.messages == [r"the key a\x1b\n", "a\\x1b\n  traceback"]
    script = "from flashjax.cli import main; main.main = lambda: exec('raise OSError(chr(27))')"
    done = subprocess.run([sys.executable, "-c", f"{script}; main.run()"], capture_output=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, rb"OSError: \x1b")


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "flashjax", "chat", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-num-seqs" in done.stdout
    assert not re.search(r"\| +jax$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.exhaustive
def test_an_installed_copy_runs_from_another_folder(tmp_path, source):
    if not (uv := shutil.which("uv") or os.environ.get("UV")) or not (ROOT / ".git").exists():
        pytest.skip("needs uv and a git checkout")

    def run(*command):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(uv, "venv", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--python", "env/bin/python", package)
    answer = run("env/bin/flashjax", "chat", "naive", "--no-thinking", *GREEDY)
    assert answer == SHORT["greedy_text"] + "\n"


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu_plugins")
def test_selftest(capsys, monkeypatch):
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in DEMO_ENGINE.items()]
    two = {name: OPERATIONS[name] for name in ("fp8-shared-down", "experts")}
    monkeypatch.setattr("flashjax.kernel_check.compare.OPERATIONS", two)
    monkeypatch.setattr("flashjax.kernel_check.compare._CPU_TOKENS", (1,))
    assert main(["selftest", *sizes]) == 0
    assert len(re.findall("^ok ", capsys.readouterr().out, re.MULTILINE)) == 4

    monkeypatch.setattr("flashjax.selftest.checks.answer_checks", lambda *_: ())
    monkeypatch.setattr("flashjax.kernel_check.cases.routed_experts", lambda x, *_, **__: 0 * x)
    assert main(["selftest", *sizes, "--kernels=xla"]) == 2
    assert capsys.readouterr().out.count("FAIL experts") == 1
