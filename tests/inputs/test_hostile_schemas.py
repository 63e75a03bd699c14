"""No schema or regex that a client can send ends the process."""

import pytest
import servers
from conformance import greedy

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
        ({"regex": "[xy]{5}" + "a?" * 60_000}, "8,192 groups"),  # Gigabytes, at the sixth letter.
        ({"json_schema": nested({"pattern": "(a|)" * 10_000})}, "8,192 groups"),
        ({"json_schema": {"x-guidance": {"item_separator": "a?" * 25_000}}}, "8,192 groups"),
        ({"regex": r"\w" * 240_000}, "over 1 GiB"),
    ],
)
@pytest.mark.slow_if(cause="over 1 GiB")
def test_a_grammar_that_would_take_the_stack_or_the_memory(demo, params, cause):
    with pytest.raises(FlashjaxError, match=cause):
        demo.generate("a", greedy(8, **params))


def test_definitions_are_not_copied_for_each_parameter_past_the_limit():
    large = {"enum": [f"value {i}" for i in range(20_000)], "minLength": 1}
    properties = {f"p{i}": {"$ref": "#/$defs/large"} for i in range(3000)}
    schema = {"type": "object", "properties": properties, "$defs": {"large": large}}
    with pytest.raises(FlashjaxError, match="500,000 characters"):
        grammar_for(greedy(1), ToolUse([Tool("f", schema, True)], True, False))


@pytest.mark.slow
def test_deep_and_wide_schemas_that_people_bring_still_work_after_a_worker_is_lost(demo):
    wide = {"$defs": {f"d{i}": nested({"const": i}) for i in range(1000)}}
    wide["anyOf"] = [{"$ref": f"#/$defs/d{i}"} for i in range(0, 1000, 50)]
    for schema in chain(200, nested), wide:
        assert demo.generate("a", greedy(1, json_schema=schema))[0].text.startswith("{")
        for worker in sandbox._idle:
            worker.kill()
            worker.wait()
