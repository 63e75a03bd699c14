"""Unwrapping arguments that the model has put inside a parameter which its tool does not have."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from flashjax.inputs.schemas import BRANCHES, resolve

_WRAPPERS = ("arguments", "input", "parameters", "args")
_TYPES: dict[str, Any] = {
    **{"object": dict, "array": list, "string": str, "boolean": bool, "null": type(None)},
    **{"integer": int, "number": int | float},
}
_MOST_CHECKS = 20_000  # A schema's alternatives can multiply, and this runs on the event loop.


def unwrapped(arguments: dict[str, Any], schema: Any) -> dict[str, Any] | None:
    """The inner object, if the arguments are only a wrapper that does not fit, and it does."""
    if len(arguments) != 1 or (name := next(iter(arguments))) not in _WRAPPERS:
        return None
    with contextlib.suppress(ValueError, TypeError, RecursionError, TimeoutError):
        inner = json.loads(value) if isinstance(value := arguments[name], str) else value
        fit = _Fit(schema)
        if isinstance(inner, dict) and not fit.knows(name, schema) and fit.at_root(inner):
            return inner
    return None


class _Fit:
    """Checks types, names, choices and bounds. It runs no regex, and fetches nothing."""

    def __init__(self, root: Any) -> None:
        self._root, self._checks = root, 0

    def at_root(self, value: dict[str, Any]) -> bool:
        """A tool that takes any name at all may well take the wrapper's."""
        known = all(self.knows(name, self._root) for name in value)
        return known and self._fits(value, self._root)

    def knows(self, name: str, schema: Any) -> bool:
        schema = self._resolved(schema)
        branches = (each for key in BRANCHES for each in schema.get(key) or ())
        return name in (schema.get("properties") or ()) or any(
            self.knows(name, b) for b in branches
        )

    def _fits(self, value: Any, schema: Any) -> bool:
        if schema is False:
            return False
        rules = self._resolved(schema)
        alternatives = [rules[key] for key in ("anyOf", "oneOf") if rules.get(key)]
        return (
            (_has_type(value, rules.get("type")) or (value is None and bool(rules.get("nullable"))))
            and value in (rules.get("enum") or [value])
            and value == rules.get("const", value)
            and _is_within_bounds(value, rules)
            and all(any(self._fits(value, each) for each in options) for options in alternatives)
            and all(self._fits(value, each) for each in rules.get("allOf") or ())
            and self._members_fit(value, rules)
        )

    def _members_fit(self, value: Any, rules: Mapping[str, Any]) -> bool:
        if isinstance(value, list):
            return all(self._fits(item, rules.get("items")) for item in value)
        if not isinstance(value, dict):
            return True
        named, others = dict(rules.get("properties") or {}), rules.get("additionalProperties")
        required = rules["required"] if isinstance(rules.get("required"), list) else ()
        members = (self._fits(item, named.get(name, others)) for name, item in value.items())
        return all(name in value for name in required) and all(members)

    def _resolved(self, schema: Any) -> Mapping[str, Any]:
        if (checks := self._checks + 1) > _MOST_CHECKS:
            raise TimeoutError
        self._checks, schema = checks, resolve(schema, self._root)
        return schema if isinstance(schema, Mapping) else {}


def _has_type(value: Any, kinds: Any) -> bool:
    names = [name for name in (kinds if isinstance(kinds, list) else [kinds]) if name in _TYPES]
    if isinstance(value, bool) and names:
        return "boolean" in names
    return not names or any(isinstance(value, _TYPES[name]) for name in names)


def _is_within_bounds(value: Any, rules: Mapping[str, Any]) -> bool:
    if isinstance(value, str | list):
        names = ("minLength", "maxLength") if isinstance(value, str) else ("minItems", "maxItems")
        value = len(value)
    elif isinstance(value, int | float):
        names = "minimum", "maximum"
    else:
        return True
    least, most = (value if rules.get(name) is None else rules[name] for name in names)
    return least <= value <= most
