"""`config.json`, read and written."""

import dataclasses
import json
import typing
from pathlib import Path
from typing import Any

from flashjax.config import ModelConfig, VisionConfig, Yarn
from flashjax.errors import FlashjaxError, first_line, is_number, require

_MODEL_TYPE = "deepseek_v41"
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, a BOM and UTF-16 are understood.
    except (OSError, ValueError, RecursionError) as error:
        raise FlashjaxError(
            f"cannot read {path} ({first_line(error)}); mend it or download it again"
        ) from error
    if not isinstance(content, dict):
        raise FlashjaxError(f"{path} does not hold a JSON object; download it again")
    return content


def read_config(path: Path) -> ModelConfig:
    content = read_json(path)
    try:
        return _parse(content)
    except FlashjaxError as error:
        raise FlashjaxError(f"{path}: {error}") from None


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
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": _MODEL_TYPE,
        "dtype": "bfloat16",
        **top,
        "quantization_config": {**_QUANTIZATION, "activation_scheme": "dynamic"},
        "text_config": {"model_type": f"{_MODEL_TYPE}_text", **text, **_FIXED},
    }


def _parse(content: dict[str, Any]) -> ModelConfig:
    named = content.get("architectures") or ["DeepseekV41ForCausalLM"]
    for found, wanted in (
        (content.get("model_type"), _MODEL_TYPE),
        (named, ["DeepseekV41ForCausalLM"]),
    ):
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
    values = {name: content[name] for name in _TOP_LEVEL if content.get(name) is not None}
    values = _section(content, "text_config") | values
    for name, wanted in _FIXED.items():
        require(values.get(name, wanted) == wanted, name, values.get(name), repr(wanted))
    if is_number(values.get("eos_token_id")):
        values["eos_token_id"] = [values["eos_token_id"]]
    if values.get("candidate_source_layer_id") == -1:
        values["candidate_source_layer_id"] = None
    values.setdefault("rope_scaling", None)
    values["vision"] = content.get("vision_config") or None
    config = _build(ModelConfig, values)
    if fault := next(config.faults(), None):
        raise FlashjaxError(fault)
    return config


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
        if value is None:
            return None
        is_yarn = isinstance(value, dict) and value.get("rope_type", value.get("type")) == "yarn"
        require(is_yarn, name, value, "null, or an object whose rope_type is 'yarn'")
        return _build(Yarn, value)
    if kind == VisionConfig | None:
        require(isinstance(value, dict), "vision_config", value, "an object")
        require(
            value.get("max_wh_ratio") is None, "max_wh_ratio", value.get("max_wh_ratio"), "null"
        )
        return _build(VisionConfig, value) if value.get("num_hidden_layers") != 0 else None
    if typing.get_origin(kind) is tuple:
        require(isinstance(value, list), name, value, "a list of whole numbers")
        return tuple(_convert(f"an entry of {name}", int, entry) for entry in value)
    if kind is float:
        require(is_number(value), name, value, "a number")
        return float(value)
    require(is_number(value) and value == int(value), name, value, "a whole number")
    return int(value)
