"""The counts that hot experts follow, and their file."""

import json
import shutil

import numpy as np
import pytest
from conformance import DATA

from flashjax.engine.runner.host_experts.counts import ExpertCounts

SIZES = {0: 4, 1: 3}


def picks(expert, tokens):
    return np.full((tokens, 1), expert, np.int32)


def test_format_1_opens_and_keeps_the_layers_that_are_not_loaded(tmp_path):
    path = shutil.copy(DATA / "expert-counts-format-1.json", tmp_path / "counts.json")
    counts = ExpertCounts({0: 4}, path)
    assert counts.ranked(0).tolist() == [2, 0, 3, 1]
    counts.add(0, picks(1, 100))
    counts.save()
    again = ExpertCounts(SIZES, path)
    assert again.ranked(0).tolist() == [1, 2, 0, 3]
    assert again.by_layer[1].tolist() == [0, 7.25, 1]


def test_old_use_fades_and_one_long_prompt_does_not_undo_it():
    counts = ExpertCounts(SIZES, None)
    for _ in range(100):
        counts.add(0, picks(1, 16))
    counts.add(0, picks(2, 100_000))
    assert counts.ranked(0).tolist()[:2] == [1, 2]
    for _ in range(80):  # Fewer tokens than the first had.
        counts.add(0, picks(3, 16))
    assert counts.ranked(0)[0] == 3


@pytest.mark.parametrize(
    "content",
    [
        "",
        '{"format": 1, "counts": {"0": [1, 2',
        "[]",
        '{"format": "1"}',
        '{"format": 1, "counts": {"0": [1, 2]}}',
        '{"format": 1, "counts": {"0": [1, 2, NaN, 4]}}',
        '{"format": 1, "counts": {"0": [1, 2, -3, 4]}}',
        '{"format": 1, "counts": {"0": [1, 2, "x", 4]}}',
    ],
)
def test_a_damaged_file_is_replaced(tmp_path, content, caplog):
    (path := tmp_path / "counts.json").write_text(content)
    counts = ExpertCounts(SIZES, path)
    assert "is damaged" in caplog.text
    counts.add(0, picks(3, 1))
    counts.save()
    assert json.loads(path.read_text())["counts"] == {"0": [0, 0, 0, 1], "1": [0, 0, 0]}


def test_a_newer_file_is_left_alone_and_an_unwritable_folder_is_a_warning(tmp_path, caplog):
    (path := tmp_path / "counts.json").write_text(newer := '{"format": 2}')
    for own in path, path / "below a file":
        counts = ExpertCounts(SIZES, own)
        counts.add(0, picks(3, 1))
        counts.save()
    assert path.read_text() == newer
    assert "newer format" in caplog.text
    assert "will not be kept" in caplog.text
