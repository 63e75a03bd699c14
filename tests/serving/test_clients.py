"""Other people's tools against a real server, and a heavy load."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import servers

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.exhaustive
def test_schemathesis_finds_no_server_error(demo, tmp_path):
    with servers.serving(demo) as server:
        run(
            Path(sys.executable).with_name("schemathesis"),
            *("run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"),
            *("--max-examples", "30", "--seed", "0", "--request-timeout", "120"),
            *("--phases", "coverage,fuzzing", "--suppress-health-check", "all"),
            cwd=tmp_path,
        )
        assert server.get("/health").status_code == 200


@pytest.mark.exhaustive
def test_lm_eval(demo, tmp_path):
    if not (uv := shutil.which("uv") or os.environ.get("UV")):
        pytest.skip("needs uv")
    rows = [
        {"a": a, "answer": str(a * 7), "choices": [str(a * 7 + 7), str(a * 7)]} for a in range(9)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "<｜begin▁of▁sentence｜><｜User｜>What is {{a}}*7?<｜Assistant｜></think>",
        "target_delimiter": "",
    }
    tasks = {
        "written": {"output_type": "generate_until", "doc_to_target": "answer"},
        "chosen": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 1,
        },
    }
    for (name, task), metric in zip(tasks.items(), ("exact_match", "acc"), strict=True):
        task = common | task | {"task": name, "metric_list": [{"metric": metric}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    with servers.serving(demo) as server:
        arguments = f"model=demo,base_url={server.url}/v1/completions,tokenizer_backend=remote"
        run(
            *(uv, "tool", "run", "--python", sys.executable, "--from", "lm-eval[api]==0.4.13"),
            *("lm_eval", "--model", "local-completions", "--model_args", arguments),
            *("--include_path", tmp_path, "--tasks", "written,chosen", "--output_path", "out"),
            cwd=tmp_path,
            env=os.environ | offline,
        )
    (report,) = tmp_path.glob("out/**/results*.json")
    results = json.loads(report.read_text())["results"]
    assert results["written"]["exact_match,none"] == results["chosen"]["acc,none"] == 1


@pytest.mark.exhaustive
def test_a_heavy_load_loses_nothing_and_compiles_nothing():
    from benchmarks.server.load import demo_server, run_load

    # Few enough pages for preemption.
    sizes = "--max-num-batched-tokens=128 --max-num-seqs=32 --max-model-len=2048 --num-pages=40"
    with demo_server(*sizes.split()) as url:
        report = run_load(url)
    assert (report.answered, report.abandoned, report.lost) == (1800, 200, [])
    assert (report.compiles, report.pages_in_use) == (0, 0)
