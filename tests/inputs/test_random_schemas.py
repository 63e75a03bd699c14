"""Random schemas, well formed and not, give a grammar that never fails or a clear refusal."""

import json
import random
import re

import pytest
from grammar_checks import answering, calling, random_reply

from flashjax import FlashjaxError

NAMES = ["a", "b", "c", "a.b", "é", "type", "$ref"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
JUNK = [None, True, False, -1, 0.5, 1e308, 2**64, "", "x", "\ud83c", [], [None], {}, {"a": 1}]
NUMBERS = [0, 1, -7, 2.5, 100, 1e-7, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1, 1.7e308, -1.7e308]
PATTERNS = ["^a", "^[a-c]+$", r"^\d{2,4}$", "b$", "(?=a)", r"(a)\1", r"\bx", "(", "^$", ".*"]
REFERENCES = ["#", "#/$defs/a", "#/$defs/b", "#/$defs/c", "#/properties/a", "#x", "other.json"]


def random_schema(chance, junk, depth=0):
    def part():
        return random_schema(chance, junk, depth + 1)

    def some(values):
        return chance.sample(values, chance.randint(1, 3))

    def one_of(*values):
        return lambda: chance.choice(values)

    leaves = {
        **dict.fromkeys(["minLength", "minItems", "minProperties"], one_of(0, 1, 2)),
        **dict.fromkeys(["maxLength", "maxItems", "maxProperties"], one_of(1, 3, 2**63 - 1)),
        **dict.fromkeys(["minimum", "maximum"], one_of(*NUMBERS)),
        **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], one_of(*NUMBERS)),
        "multipleOf": one_of(2, 0.5, 0.07, 1000),
        "pattern": one_of(*PATTERNS),
        "format": one_of("date", "uuid", "email", "path", "int64"),
        "enum": lambda: some(["a", "ab", "", 1, 2.5, None, True, [1], {"a": "b"}]),
        "const": one_of("a", 1, None),
        "required": lambda: some(NAMES),
        "$ref": one_of(*REFERENCES),
        "uniqueItems": one_of(True, False),
        "dependentRequired": lambda: {"a": ["b"]},
    }
    inner = {
        **dict.fromkeys(["items", "additionalProperties", "not", "if", "then", "contains"], part),
        **dict.fromkeys(["propertyNames", "unevaluatedProperties"], part),
        **dict.fromkeys(
            ["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [part() for _ in some(NAMES)]
        ),
        "patternProperties": lambda: {pattern: part() for pattern in some(PATTERNS)},
    }
    if depth and chance.random() < 0.1:
        return chance.choice(JUNK if junk else [True, True, False])
    makers = leaves | (inner if depth < 3 else {})
    schema = {key: makers[key]() for key in chance.sample(list(makers), chance.randint(0, 3))}
    if chance.random() < 0.7:
        schema["type"] = chance.choice([*TYPES, "object", some(TYPES)])
    if depth < 3 and chance.random() < 0.6 - 0.2 * depth:
        schema |= {"type": "object", "properties": {name: part() for name in some(NAMES)}}
    if depth == 0:
        schema["$defs"] = {name: part() for name in "abc"}
    if junk and chance.random() < 0.3:
        others = ["type", "properties", "nullable", "$id", "$schema", "x-guidance"]
        schema[chance.choice([*makers, *others])] = chance.choice(JUNK)
    return schema


def state_or_none(make, strict):
    try:
        return make()
    except FlashjaxError as error:
        message = str(error)
    assert "\n" not in message
    assert strict or re.search("limit|nsatisfiable|nothing matches", message), message
    return None


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow_if(seed=list(range(1, 8)))
def test_a_random_schema_gives_a_grammar_that_lasts_or_a_refusal(seed):
    made = 0
    for index in range(60):
        chance, strict = random.Random(f"{seed} {index}"), index % 3 == 0
        schema = random_schema(chance, junk=index % 2)
        print(json.dumps(schema))  # pytest shows these if one fails.
        answer = state_or_none(lambda: answering(schema, strict), strict)  # noqa: B023
        calls = state_or_none(lambda: calling(("f", schema, strict)), strict)  # noqa: B023
        if answer and (reply := random_reply(answer, chance, 60)) is not None:
            json.loads(reply)
        if calls:
            random_reply(calls, chance, 100)
        made += bool(answer) + bool(calls)
    assert made > 60


@pytest.mark.slow
def test_what_a_strict_schema_allows_is_valid():
    jsonschema = pytest.importorskip("jsonschema")
    checked = 0
    for index in range(400):
        chance = random.Random(index)
        schema = random_schema(chance, junk=False)
        state = state_or_none(lambda: answering(schema, True), True)  # noqa: B023
        if state and (reply := random_reply(state, chance, 60)) is not None:
            jsonschema.Draft202012Validator(schema).validate(json.loads(reply))
            checked += 1
    assert checked > 50
