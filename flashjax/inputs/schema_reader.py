"""Rewriting a JSON Schema of any draft or generator into the keywords that llguidance enforces.

llguidance's lenient mode skips only keywords and formats that it lacks. It still refuses malformed
values, look-around and dangling references, and it does not say which keyword was at fault.
"""

import math
from collections.abc import Mapping
from typing import Any

from flashjax.errors import is_integer, is_number
from flashjax.inputs import grammar_limits as limits
from flashjax.inputs.grammar_limits import check_limit
from flashjax.inputs.schema_support import Support, without_dead_ends
from flashjax.inputs.schemas import BRANCHES, DEFINITIONS, References, Schema
from flashjax.utils.log import warn_once

type _Node = dict[str, Any]

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_KEYWORDS_OF = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*_BOUNDS, "multipleOf"),
    "array": (
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains", "unevaluatedItems"),
    ),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_TYPE_OF = {key: kind for kind, keys in _KEYWORDS_OF.items() for key in keys}
_KNOWN = {
    *(*_TYPE_OF, *BRANCHES, "type", "enum", "const", "nullable", "not", "if", "then", "else"),
    *("$ref", "$dynamicRef", "$recursiveRef"),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "definitions"),
    *("id", "readOnly", "writeOnly", "contentMediaType", "contentEncoding", "discriminator"),
}
_TYPES = {name: name for name in (*_KEYWORDS_OF, "integer", "boolean", "null")} | {
    **{"str": "string", "int": "integer", "float": "number", "double": "number"},
    **{"bool": "boolean", "list": "array", "tuple": "array", "dict": "object"},
}
_COUNTS = [end + what for what in ("Length", "Items", "Properties") for end in ("min", "max")]
# Each keyword that cannot be enforced, with the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "not": (False,),
    **dict.fromkeys(("contains", "if", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), (True, {})),
}
_LARGEST_NUMBER = 2**63 - 1024  # llguidance reads a bound as a float, and casts it to an int64.
_LARGEST_COUNT = 2**31 - 1


def read_schema(root: Any, support: Support) -> tuple[Schema, dict[str, Schema]]:
    """The rewritten schema, and the definitions that its references name."""
    reader = _Reader(root, support)
    schema, definitions = reader.read(root, root, 0), {}
    while reader.unread:
        name, target, scope = reader.unread.pop()
        definitions[name] = reader.read(target, scope, 0)
    return without_dead_ends(schema, definitions, support.budget)


class _Reader:
    def __init__(self, root: Any, support: Support) -> None:
        self.unread: list[tuple[str, Any, Any]] = []
        self._references, self._names = References(root), dict[int, str]()
        self._support, self._budget, self._skip = support, support.budget, support.skip

    def read(self, given: Any, scope: Any, depth: int) -> Schema:
        check_limit(depth, limits.MAX_DEPTH, "levels of nesting")
        self._budget.read(4 + len(given) if isinstance(given, Mapping) else 2)
        if isinstance(given, str) and given.lower() in _TYPES:
            given = {"type": given}
        if not isinstance(given, Mapping):
            if not isinstance(given, bool | None):
                self._skip("schema", "it is not an object")
            return given is not False
        if given.get("not") in (True, {}):  # This is how zod writes a value that is never there.
            return False
        scope = given if isinstance(given.get("$id"), str) else scope
        types = self._types(given.get("type"))
        node = self._relevant(given, types)
        own: _Node = {"type": types[0] if len(types) == 1 else types} if types else {}
        own |= self._counts(node)
        own |= self._string(node, own) | self._number(node, types) | self._constants(node, depth)
        own |= self._array(node, scope, depth)
        own |= self._object(node, own, scope, depth)
        joined = self._joined(node, scope, depth)
        # Properties are written in the order in which their keywords come.
        first = next((key for key in node if key in joined or key == "properties"), None)
        schema = joined | own if first in joined else own | joined
        if schema and node.get("nullable") is True:
            return {"anyOf": [schema, {"type": "null"}]}
        return schema or True

    def _types(self, given: Any) -> list[str]:
        names = [] if given is None else given if isinstance(given, list) else [given]
        self._budget.read(len(names))
        names = ["null" if name is None else str(name).lower() for name in names]
        if unknown := [name for name in names if name not in _TYPES]:
            if "any" not in unknown:
                self._skip("type", "there is no type %s", unknown[0])
            return []
        return list(dict.fromkeys(_TYPES[name] for name in names))

    def _relevant(self, given: Mapping[str, Any], types: list[str]) -> _Node:
        """The keywords that say something about these types, less those that are lacking."""
        kinds = {"number" if kind == "integer" else kind for kind in types} or _KEYWORDS_OF.keys()
        node = {}
        for key, value in given.items():
            if key not in _KNOWN:
                if key not in _ANNOTATIONS and not str(key).startswith(("x-", "$")):
                    warn_once("a schema has the unknown keyword %s, which is ignored", key)
            elif key == "const" or (
                value is not None and (key not in _TYPE_OF or _TYPE_OF[key] in kinds)
            ):
                node[key] = value
        if not node.keys() & {*BRANCHES, "$ref", "if", "dependentSchemas", "contains"}:
            for old, new in ("Properties", "additionalProperties"), ("Items", "items"):
                if f"unevaluated{old}" in node:
                    node.setdefault(new, node.pop(f"unevaluated{old}"))
        if not node.keys() & {"then", "else"}:
            node.pop("if", None)
        for key in node:
            if key in _LACKING and node[key] not in _LACKING[key]:
                self._skip(key)
        return node

    def _take(self, node: _Node, key: str, kind: type) -> Any:
        """The keyword's value if it is of this kind, or else an empty one."""
        if isinstance(value := node.get(key), kind):
            return value
        if value is not None and value not in ([], {}):  # PHP and Lua confuse the two.
            self._skip(key, "its value is malformed")
        return kind()

    def _counts(self, node: _Node) -> _Node:
        counts = {}
        for key in filter(node.__contains__, _COUNTS):
            value = node[key]
            if not (is_number(value) and value >= 0 and value == int(value)):
                self._skip(key, "it is not a count")
            elif key.startswith("max"):
                counts[key] = min(int(value), _LARGEST_COUNT)
            elif value:
                check_limit(value, limits.MAX_LEAST_COUNT, f"for {key}")
                counts[key] = int(value)
        return counts

    def _string(self, node: _Node, own: _Node) -> _Node:
        rules = {key: text for key in ("format", "pattern") if (text := self._take(node, key, str))}
        self._budget.check_regex(rules.get("pattern", ""))
        lengths = {key: own[key] for key in ("minLength", "maxLength") if key in own}
        return self._support.keep(rules, {"type": "string"} | lengths)

    def _number(self, node: _Node, types: list[str]) -> _Node:
        rules = {}
        for key in filter(node.__contains__, _KEYWORDS_OF["number"]):
            value, lower = node[key], key.endswith("inimum")
            if isinstance(value, bool) and key.startswith("exclusive"):  # Draft 4.
                value = node.get("minimum" if lower else "maximum") if value else None
            if value is None or value == (-math.inf if lower else math.inf):
                continue
            if not is_number(value) or (key == "multipleOf" and value <= 0):
                self._skip(key, "its value is malformed")
            elif (value if lower or key == "multipleOf" else -value) > _LARGEST_NUMBER:
                self._skip(key, "it is too large")
            else:
                rules[key] = _narrowed(value, lower)
        if "multipleOf" not in rules and all(abs(x) < 1e15 and x == int(x) for x in rules.values()):
            return rules
        whole = "integer" in types and "number" not in types
        return self._support.keep(rules, {"type": "integer" if whole else "number"})

    def _constants(self, node: _Node, depth: int) -> _Node:
        key = "const" if "const" in node else "enum"
        values = [node[key]] if key == "const" else self._take(node, key, list)
        self._budget.read(2 * len(values))
        writable = [value for value in values if self._is_writable(value, depth + 2)]
        check_limit(len(values), limits.MAX_ENUM_VALUES, "values in an enum")
        check_limit(
            sum(isinstance(value, list | Mapping) for value in values),
            limits.MAX_BRANCHES,
            "branches in a union",
        )
        if values and not writable:
            self._skip(key, "its numbers are too large or too small")
        elif len(writable) < len(values):
            warn_once("an enum has numbers beyond 2**53, which the model cannot choose")
        elif node.get(key) == []:
            self._skip(key, "it has no values")
        return {"enum": writable} if writable else {}

    def _is_writable(self, value: Any, depth: int) -> bool:
        """Whether llguidance, which holds numbers as floats, would write this constant exactly."""
        check_limit(depth, limits.MAX_DEPTH, "levels of nesting")
        if isinstance(value, list | Mapping):
            self._budget.read(len(value))
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            return all(self._is_writable(part, depth + 1) for part in parts)
        if isinstance(value, str):
            check_limit(len(value), limits.MAX_LITERAL_LENGTH, "characters in a constant")
            self._budget.read(len(value) // 4)
        return isinstance(value, str | bool | None) or (is_number(value) and abs(value) <= 2**53)

    def _array(self, node: _Node, scope: Any, depth: int) -> _Node:
        prefix, rest = self._take(node, "prefixItems", list), node.get("items")
        if isinstance(rest, list):  # A tuple, before 2020.
            prefix, rest = prefix or rest, node.get("additionalItems")
        own: _Node = {}
        if prefix:
            own["prefixItems"] = [self.read(part, scope, depth + 2) for part in prefix]
        if rest is not None:
            own["items"] = self.read(rest, scope, depth + 1)
        return own

    def _object(self, node: _Node, own: _Node, scope: Any, depth: int) -> _Node:
        found: _Node = {}
        for key in "properties", "patternProperties":
            if (parts := self._take(node, key, dict)) or key in node:
                found[key] = {str(k): self.read(v, scope, depth + 2) for k, v in parts.items()}
        if "additionalProperties" in node:
            found["additionalProperties"] = self.read(
                node["additionalProperties"], scope, depth + 1
            )
        if required := self._required(node):
            found["required"] = required
        properties = found.get("properties", {})
        self._is_writable([*(properties.keys() | required)], 0)  # Names are constants too.
        optional = len(properties.keys() - required)
        check_limit(optional, limits.MAX_OPTIONAL_PROPERTIES, "optional properties in an object")
        if patterns := found.pop("patternProperties", None):
            for pattern in patterns:
                self._budget.check_regex(pattern)
            names = {"patternProperties": dict.fromkeys(patterns, True)}
            if self._support.keep(names, {"type": "object"}):
                found["patternProperties"] = patterns
            else:  # A value still has to fit one of the schemas, whatever its name.
                others = found.get("additionalProperties", True)
                found["additionalProperties"] = {"anyOf": [*patterns.values(), others]}
        if own.get("minProperties", 0) <= len(required):
            own.pop("minProperties", None)
        return found

    def _required(self, node: _Node) -> list[str]:
        # Draft 3 marks a required property in the property's own schema.
        declared = node["properties"] if isinstance(node.get("properties"), dict) else {}
        marked = [
            k for k, v in declared.items() if isinstance(v, dict) and v.get("required") is True
        ]
        listed = (
            [] if isinstance(node.get("required"), bool) else self._take(node, "required", list)
        )
        self._budget.read(len(listed))
        names = [name for name in listed if isinstance(name, str)]
        if len(names) < len(listed):
            self._skip("required", "its value is malformed")
        return list(dict.fromkeys([*names, *map(str, marked)]))

    def _joined(self, node: _Node, scope: Any, depth: int) -> _Node:
        joined: _Node = {}
        for key in node:
            if key in BRANCHES and (parts := self._take(node, key, list)):
                branches = joined[key] = [self.read(part, scope, depth + 2) for part in parts]
                compound = sum(isinstance(x, dict) and "enum" not in x for x in branches)
                check_limit(compound, limits.MAX_BRANCHES, "branches in a union")
                check_limit(len(branches), limits.MAX_ENUM_VALUES, "values in an enum")
            elif key == "$ref" and (reference := self._take(node, key, str)):
                target, its_scope = self._references.find(reference, scope)
                if not isinstance(target, Mapping | bool):
                    self._skip(key, "%s does not exist in the schema", reference)
                    continue
                if id(target) not in self._names:
                    self._names[id(target)] = f"d{len(self._names)}"
                    self.unread.append((self._names[id(target)], target, its_scope))
                joined[key] = DEFINITIONS + self._names[id(target)]
        return joined


def _narrowed(bound: float, lower: bool) -> float:
    """The nearest bound that llguidance can hold, and that allows no more than this one."""
    bound = max(-_LARGEST_NUMBER, min(bound, _LARGEST_NUMBER))
    near = float(bound)
    if near < bound if lower else near > bound:
        near = math.nextafter(near, math.inf if lower else -math.inf)
    return int(near) if is_integer(bound) else near
