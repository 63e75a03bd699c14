"""Taking a tool's JSON Schema apart, since each parameter is written on its own."""

import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from flashjax.errors import FlashjaxError

_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_DEFINITIONS = ("$defs", "definitions")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_LONGEST_CHAIN = 16


def resolve(schema: Any, root: Any) -> Any:
    """What a schema that is only a reference stands for."""
    for _ in range(_LONGEST_CHAIN):
        if not (isinstance(schema, Mapping) and _is_local(schema.get("$ref"))):
            break
        schema = _follow(schema["$ref"], root)
    return schema


def standalone(part: Mapping[str, Any], root: Any) -> dict[str, Any]:
    """A part of `root`, with its own copy of whatever it refers to, and of nothing else."""
    names: dict[str, str] = {}
    definitions: dict[str, Any] = {}

    def adopt(reference: str) -> str:
        if reference not in names:
            name = names[reference] = f"d{len(names)}"
            definitions[name] = copy(_follow(reference, root))
        return f"#/$defs/{names[reference]}"

    def copy(node: Any) -> Any:
        if isinstance(node, list):
            return [copy(item) for item in node]
        if not isinstance(node, Mapping):
            return node
        return {k: keyword(k, v) for k, v in node.items() if k not in (*_HOLD_DEFINITIONS, "$id")}

    def keyword(key: str, value: Any) -> Any:
        if key == "$ref" and _is_local(value):
            return adopt(value)
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            return {name: copy(schema) for name, schema in value.items()}
        return value if key in _HOLD_DATA else copy(value)

    copied = copy(part)
    return copied | {"$defs": definitions} if definitions else copied


def patterns_in(node: Any) -> Iterator[str]:
    """Every regex of a schema."""
    if isinstance(node, Mapping):
        if isinstance(pattern := node.get("pattern"), str):
            yield pattern
        if isinstance(by_pattern := node.get("patternProperties"), Mapping):
            yield from by_pattern
        if isinstance(options := node.get("x-guidance"), Mapping):  # Separators and whitespace.
            yield from (value for value in options.values() if isinstance(value, str))
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from patterns_in(child)


def _is_local(reference: Any) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def _follow(reference: str, root: Any) -> Any:
    node = root
    try:
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        raise FlashjaxError(
            f"a tool's schema refers to {reference}, which it lacks; add it"
        ) from None
    return node
