"""No key of config.json that changes the arithmetic is ignored or defaulted in silence."""

import dataclasses
import json

import pytest
from conformance import CASES, SMALL_ENGINE, TINY, assert_close, expected

from flashjax import LLM, FlashjaxError
from flashjax.checkpoint.config_file import read_config
from flashjax.config import ModelConfig

RIGHT = read_config(TINY / "config.json")


def edited(folder, change):
    content = json.loads((TINY / "config.json").read_text())
    change(content, content["text_config"])
    (folder / "config.json").write_text(json.dumps(content))
    return folder / "config.json"


def renamed(top, text):
    text["rope_parameters"] = text.pop("rope_scaling")


def as_transformers_5_saves_it(top, text):
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    vision = top["vision_config"]
    vision["rope_parameters"] = {"rope_type": "axial", "rope_theta": vision.pop("rope_theta")}
    top |= {"_name_or_path": "x", "tie_word_embeddings": False, "id2label": {"0": "LABEL_0"}}


def one_for_each_kind_of_layer(top, text):
    share = {"partial_rotary_factor": text.pop("qk_rope_head_dim") / text["head_dim"]}
    compress = {"rope_theta": text.pop("compress_rope_theta"), "attention_factor": 1.0}
    text["rope_parameters"] = {
        "main": {"rope_type": "default", "rope_theta": text["rope_theta"], **share},
        "compress": text.pop("rope_scaling") | compress | share,
    }


@pytest.mark.parametrize(
    "change",
    [
        renamed,
        as_transformers_5_saves_it,
        one_for_each_kind_of_layer,
        lambda top, text: text.update(rope_parameters=text["rope_scaling"]),
        lambda top, text: text.update(rope_parameters=text["rope_scaling"], rope_scaling=None),
        lambda top, text: top.update(rope_scaling=text.pop("rope_scaling")),
        lambda top, text: text["rope_scaling"].update(type=text["rope_scaling"].pop("rope_type")),
    ],
)
def test_other_spellings_give_the_same_model(tmp_path, caplog, change):
    assert read_config(edited(tmp_path, change)) == RIGHT
    assert not caplog.text


def test_a_config_that_was_saved_again_gives_the_same_logits(checkpoint):
    edited(checkpoint, as_transformers_5_saves_it)
    logits = LLM(checkpoint, **SMALL_ENGINE).logits(CASES["long"]["input_ids"])
    assert_close(logits, expected("exact/long")["logits"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, text: text["rope_scaling"].update(mscale=0.7), "rope_scaling.mscale"),
        (lambda _, text: text["rope_scaling"].update(attention_factor=1.28), "attention_factor"),
        (lambda _, text: text["rope_scaling"].update(truncate=False), "truncate"),
        (lambda _, text: text["rope_scaling"].update(rope_theta=5), "rope_theta and rope_scaling"),
        (lambda _, text: text["rope_scaling"].pop("rope_type"), "rope_scaling.factor"),
        (lambda _, text: text.update(rope_parameters={"rope_type": "default"}), "differ"),
        (lambda _, text: text.update(partial_rotary_factor=0.5), "qk_rope_head_dim and partial"),
        (lambda _, text: text.update(n_group=8), "n_group is 8"),
        (lambda _, text: text.update(mlp_bias=True), "mlp_bias"),
        (lambda top, _: top.update(tie_word_embeddings=True), "tie_word_embeddings"),
        (lambda top, _: top.update(rope_theta=5), "rope_theta has one value at the top"),
        (lambda top, _: top["vision_config"].update(hidden_act="gelu"), "hidden_act"),
        (lambda top, _: top["vision_config"].update(max_wh_ratio=8), "max_wh_ratio"),
        (lambda top, _: top["quantization_config"].update(fmt="e5m2"), "fmt"),
    ],
)
def test_a_setting_that_the_model_lacks_is_refused(tmp_path, change, cause):
    with pytest.raises(FlashjaxError, match=cause):
        read_config(edited(tmp_path, change))


def test_an_unknown_key_is_named(tmp_path, caplog):
    assert read_config(edited(tmp_path, lambda _, text: text.update(logit_cap=30))) == RIGHT
    assert "ignores: 'text_config.logit_cap'" in caplog.text


def test_no_missing_key_changes_the_model_in_silence(tmp_path, caplog):
    fields = {field.name for field in dataclasses.fields(ModelConfig)}
    for name in fields & json.loads((TINY / "config.json").read_text())["text_config"].keys():
        caplog.clear()
        try:
            read_config(edited(tmp_path, lambda _, text, name=name: text.pop(name)))
        except FlashjaxError:
            continue
        assert name in caplog.text
