"""No schema or regex that a client can send ends the process."""

import json

import pytest
import servers
from conformance import greedy
from grammar_checks import allows, answering, call, calling

from flashjax import FlashjaxError
from flashjax.inputs import sandbox
from flashjax.inputs.grammars import Tool, ToolUse, grammar_for


def chain(length, link):
    """An object whose one property starts a chain of references."""
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return nested({"$ref": "#/$defs/0"}) | {"$defs": links | {str(length): {"type": "integer"}}}


def nested(schema):
    return {"type": "object", "properties": {"a": schema}}


LINKS = {
    "properties": (1000, nested),
    "items": (5000, lambda ref: {"type": "array", "items": ref}),
    "ref": (10_000, lambda ref: ref),
    "anyOf": (5000, lambda ref: {"anyOf": [ref, {"type": "null"}]}),
    "allOf": (5000, lambda ref: {"allOf": [ref, {"minimum": 1}]}),
}


@pytest.fixture(scope="module")
def server(demo):
    with servers.serving(demo) as client:
        yield client


@pytest.mark.parametrize("kind", LINKS)
@pytest.mark.slow_if(kind=["items", "ref", "anyOf", "allOf"])
def test_a_long_chain_of_references_is_refused_wherever_a_schema_goes(server, kind):
    schema = chain(*LINKS[kind])
    tool = {"name": "f", "parameters": schema, "strict": True}
    for route, fields in [
        (servers.COMPLETIONS, {"structured_outputs": {"json": schema}}),
        (servers.CHAT, {"structured_outputs": {"json": schema}}),
        (servers.CHAT, {"tools": [{"type": "function", "function": tool}]}),
        (servers.RESPONSES, {"tools": [{"type": "function", **tool}]}),
        (servers.MESSAGES, {"tools": [{"name": "f", "input_schema": schema, "strict": True}]}),
    ]:
        reply = server.ask(route, **fields)
        assert reply.status_code == 400, (route, reply.text)
    answer = server.ask(servers.CHAT, temperature=0, structured_outputs={"regex": "[0-9]+"})
    assert answer.json()["choices"][0]["message"]["content"] == "323"


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": chain(1000, nested)}, "nest hundreds deep"),
        ({"regex": "[xy]{5}" + "a?" * 60_000}, "2,048 groups"),  # Gigabytes, at the sixth letter.
        ({"regex": "a?" * 8000}, "2,048 groups"),
        ({"json_schema": nested({"pattern": "(a|)" * 10_000})}, "2,048 groups"),
        ({"json_schema": {"allOf": [{"pattern": f"{x}?" * 2000} for x in "ab"]}}, "2,048 groups"),
        ({"regex": "[xy]{600}((a{900}){900}){900}"}, "20,000 required repeats"),
        ({"regex": "[xy]{5}" + ".?" * 2000}, "limit of the grammar library"),
        ({"regex": r"\w" * 240_000}, "96 MiB"),
    ],
)
@pytest.mark.slow_if(cause="96 MiB")
def test_a_grammar_that_would_take_the_stack_or_the_memory(demo, params, cause):
    with pytest.raises(FlashjaxError, match=cause):
        demo.generate("a", greedy(8, **params))


def test_definitions_are_not_copied_for_each_parameter_past_the_limit():
    large = {"enum": [f"value {i}" for i in range(20_000)], "minLength": 1}
    properties = {f"p{i}": {"$ref": "#/$defs/large", "maxLength": 20 + i} for i in range(1000)}
    schema = {"type": "object", "properties": properties, "$defs": {"large": large}}
    with pytest.raises(FlashjaxError, match="500,000 characters"):
        grammar_for(greedy(1), ToolUse([Tool("f", schema, True)], True, False))


def optional(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(count)}}


def union(count):
    return {"anyOf": [nested({"const": i}) | {"required": ["a"]} for i in range(count)]}


def deep(levels):
    return nested(deep(levels - 1)) if levels else {"type": "integer"}


@pytest.mark.parametrize("count", [2001, 50_000])
@pytest.mark.slow_if(count=50_000)
def test_many_choices(count):
    state = answering(choices=[str(i) for i in range(count)])
    assert all(allows(state, str(i)) for i in (0, 20, count - 1))
    assert not allows(state, str(count))


@pytest.mark.parametrize("count", [500, 1000])
@pytest.mark.slow_if(count=1000)
def test_many_optional_properties_work_to_the_end_of_the_reply(count):
    value = {f"p{i}": i for i in (0, 1, 250, count - 1)}
    for state, write in [
        (answering(optional(count), strict=True), json.dumps),
        (calling(("f", optional(count), True)), lambda value: call("f", value)),
    ]:
        assert allows(state, write(value))
        assert not allows(state, write(value | {"p250": "x"}))


@pytest.mark.slow
def test_the_largest_enums_unions_and_lists_of_tools_work_to_the_end_of_the_reply():
    for schema, good, bad in [
        ({"enum": [f"value {i}" for i in range(20_000)]}, "value 19999", "value 20000"),
        (union(2000), {"a": 1999}, {"a": 2000}),
        (deep(49), {"a": {"a": {}}}, {"a": 1}),
    ]:
        state = answering(schema, strict=True)
        assert allows(state, json.dumps(good))
        assert not allows(state, json.dumps(bad))
    state = calling(*((f"tool{i}", optional(3), False) for i in range(4096)))
    assert allows(state, call("tool4095", {"p2": 1}))
    assert not allows(state, call("tool4096", {}))


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (optional(5000), "1,000 optional properties"),
        (union(2001), "2,000 branches"),
        (nested({"enum": list(range(20_001))}), "20,000 values"),
        (nested({"const": "x" * 10_001}), "10,000 characters"),
        (nested({"minLength": 10**9}), "20,000 for minLength"),
        (deep(60), "100 levels"),
    ],
)
def test_a_schema_over_a_limit_is_refused_up_front_though_it_is_not_strict(schema, limit):
    with pytest.raises(FlashjaxError, match=f"limit of {limit}"):
        answering(schema)
    with pytest.raises(FlashjaxError, match=f"limit of {limit}"):
        calling(("f", schema, False))


def test_too_many_choices_tools_or_parameter_lists_are_refused_by_name():
    with pytest.raises(FlashjaxError, match="500,000 characters"):
        answering(choices=[str(i) for i in range(100_000)])
    with pytest.raises(FlashjaxError, match="4,096 tools"):
        calling(*[("f", {}, False)] * 4097)
    with pytest.raises(FlashjaxError, match="256 alternatives"):
        calling(("f", {"allOf": [{"anyOf": [optional(1), optional(2)]}] * 40}, False))


@pytest.mark.slow
def test_deep_and_wide_schemas_that_people_bring_still_work_after_a_worker_is_lost(demo):
    wide = {"$defs": {f"d{i}": nested({"const": i}) for i in range(1000)}}
    wide["anyOf"] = [{"$ref": f"#/$defs/d{i}"} for i in range(0, 1000, 50)]
    for schema in chain(200, nested), wide:
        assert demo.generate("a", greedy(1, json_schema=schema))[0].text.startswith("{")
        for worker in sandbox._idle:
            worker.kill()
            worker.wait()
