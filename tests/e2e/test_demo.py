"""The bundled model, on conversations that are seeded anew for each run."""

import secrets
from pathlib import Path

import pytest

import flashjax
from examples.demo.evaluate import grade, graded_tasks, without_compressed_attention
from flashjax import LLM

FOLDER = Path(flashjax.__file__).parent / "demo"
FIRST = secrets.randbelow(2**31)
SEEDS = range(FIRST, FIRST + 60)


def test_it_is_small_and_has_every_part(demo):
    config = demo.engine.input_processor.config
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 8_000_000
    assert set(config.compress_ratios) == {0, 1, 2}
    assert any(config.role(layer).uses_candidates for layer in range(config.num_hidden_layers))
    assert config.engram_layer_ids
    assert config.vision
    assert config.draft_layers


@pytest.mark.parametrize(
    "task", ["product", "colour", "recall", "weather", "in_json", "anything_else"]
)
@pytest.mark.slow
@pytest.mark.exhaustive_if(task=["recall", "weather", "in_json", "anything_else"])
def test_each_task(demo, task):
    chats = graded_tasks(demo.engine.input_processor.config)[task]
    direct, _ = grade(demo, chats, False, SEEDS)
    thinking, _ = grade(demo, chats, True, SEEDS)
    assert (direct + thinking) / 2 >= (0.95 if task == "product" else 0.9), SEEDS


@pytest.mark.slow
def test_drafts_pay_on_thinking_replies(demo):
    """With two clients, as this engine's steps have no room for the drafts of more."""
    product = graded_tasks(demo.engine.input_processor.config)["product"]
    _, tokens_a_step = grade(demo, product, True, SEEDS, clients=2)
    assert tokens_a_step >= 3, SEEDS


@pytest.mark.exhaustive
def test_recall_needs_compressed_attention(demo):
    limits = demo.engine.limits._asdict()
    same = {
        k: limits[k]
        for k in ("max_num_batched_tokens", "max_num_seqs", "max_model_len", "num_pages")
    } | {"batch_bucket_ratio": 8}
    with LLM(without_compressed_attention("demo"), **same) as blind:
        right, _ = grade(
            blind, graded_tasks(demo.engine.input_processor.config)["recall"], False, SEEDS[:30]
        )
    assert right < 0.2, SEEDS


def test_a_folder_named_demo_is_not_taken_for_it(tmp_path, monkeypatch):
    (tmp_path / "demo").mkdir()
    monkeypatch.chdir(tmp_path)
    assert flashjax.load().config.hidden_size == 96
    with pytest.raises(flashjax.FlashjaxError, match=r"no config\.json"):
        flashjax.load("./demo")
