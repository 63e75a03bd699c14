"""Finding what llguidance can enforce of a schema, and refusing or skipping the rest."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from flashjax.errors import FlashjaxError
from flashjax.inputs.grammar_limits import MAX_LENGTH, Budget, check_limit
from flashjax.inputs.json_text import well_formed
from flashjax.inputs.schemas import (
    BRANCHES,
    DEFINITIONS,
    Schema,
    map_parts,
    standalone,
    target_of,
    walk,
)
from flashjax.utils.log import warn_once

# Free whitespace would let a model pad its JSON for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Words from llguidance's errors, and the keywords that cause them when others are beside them.
_CULPRITS = {
    "min/maxProperties": ("minProperties", "maxProperties"),
    "patternProperty": ("patternProperties",),
    "determine if regex": ("pattern", "format"),
    "relevance": ("multipleOf", "pattern", "format"),
}
_DEFINITION = rf"{re.escape(DEFINITIONS)}(\w+)"
_MOST_REPAIRS = 32
_FEW_BRANCHES = 100  # Proving the branches of a oneOf disjoint takes the square of their number.


class Support:
    """Decides for one schema. A strict one is refused where any other loses a keyword."""

    def __init__(self, owner: str, strict: bool, budget: Budget) -> None:
        self.owner, self.strict, self.budget = owner, strict, budget

    def skip(self, keyword: str, why: str = "the grammar library lacks it", *words: str) -> None:
        """Each `%s` in `why` is one of the client's words."""
        if self.strict:
            cause = why % tuple(ascii(word[:60]) for word in words)
            raise FlashjaxError(
                f"{self.owner} is strict, but its {keyword} cannot be enforced ({cause}); "
                "remove that, or turn strictness off"
            )
        # The words are left out, or each dangling reference would be a kind of its own.
        cause = why.replace("%s", "the one named")
        warn_once(f"a schema's {keyword} is not enforced ({cause}); the rest of it is")

    def keep(self, rules: dict[str, Any], beside: dict[str, Any]) -> dict[str, Any]:
        """Those of the rules that llguidance takes, each with the ones before it."""
        if not rules or not self._objection(beside | rules):
            return rules
        kept: dict[str, Any] = {}
        for key, value in rules.items():
            if self._objection(beside | kept | {key: value}):
                self.skip(key, "the grammar library cannot compile %s there", str(value))
            else:
                kept[key] = value
        return kept

    def rule(self, schema: Schema, repair: bool) -> str:
        """Lark for a schema that stands alone. Some keywords fail only where parts are joined."""
        schema = self._prepared(schema)
        for _ in range(_MOST_REPAIRS if repair else 0):
            error = self.budget.error_of(f"start: {self._lark(schema)}")
            if (repaired := self._repaired(schema, error)) == schema:
                break
            schema = repaired
        return self._lark(schema)

    def _prepared(self, schema: Schema) -> Schema:
        if isinstance(schema := map_parts(schema, self._prepared), bool) or "oneOf" not in schema:
            return schema
        branches = schema["oneOf"]
        if _are_distinct_strings(branches) or (not self.strict and len(branches) > _FEW_BRANCHES):
            if "anyOf" not in schema:
                return {"anyOf" if key == "oneOf" else key: part for key, part in schema.items()}
        elif self.strict:  # A keyword beside a reference makes llguidance look behind it.
            schema["oneOf"] = [
                {"minLength": 0} | part if isinstance(part, dict) and "$ref" in part else part
                for part in branches
            ]
        return schema

    def _repaired(self, schema: Schema, error: str) -> Schema:
        if empty := re.search(rf"(?s)Unsatisfiable.*processing \S*{_DEFINITION}", error):
            assert isinstance(schema, dict)
            root = {key: value for key, value in schema.items() if key != "$defs"}
            definitions = schema["$defs"] | {empty[1]: False}
            return standalone(*without_dead_ends(root, definitions, self.budget))
        if circle := re.search(rf"circular references.*{_DEFINITION}", error):
            self.skip("$ref", "it is recursive, and in a oneOf, in an allOf or beside other rules")
            repaired = _unjoined(schema, circle[1])
            return _unjoined(schema, None) if repaired == schema else repaired
        if "stack level" in error and not self.strict:
            self.skip("allOf", "it joins recursive schemas")
            return _unjoined(schema, None)
        present = {key for node in walk(schema) for key in node} if error else set()
        for words, keywords in _CULPRITS.items():
            for keyword in keywords:
                if words in error and keyword in present:
                    self.skip(keyword, "the grammar library lacks it beside the other rules")
                    return _without(schema, keyword)
        return schema

    def _objection(self, schema: Schema) -> str:
        """Rules that contradict each other are enforced well enough: nothing can be written."""
        error = self.budget.error_of(f"start: {self._lark(schema)}")
        return "" if "nsatisfiable" in error else error

    def _lark(self, schema: Schema) -> str:
        if isinstance(schema, bool):
            schema = {} if schema else {"allOf": [False]}
        options = _LAYOUT if self.strict else _LAYOUT | {"coerce_one_of": True}
        text = json.dumps(
            {"x-guidance": options} | schema, ensure_ascii=False, separators=(",", ":")
        )
        check_limit(len(text), MAX_LENGTH, "characters")
        return f"%json {well_formed(text)}"


def without_dead_ends(
    schema: Schema, definitions: dict[str, Schema], budget: Budget
) -> tuple[Schema, dict[str, Schema]]:
    """Rule out definitions that no finite value fits: a reply that entered one could not end."""
    users, sizes, finite = defaultdict(set), dict.fromkeys(definitions, 1), set[str]()
    for name, definition in definitions.items():
        for node in walk(definition):
            sizes[name] += 1 + len(node.get("required", ()))
            if "$ref" in node:
                users[target_of(node)].add(name)
    unsure = set(definitions)
    while unsure:
        budget.read(sum(map(sizes.__getitem__, unsure)) // 4)
        found = {name for name in unsure if _can_end(definitions[name], finite.__contains__)}
        finite |= found
        unsure = {user for name in found for user in users[name] if user not in finite}

    def pruned(part: Schema) -> Schema:
        part = map_parts(part, pruned)
        return _can_end(part, finite.__contains__, deep=False) and part

    return pruned(schema), {name: pruned(part) for name, part in definitions.items()}


def _can_end(schema: Schema, is_finite: Callable[[str], bool], deep: bool = True) -> bool:
    if isinstance(schema, bool):
        return schema

    def can(part: Schema) -> bool:
        return _can_end(part, is_finite) if deep else part is not False

    needed = list(schema.get("allOf", ()))
    if schema.get("type") == "object":
        properties = schema.get("properties", {})
        needed += (properties.get(name, True) for name in schema.get("required", ()))
    elif schema.get("type") == "array":
        items = [*schema.get("prefixItems", ()), schema.get("items", True)]
        needed += items[: schema.get("minItems", 0)]
    return (
        ("$ref" not in schema or is_finite(target_of(schema)))
        and all(map(can, needed))
        and all(any(map(can, schema[key])) for key in ("anyOf", "oneOf") if key in schema)
    )


def _unjoined(schema: Schema, name: str | None) -> Schema:
    """Keep one side of each intersection with this definition, or of every intersection."""
    if isinstance(schema := map_parts(schema, lambda part: _unjoined(part, name)), bool):
        return schema
    if name is None:
        schema = _without_here(schema, "patternProperties")
    kept = {key: schema[key] for key in ("$defs",) if key in schema}
    sides: list[Schema] = [
        {key: part} for key, part in schema.items() if key in ("$ref", "anyOf", "oneOf", "enum")
    ]
    for side in [*sides, *schema.get("allOf", ())]:
        if name is None or _leads_to(side, name):
            return kept | (side if isinstance(side, dict) else {"allOf": [side]})
    return schema


def _leads_to(schema: Schema, name: str) -> bool:
    if isinstance(schema, bool):
        return False
    branches = (part for key in BRANCHES for part in schema.get(key, ()))
    return schema.get("$ref") == DEFINITIONS + name or any(_leads_to(x, name) for x in branches)


def _without(schema: Schema, keyword: str) -> Schema:
    schema = map_parts(schema, lambda part: _without(part, keyword))
    return schema if isinstance(schema, bool) else _without_here(schema, keyword)


def _without_here(node: dict[str, Any], keyword: str) -> dict[str, Any]:
    # Names that matched a pattern would become additional properties, which may be forbidden.
    opens = keyword == "patternProperties" and keyword in node
    gone = (keyword, "additionalProperties") if opens else (keyword,)
    return {key: value for key, value in node.items() if key not in gone}


def _are_distinct_strings(branches: list[Schema]) -> bool:
    enums = [part.get("enum", [None]) if isinstance(part, dict) else [None] for part in branches]
    values = [value for enum in enums for value in enum]
    return all(isinstance(value, str) for value in values) and len(set(values)) == len(values)
