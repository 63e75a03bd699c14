"""What is enforced of the schemas that generators write, with strictness and without."""

import json
import sys

import pytest
from grammar_checks import allows, answering, call, calling

from flashjax import FlashjaxError
from flashjax.utils import log

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SHORT = {"type": "string", "maxLength": 2}
INTEGERS = {"type": "array", "items": INTEGER}


def having(required="", **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


A = having(a=INTEGER)
GOOD_A, BAD_A = {"a": 1}, {"a": "x"}
LIST = {"type": "array", "items": {"enum": [[1]], "items": ref("list")}}
TREE = having(n=INTEGER, next=ref("tree") | {"minProperties": 0, "required": ["n"]})

# The keyword that cannot be enforced, a schema with it, and values that the rest allows and not.
LACKING = [
    ("uniqueItems", INTEGERS | {"uniqueItems": True}, [1, 1], ["x"]),
    ("contains", INTEGERS | {"contains": {"const": 2}}, [1], ["x"]),
    ("not", INTEGER | {"not": {"const": 1}}, 1, "x"),
    ("if", A | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, GOOD_A, BAD_A),
    ("propertyNames", A | {"propertyNames": {"pattern": "^b"}}, GOOD_A, BAD_A),
    ("dependentRequired", A | {"dependentRequired": {"a": ["b"]}}, GOOD_A, BAD_A),
    ("dependentSchemas", A | {"dependentSchemas": {"a": False}}, GOOD_A, BAD_A),
    ("dependencies", A | {"dependencies": {"a": ["b"]}}, GOOD_A, BAD_A),
    ("unevaluatedProperties", {"allOf": [A], "unevaluatedProperties": False}, GOOD_A, BAD_A),
    ("minProperties", having(a=INTEGER, b=INTEGER) | {"minProperties": 2}, GOOD_A, BAD_A),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1, "x"),
    ("format", SHORT | {"format": "path"}, "a/", "a/b"),
    ("pattern", SHORT | {"pattern": "^(?!b)"}, "b", "abc"),
    ("pattern", SHORT | {"pattern": r"(a)\1"}, "b", "abc"),
    ("patternProperties", {"patternProperties": {"a": A, "b": A}} | A, {"a": 1, "b": 1}, BAD_A),
    ("multipleOf", {"type": "number", "maximum": 5, "multipleOf": 1 / 3}, 2, 6),
    ("type", having(a=INTEGER, b={"type": "file"}), {"b": [1]}, BAD_A),
    ("required", A | {"required": "a"}, {}, BAD_A),
    ("minLength", SHORT | {"minLength": "1"}, "", "abc"),
    ("schema", having(a=INTEGER, b=3), {"b": [1]}, BAD_A),
    (r"\$ref", having(a=INTEGER, b=ref("absent")), {"b": [1]}, BAD_A),
    (r"\$ref", having(a=INTEGER, b={"$ref": "other.json#/b"}), {"b": [1]}, BAD_A),
    (r"\$ref", ref("list") | {"$defs": {"list": LIST}}, [[1]], [[2]]),
    (r"\$ref", ref("tree") | {"$defs": {"tree": TREE}}, {"next": {}}, {"next": {"n": "x"}}),
]


@pytest.mark.parametrize(("keyword", "schema", "good", "bad"), LACKING)
def test_only_a_strict_schema_is_refused_for_a_keyword(keyword, schema, good, bad):
    with pytest.raises(FlashjaxError, match=f"its {keyword} "):
        answering(schema, strict=True)
    state = answering(schema)
    assert allows(state, json.dumps(good))
    assert not allows(state, json.dumps(bad))
    state = calling(("f", having("x", x=having(v=schema)) | {"$defs": schema.get("$defs")}, False))
    assert allows(state, call("f", {"x": {"v": good}}))
    assert not allows(state, call("f", {"x": {"v": bad}}))


PETS = {
    "$defs": {kind: having("kind", kind={"const": kind}, n=INTEGER) for kind in ("cat", "dog")},
    "oneOf": [ref("cat"), ref("dog")],
    "discriminator": {"propertyName": "kind"},
}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
LOSSLESS = [
    (A | dict.fromkeys(["required", "enum", "anyOf", "$ref", "not"]), GOOD_A, BAD_A),
    (A | {"x-order": 1, "deprecated": True, "markdownDescription": "x"}, GOOD_A, BAD_A),
    ({"const": None, "default": None}, None, 1),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, -(9 * 10**18), 2**63),
    (INTEGER | {"minimum": 0, "maximum": 2**64 - 1, "format": "uint64"}, 9 * 10**18, -1),
    (INTEGER | {"maximum": 10**18 - 1}, 10**17, 10**18),
    ({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}, 2.5, "x"),
    (DRAFT_4 | INTEGER | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
    (INTEGER | {"minimum": 1, "exclusiveMinimum": False}, 1, 0),
    (STRING | {"maxLength": 2**63 - 1, "minLength": 1.0}, "a", ""),
    (INTEGER | {"nullable": True}, None, "x"),
    (having(a=INTEGER | {"required": True}), GOOD_A, {}),
    ({"type": "array", "items": [INTEGER, STRING], "additionalItems": False}, [1, "a"], [1, 1]),
    ({"type": "ARRAY", "items": {"type": "int"}, "uniqueItems": False}, [1], ["x"]),
    ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, GOOD_A, BAD_A),
    (A | {"unevaluatedProperties": False}, GOOD_A, {"b": 1}),
    ({"anyOf": [{"not": {}}, INTEGER]}, 1, "x"),
    (having(a={"$ref": "#n"}) | {"$defs": {"x": INTEGER | {"$anchor": "n"}}}, GOOD_A, BAD_A),
    (having(a={"$ref": "n.json"}) | {"$defs": {"x": INTEGER | {"$id": "n.json"}}}, GOOD_A, BAD_A),
    (having(pattern=INTEGER, uniqueItems=INTEGER), {"uniqueItems": 1}, {"pattern": "x"}),
    (having(a=ref("a")) | {"$defs": {"a": having("a", a=ref("a"))}}, {}, {"a": {}}),
    (having(a=ref("a")) | {"$defs": {"a": INTEGER | {"enum": ["x"]}}}, {}, BAD_A),
    (PETS, {"kind": "dog", "n": 1}, {"kind": "eel"}),
]


@pytest.mark.parametrize(("schema", "good", "bad"), LOSSLESS)
def test_what_loses_nothing_is_enforced_even_when_strict(schema, good, bad):
    for strict in True, False:
        state = answering(schema, strict)
        assert allows(state, json.dumps(good))
        assert not allows(state, json.dumps(bad))


def test_a_schema_cannot_set_the_grammar_librarys_options():
    options = {
        "x-guidance": {"lenient": True, "coerce_one_of": True, "item_separator": "a?" * 9999}
    }
    for keyword, schema in ("uniqueItems", {"uniqueItems": True}), ("oneOf", {"oneOf": [A, A]}):
        with pytest.raises(FlashjaxError, match=keyword):
            answering(schema | options, strict=True)
    assert allows(answering(INTEGERS | options, strict=True), "[1, 2]")


def test_each_kind_that_is_not_enforced_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(log, "_noticed", set())
    for name in "one", "two":
        answering(having(a={"uniqueItems": True}, b=ref(name), c={"oneOf": [A, {"title": name}]}))
    lines = [record.getMessage() for record in caplog.records]
    assert [line.split()[2] for line in lines] == ["uniqueItems", "$ref", "oneOf"]


def test_strictness_is_each_tools_own():
    loose = ("loose", having(a=INTEGERS | {"uniqueItems": True}), False)
    state = calling(loose, ("tight", A, True))
    assert allows(state, call("loose", {"a": [1, 1]}))
    assert not allows(state, call("tight", BAD_A))
    with pytest.raises(FlashjaxError, match=r"'tight' is strict.*uniqueItems"):
        calling(loose, ("tight", loose[1], True))


EITHER = [{"required": ["a"]}, {"required": ["b"]}]
A_B = having(a=INTEGER, b=INTEGER)
MODES = [
    having("mode a", mode={"enum": ["x"]}, a=INTEGER),
    having("mode b", mode=STRING, b=INTEGER),
]
SAME_NAME = [having("v a", v=INTEGERS, a=INTEGER), having("v b", v={"type": "array"}, b=INTEGER)]
ROOTS = [
    ({"properties": {}, "additionalProperties": False}, [{}], [GOOD_A]),
    ({"properties": {"a": INTEGER}, "required": None}, [{}, GOOD_A], [BAD_A, {"b": 1}]),
    (A_B | {"anyOf": EITHER}, [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}], [{}, BAD_A]),
    (A_B | {"oneOf": EITHER}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    ({"anyOf": [A, {"type": "null"}]}, [GOOD_A], [BAD_A]),
    ({"anyOf": MODES}, [{"mode": "x", "a": 1}, {"mode": "x", "b": 1}], [{"mode": "y", "a": 1}]),
    ({"anyOf": SAME_NAME}, [{"v": [1], "a": 1}, {"v": [1], "b": 1}], [{"v": ["x"], "a": 1}]),
    (
        {"allOf": [A, having("b", a={"minimum": 1}, b=STRING)]},
        [{"a": 1, "b": "x"}],
        [{"a": 0, "b": "x"}, GOOD_A],
    ),
    (ref("a") | {"required": ["a"], "$defs": {"a": A}}, [GOOD_A], [{}, BAD_A]),
    (PETS, [{"kind": "cat"}, {"kind": "dog", "n": 1}], [{"kind": "eel"}, {"n": 1}]),
    (having(a={"type": ["string", "null"]}), [{"a": "x"}, {"a": None}], [GOOD_A]),
    (having(a=INTEGER, b=INTEGER | {"minimum": 2, "maximum": 1}), [GOOD_A], [{"b": 1}]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), ROOTS)
def test_the_top_of_a_tools_schema_is_enforced(schema, good, bad):
    for strict in True, False:
        state = calling(("f", schema, strict))
        assert [each for each in good if not allows(state, call("f", each))] == []
        assert [each for each in bad if allows(state, call("f", each))] == []


@pytest.mark.parametrize("schema", [None, True, False, {}, [], 3, "x", STRING, {"$ref": "#"}])
def test_a_tool_with_no_usable_schema_takes_any_parameters(schema):
    state = calling(("f", schema, False))
    assert allows(state, call("f", {"a": "x", "b": [1]}))
    assert not allows(state, call("g", {}))


def test_tools_may_have_any_names_and_may_share_one():
    names = ["fs.read", "a/b", "mcp:x y", "天气", 'say "hi"\\', "\x7f\x00"]
    state = calling(*((name, A, False) for name in names), ("a/b", having("b", b=STRING), True))
    assert all(allows(state, call(name, GOOD_A)) for name in names)
    assert allows(state, call("a/b", {"b": "x"}))
    assert not allows(state, call("a/b", {"a": 1, "b": "x"}))
    assert not allows(state, call("fs_read", GOOD_A))
