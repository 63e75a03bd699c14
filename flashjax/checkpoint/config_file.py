"""`config.json`, read and written."""

import dataclasses
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flashjax.checkpoint.rope_config import text_rope, vision_rope
from flashjax.config import ModelConfig, VisionConfig, Yarn
from flashjax.errors import FlashjaxError, explaining, is_number, require
from flashjax.utils.log import logger

_MODEL_TYPE, _ARCHITECTURE = "deepseek_v41", "DeepseekV41ForCausalLM"
_TOP_LEVEL = ("bos_token_id", "eos_token_id", "image_token_id")
_QUANTIZATION: dict[str, Any] = {
    "quant_method": "fp8",
    "weight_block_size": [32, 32],
    "scale_fmt": "ue8m0",
    "expert_dtype": "fp4",
}
# Switches that the architecture has only one setting for. A file may leave them out.
_FIXED: dict[str, Any] = {
    "num_key_value_heads": 1,
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": False,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}
_VISION_FIXED: dict[str, Any] = {"hidden_act": "silu"}
# The same, for switches that other models have and DeepSeek's file leaves out.
_NEUTRAL: dict[str, Any] = {"mlp_bias": False, "n_group": 1, "topk_group": 1, "moe_layer_freq": 1}
_NEUTRAL |= {"first_k_dense_replace": 0, "num_hash_layers": 0, "max_wh_ratio": None}
_NEUTRAL |= {"activation_scheme": "dynamic", "fmt": "e4m3"}
# What transformers writes, or only training reads. Any other key that we do not know is named.
_UNUSED = {
    *("architectures", "model_type", "dtype", "torch_dtype", "transformers_version", "auto_map"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "pad_token_id"),
    *("id2label", "label2id", "problem_type", "is_encoder_decoder", "chunk_size_feed_forward"),
    *("initializer_range", "attention_dropout", "output_router_logits", "router_aux_loss_coef"),
    *("router_jitter_noise", "aux_loss_alpha", "seq_aux", "ep_size", "pretraining_tp"),
    *("modules_to_not_convert", "dequantize"),
}
_SECTIONS = ("text_config", "vision_config", "quantization_config")
_TEXT_KEYS = [field.name for field in dataclasses.fields(ModelConfig) if field.name != "vision"]
_TEXT_KEYS += [*_FIXED, *_NEUTRAL, "rope_parameters", "partial_rotary_factor"]
_VISION_KEYS = [field.name for field in dataclasses.fields(VisionConfig)]
_VISION_KEYS += [*_VISION_FIXED, *_NEUTRAL, "rope_parameters"]


def read_json(path: Path, fix: str = "fix it or download it again") -> dict[str, Any]:
    failures = OSError, ValueError, RecursionError
    with explaining(f"cannot read {path}", fix, *failures):
        content = json.loads(path.read_bytes())  # From bytes, a BOM and UTF-16 are understood.
    if not isinstance(content, dict):
        raise FlashjaxError(f"{path} does not hold a JSON object; download it again")
    return content


def read_config(path: Path) -> ModelConfig:
    content = read_json(path)
    try:
        config = _parse(content)
    except FlashjaxError as error:
        raise FlashjaxError(f"{path}: {error}") from None
    for warning in _warnings(content, config):
        logger.warning("%s %s", path, warning)
    return config


def config_to_json(config: ModelConfig) -> dict[str, Any]:
    text = dataclasses.asdict(config)
    top = {name: text.pop(name) for name in _TOP_LEVEL}
    if vision := text.pop("vision"):
        top["vision_config"] = {"model_type": f"{_MODEL_TYPE}_vision", **vision}
    if len(config.eos_token_id) == 1:
        top["eos_token_id"] = config.eos_token_id[0]
    if config.rope_scaling:
        text["rope_scaling"]["rope_type"] = "yarn"
    return {
        "architectures": [_ARCHITECTURE],
        "model_type": _MODEL_TYPE,
        "dtype": "bfloat16",
        **top,
        "quantization_config": {**_QUANTIZATION, "activation_scheme": "dynamic"},
        "text_config": {"model_type": f"{_MODEL_TYPE}_text", **text, **_FIXED},
    }


def _parse(content: dict[str, Any]) -> ModelConfig:
    named = content.get("architectures") or [_ARCHITECTURE]
    for found, wanted in (content.get("model_type"), _MODEL_TYPE), (named, [_ARCHITECTURE]):
        if found != wanted:
            raise FlashjaxError(
                f"the architecture is {found!r}, but flashjax runs only {wanted!r}; "
                "use a DeepSeek-V4.1-Flash checkpoint"
            )
    quantization = _section(content, "quantization_config")
    for name, wanted in _QUANTIZATION.items():
        if quantization.get(name) != wanted:
            raise FlashjaxError(
                f"quantization_config.{name} is {quantization.get(name)!r}, but flashjax reads "
                f"only {wanted!r}; use DeepSeek's own FP8 and MXFP4 checkpoint"
            )
    values = text_rope(_text_values(content))
    for section in values, quantization:
        _check_switches(section, _FIXED)
    if is_number(values.get("eos_token_id")):
        values["eos_token_id"] = [values["eos_token_id"]]
    if values.get("candidate_source_layer_id") == -1:
        values["candidate_source_layer_id"] = None
    values["vision"] = content.get("vision_config") or None
    config = _build(ModelConfig, values)
    _check_complete(values, config)
    if fault := next(config.faults(), None):
        raise FlashjaxError(fault)
    return config


def _text_values(content: dict[str, Any]) -> dict[str, Any]:
    """People and tools also put the language model's keys at the top of the file."""
    values = _section(content, "text_config")
    for name in _TEXT_KEYS:
        if (value := content.get(name)) is None:
            continue
        if name not in _TOP_LEVEL and values.get(name) not in (None, value):
            raise FlashjaxError(
                f"{name} has one value at the top and another in text_config; remove one"
            )
        values[name] = value
    return values


def _check_switches(section: dict[str, Any], fixed: dict[str, Any]) -> None:
    given = {name: value for name, value in _NEUTRAL.items() if section.get(name) is not None}
    for name, wanted in (fixed | given).items():
        require(section.get(name, wanted) == wanted, name, section.get(name), repr(wanted))


def _check_complete(values: dict[str, Any], config: ModelConfig) -> None:
    """A part of the model may be left out, but not some of its keys."""
    needed = []
    if config.engram_layer_ids:
        needed += [name for name in _TEXT_KEYS if name.startswith("engram_")]
    if config.draft_layers:
        needed += [name for name in _TEXT_KEYS if name.startswith("dspark_")]
    missing = [name for name in needed if values.get(name) is None]
    if config.candidate_topk_blocks and "candidate_source_layer_id" not in values:
        missing.append("candidate_source_layer_id")
    if missing:
        raise FlashjaxError(f"{missing[0]} is missing; add it")


def _warnings(content: dict[str, Any], config: ModelConfig) -> Iterator[str]:
    """Settings that could make the answers wrong, though a correct file might have them too."""
    sections = {
        "": (content, [*_TEXT_KEYS, *_SECTIONS]),
        "text_config.": (content["text_config"], _TEXT_KEYS),
        "quantization_config.": (content["quantization_config"], [*_QUANTIZATION, *_NEUTRAL]),
        "vision_config.": (content.get("vision_config") or {}, _VISION_KEYS),
    }
    unknown = [
        ascii(prefix + name[:80])
        for prefix, (section, known) in sections.items()
        for name, value in section.items()
        if not (name in known or name in _UNUSED or name.startswith("_") or value is None)
    ]
    if unknown:
        yield (
            f"has keys that flashjax does not know, and ignores: {', '.join(unknown[:20])}; "
            "if they change the model, its answers are wrong"
        )
    for name in _TOP_LEVEL:
        top, inner = content.get(name), content["text_config"].get(name)
        if None not in (top, inner) and top != inner:
            yield f"has another {name} in text_config; the one at the top is used"
    given = content.keys() | content["text_config"].keys()
    if not given & {"rope_scaling", "rope_parameters"}:
        yield "has no rope_scaling, so YaRN is off; add it, or set it to null if that is right"
    if "candidate_source_layer_id" not in given and len(config.index_source_layer_ids) > 1:
        yield (
            "has no candidate_source_layer_id, so every indexer scans all the keys; add it, or "
            "set it to null if that is right"
        )
    drafter_keys = {"num_nextn_predict_layers", "dspark_block_size"}
    if len(missing := drafter_keys - given) == 1:
        yield f"has no {missing.pop()}, so the drafter is not used"


def _section(content: dict[str, Any], name: str) -> dict[str, Any]:
    section = content.get(name)
    require(isinstance(section, dict), name, section, "an object, as in DeepSeek's own checkpoint")
    return dict(section or {})


def _build[T](kind: type[T], values: dict[str, Any]) -> T:
    fields = {}
    for field in dataclasses.fields(typing.cast(Any, kind)):
        if field.default is not dataclasses.MISSING and values.get(field.name) is None:
            continue
        if field.name not in values:
            raise FlashjaxError(f"{field.name} is missing; add it")
        fields[field.name] = _convert(field.name, field.type, values[field.name])
    return kind(**fields)


def _convert(name: str, kind: Any, value: Any) -> Any:
    if kind == Yarn | None:
        return None if value is None else _build(Yarn, value)
    if kind == VisionConfig | None:
        require(isinstance(value, dict), "vision_config", value, "an object")
        if value.get("num_hidden_layers") == 0:
            return None
        _check_switches(value, _VISION_FIXED)
        return _build(VisionConfig, vision_rope(value))
    if typing.get_origin(kind) is tuple:
        require(isinstance(value, list), name, value, "a list of integers")
        return tuple(_convert(f"an entry of {name}", int, entry) for entry in value)
    if kind is float:
        require(is_number(value), name, value, "a number")
        return float(value)
    require(is_number(value) and value == int(value), name, value, "an integer")
    return int(value)
