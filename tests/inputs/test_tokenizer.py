import random

import pytest
from conformance import TINY
from tokenizers import pre_tokenizers, processors

from flashjax import FlashjaxError
from flashjax.inputs import tokenizer as module
from flashjax.inputs.json_text import load_json
from flashjax.inputs.tokenizer import encode, read_tokenizer

BITS = ["a", "the", " ", "  ", "\n", "\r\n", "1", "234", "你好", "é", "🙂", "!", "'s", "<｜User｜>"]


def random_text(rng):
    runs = (rng.choice(BITS) * rng.choice([1, 1, 1, 2, 7, 900]) for _ in range(60))
    return "".join(runs)


@pytest.fixture
def small_pieces(monkeypatch):
    for name, size in ("_LONG_TEXT", 1), ("_PIECE", 1024), ("_OVERLAP", 256):
        monkeypatch.setattr(module, name, size)


@pytest.mark.usefixtures("small_pieces")
def test_a_text_in_pieces_gets_the_ids_that_it_gets_whole():
    rng, tokenizer = random.Random(0), read_tokenizer(TINY / "tokenizer.json")
    for _ in range(40):
        text = random_text(rng)
        assert module._in_pieces(tokenizer, text, 10**9) == tokenizer.encode(text).ids


@pytest.mark.usefixtures("small_pieces")
def test_a_tokenizer_that_adds_a_space_and_special_tokens():
    tokenizer, text = read_tokenizer(TINY / "tokenizer.json"), random_text(random.Random(1))
    marks = [("B", 0), ("E", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("B $A E", special_tokens=marks)
    assert encode(tokenizer, text, add_special=True) == tokenizer.encode(text).ids
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert encode(tokenizer, text, add_special=True) == tokenizer.encode(text).ids


def test_json_is_limited_by_its_structure_and_not_by_its_strings():
    assert load_json('["' + '{[:\\"' * 200_000 + '"]') == ['{[:"' * 200_000]
    ids = load_json(str([300, -(10**30)] * 100_001))
    assert (ids[-2:], len(set(map(id, ids)))) == ([300, -(10**30)], 2)
    with pytest.raises(FlashjaxError, match="500,000 objects, arrays and keys"):
        load_json("[" + "[]," * 500_000 + "0]")
    assert load_json('{"\\ud83c": "\\ud83d\\ude42 \\ude42"}') == {"\ufffd": "🙂 \ufffd"}
