import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flashjax.cli.main import main

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def test_the_readmes_first_command():
    (message,) = re.findall(
        r'^uv run flashjax chat "(.*)"$', (ROOT / "README.md").read_text(), re.M
    )
    command = [sys.executable, "-m", "flashjax", "chat", message, "--seed", "0"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "323\n"


@pytest.mark.parametrize(
    "page", ["README.md", "docs/features.md", "docs/research.md", "docs/checkpoints.md"]
)
@pytest.mark.exhaustive
def test_a_pages_python(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    assert main(["convert", "demo", str(tmp_path / "converted")]) == 0
    subprocess.run([sys.executable, "-c", "".join(blocks)], cwd=tmp_path, check=True)


def notebook_outputs(name, settings=""):
    """`settings` is run after the first cell of code."""
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / name, as_version=4)
    next(cell for cell in notebook.cells if cell.cell_type == "code").source += f"\n{settings}"
    nbclient.NotebookClient(notebook, timeout=600).execute()
    if keep := os.environ.get("EXECUTED_NOTEBOOK"):
        nbformat.write(notebook, keep)
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.parametrize(("settings", "least"), [("STEPS = 60", 60), ("", 90)])
@pytest.mark.exhaustive_if(settings="")
def test_the_lora_notebook(settings, least):
    outputs = notebook_outputs("lora.ipynb", settings)
    printed = "".join(each.text for each in outputs if each.get("name") == "stdout")
    products, before, after = map(int, re.findall(r"^\w[\w ,]*: (\d+)%$", printed, re.M))
    assert products > 95
    assert before < 20
    assert after > least
    assert not any("Warning" in each.get("text", "") for each in outputs)


@pytest.mark.parametrize(("steps", "seed"), [(40, 0), (80, 0), (80, 1), (80, 2)])
@pytest.mark.exhaustive_if(steps=80)
def test_grpos_reward_rises(steps, seed, tmp_path):
    command = [sys.executable, ROOT / "examples/grpo.py", f"--steps={steps}", f"--seed={seed}"]
    command += ["--plot=reward.png", "--save=adapter"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    rewards = list(map(float, re.findall(r"mean reward (\S+)", done.stdout)))
    assert len(rewards) == steps
    assert np.mean(rewards[-10:]) > np.mean(rewards[:10]) + steps / 800
    assert Image.open(tmp_path / "reward.png").size == (600, 350)
    assert (tmp_path / "adapter/adapter_config.json").exists()


@pytest.mark.exhaustive
def test_the_notebook():
    outputs = notebook_outputs("quickstart.ipynb")
    printed = "".join(output.get("text", "") for output in outputs)
    shown = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    for text in (
        *("only a demo", "324 361 400", "It is sunny and 24 degrees in Lisbon.", "walrus"),
        *("demo: 7*7 = 49", "module: 7*7 = 50", "saved: 7*7 = 50"),
    ):
        assert text in printed
    assert "Warning" not in printed
    for text in ">323<", ">orange<":
        assert text in shown
    # The progress bar is a widget if ipywidgets is installed, and otherwise text.
    widgets = "".join(output.get("data", {}).get("text/plain", "") for output in outputs)
    assert re.search(r"Generating: .* \d+/20 ", printed + widgets)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3


@pytest.mark.exhaustive
def test_the_trainers_objective_knows_the_bundled_model():
    import jax

    import flashjax
    from examples.demo.objective import losses
    from examples.demo.rows import RowMaker

    model = flashjax.load("demo", dequantize=True)
    rows = [RowMaker(model)(0, np.random.default_rng(seed)) for seed in range(8)]
    assert any((row.image_rows >= 0).any() for row in rows)
    wrong = sum(jax.jit(losses)(model, row, False).wrong_tokens for row in rows)
    assert wrong <= 0.01 * sum(row.taught.sum() for row in rows)


@pytest.mark.exhaustive
def test_the_emulated_sums_of_a_mesh():
    from examples.demo.ring_sums import ring_sums
    from flashjax import LLM, SamplingParams, load

    with ring_sums(8), LLM(load(), dtype="bfloat16", batch_bucket_ratio=16) as llm:
        question = [{"role": "user", "content": "What is 7*3?"}]
        assert llm.chat(question, SamplingParams(temperature=0), thinking=False).text == "21"
