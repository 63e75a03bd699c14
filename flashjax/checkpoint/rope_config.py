"""RoPE's settings in `config.json`, converted from each of transformers' spellings to DeepSeek's.

Transformers 5 saves `rope_scaling` as `rope_parameters`, and moves `rope_theta` into it. For
DeepSeek's models it may save two of those: `main` for the window-only layers, and `compress`.
"""

import dataclasses
from typing import Any

from flashjax.config import Yarn
from flashjax.errors import FlashjaxError, is_number, require

_YARN_KEYS = [field.name for field in dataclasses.fields(Yarn)]
_NEUTRAL = {"attention_factor": 1, "truncate": True}  # The model's YaRN changes no magnitude.


def text_rope(given: dict[str, Any]) -> dict[str, Any]:
    """The values of `text_config`, with both thetas, the width and `rope_scaling` in place."""
    values, scalings = dict(given), []
    _take_width(values, values.get("partial_rotary_factor"))
    for name in "rope_scaling", "rope_parameters":
        if (rope := values.get(name)) is None:
            continue
        if isinstance(rope, dict) and rope.keys() == {"main", "compress"}:
            plain = _read(values, f"{name}.main", rope["main"], "rope_theta") is None
            require(plain, f"{name}.main", rope["main"], "of the rope_type 'default'")
            scaling = _read(values, f"{name}.compress", rope["compress"], "compress_rope_theta")
        else:
            scaling = _read(values, name, rope, "rope_theta")
        scalings.append(scaling)
    if scalings and scalings[0] != scalings[-1]:
        raise FlashjaxError("rope_scaling and rope_parameters differ; remove the wrong one")
    return values | {"rope_scaling": scalings[0] if scalings else None}


def vision_rope(given: dict[str, Any]) -> dict[str, Any]:
    values, name = dict(given), "vision_config.rope_parameters"
    if (rope := values.get("rope_parameters")) is not None:
        plain = isinstance(rope, dict) and _kind(rope) in ("default", "axial")
        require(plain, name, rope, "an object whose rope_type is 'default' or 'axial'")
        _refuse_others(name, rope, [])
        _take(values, "rope_theta", rope.get("rope_theta"), name)
    return values


def _read(values: dict[str, Any], name: str, rope: Any, theta: str) -> dict[str, Any] | None:
    """Returns YaRN's parameters, if it is on. The theta and the width go into `values`."""
    known = isinstance(rope, dict) and _kind(rope) in ("default", "yarn")
    require(known, name, rope, "null, or an object whose rope_type is 'yarn' or 'default'")
    keys = _YARN_KEYS if _kind(rope) == "yarn" else []
    _refuse_others(name, rope, [*keys, "partial_rotary_factor"])
    _take(values, theta, rope.get("rope_theta"), name)
    _take_width(values, rope.get("partial_rotary_factor"))
    return {key: rope[key] for key in keys if key in rope} if keys else None


def _kind(rope: dict[str, Any]) -> Any:
    kinds = [rope[key] for key in ("rope_type", "type") if key in rope] or ["default"]
    return kinds[0] if kinds[0] == kinds[-1] else None


def _refuse_others(name: str, rope: dict[str, Any], known: list[str]) -> None:
    for key, value in rope.items():
        if key not in (*known, "rope_type", "type", "rope_theta"):
            wanted = f"{_NEUTRAL[key]} or left out" if key in _NEUTRAL else "left out"
            holds = value in (None, _NEUTRAL.get(key))
            where = f"{name}.{ascii(key[:80])[1:-1]}"
            require(holds, where, value, f"{wanted}, as this RoPE has no such setting")


def _take_width(values: dict[str, Any], share: Any) -> None:
    if share is not None and is_number(width := values.get("head_dim")):
        require(is_number(share) and 0 < share <= 1, "partial_rotary_factor", share, "from 0 to 1")
        _take(values, "qk_rope_head_dim", round(width * share), "partial_rotary_factor")


def _take(values: dict[str, Any], key: str, value: Any, source: str) -> None:
    if value is None:
        return
    if values.get(key) not in (None, value):
        raise FlashjaxError(f"{key} and {source} give different values; remove the wrong one")
    values[key] = value
