"""The lists of parameters that a tool's schema allows. A call writes each parameter on its own."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from flashjax.inputs import grammar_limits as limits
from flashjax.inputs.grammar_limits import check_limit
from flashjax.inputs.schema_support import Support
from flashjax.inputs.schemas import Schema, resolve, target_of


class Parameters(NamedTuple):
    declared: dict[str, Schema]
    required: tuple[str, ...] = ()
    others: Schema = True  # What a parameter that is not declared must fit.
    invites_others: bool | None = None  # None if the schema says nothing about names.

    def schema_of(self, name: str) -> Schema:
        return self.declared.get(name, self.others)

    @property
    def is_open(self) -> bool:
        """Undeclared names are written only by a tool that declares none."""
        listed = self.declared or self.required
        return not listed and self.others is not False and self.invites_others is not False


def parameter_lists(
    schema: Schema, definitions: Mapping[str, Schema], support: Support, path: tuple[str, ...] = ()
) -> list[Parameters]:
    """A call fits the schema if it fits one of these. `path` is the references being followed."""
    check_limit(len(path), limits.MAX_DEPTH, "levels of nesting")
    support.budget.read(8)
    if isinstance(schema, bool):
        return [Parameters({})] * schema
    if "object" not in schema.get("type", "object"):
        return []
    for key in "enum", "minProperties", "maxProperties", "patternProperties":
        if key in schema:
            support.skip(f"{key} at the top", "it ties a call's parameters together")
    lists = [Parameters({})]
    for key in {**schema, "properties": None}:
        if key == "properties":
            factors = [[_own(schema)]]
        elif key == "$ref" and (name := target_of(schema)) in path:
            factors = []  # A subtype refers back to the base that lists it, which is applied.
        elif key == "$ref":
            factors = [parameter_lists(definitions[name], definitions, support, (*path, name))]
        elif key in ("allOf", "anyOf", "oneOf"):
            factors = [parameter_lists(part, definitions, support, path) for part in schema[key]]
            if key != "allOf":
                _check_count(sum(map(len, factors)))
                factors = _exclusive(factors, definitions, support) if key == "oneOf" else factors
                factors = [list(itertools.chain(*factors))]
        else:
            continue
        for factor in factors:
            _check_count(len(lists) * len(factor))
            lists = [_both(a, b, support) for a, b in itertools.product(lists, factor)]
    return [each for each in lists if False not in map(each.schema_of, each.required)]


def _check_count(count: int) -> None:
    check_limit(count, limits.MAX_PARAMETER_LISTS, "alternatives at the top of a tool's schema")


def _own(schema: dict[str, Any]) -> Parameters:
    others = schema.get("additionalProperties", True)
    invites = False if "properties" in schema else None
    if patterns := schema.get("patternProperties"):
        others, invites = {"anyOf": [*patterns.values(), others]}, True
    invites = "additionalProperties" in schema or invites
    return Parameters(schema.get("properties", {}), (*schema.get("required", ()),), others, invites)


def _both(a: Parameters, b: Parameters, support: Support) -> Parameters:
    names, required = a.declared | b.declared, tuple(dict.fromkeys(a.required + b.required))
    support.budget.read((len(names) + len(required)) // 2)
    declared = {name: _all_of(a.schema_of(name), b.schema_of(name)) for name in names}
    said = [each.invites_others for each in (a, b) if each.invites_others is not None]
    return Parameters(declared, required, _all_of(a.others, b.others), max(said, default=None))


def _all_of(a: Schema, b: Schema) -> Schema:
    if a is True or b is False or a == b:
        return b
    if b is True or a is False:
        return a
    return {"allOf": [*(a["allOf"] if a.keys() == {"allOf"} else [a]), b]}


def _exclusive(
    branches: list[list[Parameters]], definitions: Mapping[str, Schema], support: Support
) -> list[list[Parameters]]:
    """The branches of a oneOf, each without the calls that another would take as well."""

    def constants(each: Parameters, name: str) -> Any:
        part = resolve(each.schema_of(name), {"$defs": definitions})
        return part.get("enum") if isinstance(part, dict) else None

    def differ(a: Parameters, b: Parameters, name: str) -> bool:
        ours, theirs = constants(a, name), constants(b, name)
        if not (ours and theirs):
            return b.schema_of(name) is False
        support.budget.read(len(ours) * len(theirs) // 100)
        return not any(value in theirs for value in ours)

    def apart(a: Parameters, b: Parameters) -> Parameters:
        support.budget.read((len(a.required) + len(b.required)) // 4)
        if any(differ(a, b, name) for name in a.required):
            return a
        missing = list(set(b.required) - set(a.required))
        if any(a.schema_of(name) is False for name in missing):
            return a
        # A call that lacks a name which the other branch requires cannot fit that branch.
        if missing and (support.strict or len(missing) == 1):
            name = min(missing, key=lambda name: (name in a.declared, name))
            if name not in a.declared or not b.declared:
                return a._replace(declared=a.declared | {name: False})
        support.skip("oneOf at the top", "its branches overlap")
        return a

    branches = list(filter(None, branches))
    kept = list(branches)
    for ours, theirs in itertools.permutations(range(len(branches)), 2):
        kept[ours] = [functools.reduce(apart, branches[theirs], each) for each in kept[ours]]
    return kept
