"""Finding the parts of a JSON Schema, and what its references stand for."""

import functools
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any

type Schema = dict[str, Any] | bool
"""One that `schema_reader.py` has rewritten, so that each keyword has its one proper form."""

BRANCHES = ("allOf", "anyOf", "oneOf")
DEFINITIONS = "#/$defs/"
_HOLD_DATA = ("const", "enum", "default", "examples")
_HOLD_SCHEMAS = {*BRANCHES, "items", "prefixItems", "additionalProperties", "not"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_NEVER_NULL = {
    *(*_HOLD_SCHEMAS, *_HOLD_NAMED_SCHEMAS, "type", "title", "description", "enum", "examples"),
    *("required", "format", "pattern", "$ref", "$schema", "uniqueItems", "deprecated"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *(end + what for what in ("Length", "Items", "Properties") for end in ("min", "max")),
}
_LONGEST_CHAIN = 16


def resolve(schema: Any, root: Any) -> Any:
    """What a schema that is only a reference stands for. A dangling one allows anything."""
    for _ in range(_LONGEST_CHAIN):
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
            break
        schema = _follow(reference[1:], root)
    return {} if schema is None else schema


class References:
    """Looks references up in a document as the client wrote it. Nothing is ever fetched."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def find(self, reference: str, scope: Any) -> tuple[Any, Any]:
        """The target or None, and its scope: the nearest schema around it that has an `$id`."""
        address, _, fragment = reference.partition("#")
        if address:
            scope = self._named.get(address) or self._named.get(address.rpartition("/")[2])
        if scope is None:
            return None, None
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}"), scope
        if (target := _follow(fragment, scope)) is None and not address:
            return _follow(fragment, self._root), self._root
        return target, scope

    @functools.cached_property
    def _named(self) -> dict[str, Any]:
        named, left = {}, [self._root]
        while left:
            if isinstance(node := left.pop(), list):
                left += node
            elif isinstance(node, Mapping):
                left += (value for key, value in node.items() if key not in _HOLD_DATA)
                if isinstance(name := node.get("$id", node.get("id")), str):
                    named[name.rstrip("#")] = node
                    named.setdefault(name.rstrip("#").rpartition("/")[2], node)
                if isinstance(name := node.get("$anchor", node.get("$dynamicAnchor")), str):
                    named[f"#{name}"] = node
        return named


def without_nulls(schema: Any) -> Any:
    """A schema as the client wrote it, less the keywords that its generator left as null."""
    if isinstance(schema, list):
        return [without_nulls(each) if isinstance(each, dict) else each for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {k: value for k, value in schema.items() if value is not None or k not in _NEVER_NULL}
    for key in kept.keys() & _HOLD_SCHEMAS:
        kept[key] = without_nulls(kept[key])
    for key in kept.keys() & _HOLD_NAMED_SCHEMAS:
        if isinstance(named := kept[key], dict):
            kept[key] = {name: without_nulls(each) for name, each in named.items()}
    return kept


def map_parts(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy with each schema directly inside it changed."""
    if isinstance(schema, bool):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in ("items", "additionalProperties"):
            copy[key] = change(value)
        elif key in (*BRANCHES, "prefixItems"):
            copy[key] = [change(part) for part in value]
        elif key in ("properties", "patternProperties", "$defs"):
            copy[key] = {name: change(part) for name, part in value.items()}
    return copy


def walk(schema: Schema) -> Iterator[dict[str, Any]]:
    """The schema and all that are inside it, without following references."""
    left = [schema]

    def note(part: Schema) -> Schema:
        left.append(part)
        return part

    while left:
        if isinstance(node := left.pop(), dict):
            yield node
            map_parts(node, note)


def standalone(part: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """The part with the definitions that it leads to, and no others."""
    used: dict[str, Schema] = {}
    left = [part]
    while left:
        for node in walk(left.pop()):
            if "$ref" in node and (name := target_of(node)) not in used:
                used[name] = definitions[name]
                left.append(used[name])
    return part | {"$defs": used} if used and isinstance(part, dict) else part


def target_of(schema: Mapping[str, Any]) -> str:
    return schema["$ref"].removeprefix(DEFINITIONS)


def _follow(pointer: str, node: Any) -> Any:
    try:
        for step in urllib.parse.unquote(pointer).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node
