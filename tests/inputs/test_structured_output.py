import json
import re

import pytest
from conformance import CASES, TINY, assert_idle, greedy

from flashjax import FlashjaxError, SamplingParams
from flashjax.inputs.grammars import grammar_for
from flashjax.inputs.tokenizer import read_tokenizer

TOKENIZER = read_tokenizer(TINY / "tokenizer.json")
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 5},
        "unit": {"enum": ["C", "F"]},
        "days": {"$ref": "#/$defs/days"},
    },
    "required": ["city", "unit", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {
        "type": "function",
        "function": {
            "name": "run",
            "parameters": {"type": "object", "properties": {"command": {"type": "string"}}},
        },
    },
]


def assert_fits_schema(text):
    value = json.loads(text)
    assert list(value) == ["city", "unit", "days"]
    assert len(value["city"]) <= 5
    assert value["unit"] in ("C", "F")
    assert value["days"] in range(1, 10)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow_if(seed=[1, 2, 3])
def test_a_schema_a_regex_and_choices_in_one_batch(featured, seed):
    choices, regex = ["yes", 'say "no"', "也许\n"], r'\d{3}/[a-c"]{2}'
    grammars = [{"json_schema": SCHEMA}, {"regex": regex}, {"choices": choices}]
    params = [SamplingParams(max_tokens=99, seed=seed, **grammar) for grammar in grammars]
    *structured, free = featured().generate([CASES["short"]["prompt"]] * 4, [*params, greedy(24)])
    assert {completion.finish_reason for completion in structured} == {"stop"}
    assert_fits_schema(structured[0].text)
    assert re.fullmatch(regex, structured[1].text)
    assert structured[2].text in choices
    assert free.text == CASES["short"]["greedy_text"]


def test_any_json(llm):
    closers = {TOKENIZER.token_to_id(token): 6 for token in '"]}'}
    params = SamplingParams(max_tokens=200, seed=0, n=4, json_schema="{}", logit_bias=closers)
    for completion in llm.generate(["Hello"], params):
        assert completion.finish_reason == "stop"
        json.loads(completion.text)


def test_a_finished_grammar_ends_the_reply_whatever_else_is_asked(llm):
    params = greedy(9, choices=["a"], min_tokens=5, ignore_eos=True, logit_bias={7: 1e38})
    (completion,) = llm.generate(["Hello"], params)
    assert (completion.text, completion.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.slow_if(budget=[0, 1])
def test_reasoning_is_free_until_its_budget_and_the_grammar_follows(llm, budget):
    free = llm.chat(HELLO, greedy(12))
    completion = llm.chat(HELLO, greedy(99, thinking_budget=budget, json_schema=SCHEMA))
    assert completion.token_ids[: budget + 1] == [*free.token_ids[:budget], 750]
    assert_fits_schema(completion.text)
    assert llm.chat(HELLO, greedy(12, thinking_budget=budget)).token_ids[budget] == 750


def test_a_budget_means_nothing_with_thinking_off(llm):
    plain = llm.chat(HELLO, greedy(6), thinking=False)
    assert llm.chat(HELLO, greedy(6, thinking_budget=0), thinking=False) == plain


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.slow
def test_a_named_tool_is_called_with_arguments_that_fit(featured, thinking, monkeypatch):
    server = featured()
    # The tiny vocabulary spells the tools in too many tokens.
    encode = server.engine.chat_template._encode
    monkeypatch.setattr(
        server.engine.chat_template, "_encode", lambda *arguments: encode(*arguments)[-20:]
    )
    params = SamplingParams(
        seed=0, thinking_budget=3, logit_bias={TOKENIZER.encode("</").ids[0]: 20}
    )
    choice = {"type": "function", "function": {"name": "weather"}}
    completion = server.chat(HELLO, params, thinking, tools=TOOLS, tool_choice=choice)
    assert (completion.finish_reason, completion.text) == ("tool_calls", "")
    for call in completion.tool_calls:
        assert call["function"]["name"] == "weather"
        assert_fits_schema(call["function"]["arguments"])


def calls(name, *parameters):
    written = "".join(
        f'<｜DSML｜ parameter name="{key}" string="{string}">{value}</｜DSML｜ parameter>\n'
        for key, string, value in parameters
    )
    invoke = f'<｜DSML｜ invoke name="{name}">\n{written}</｜DSML｜ invoke>\n'
    return f"\n\n<｜DSML｜ calls>\n{invoke}</｜DSML｜ calls>"


@pytest.mark.parametrize(
    ("choice", "reply", "allowed"),
    [
        ("auto", "Just text <b>", True),
        ("auto", "Wait." + calls("run", ("command", "true", 'ls "<a>" 2>&1\n</b>')), True),
        ("auto", calls("weather", ("days", "false", "[1, 2]"), ("city", "true", "Rome")), True),
        ("auto", calls("run"), True),
        ("auto", calls("undeclared"), False),
        ("auto", calls("run", ("command", "false", "{not json")), False),
        ("auto", calls("run", ("command", "true", "rm -rf build/cache")).split("/cache")[0], False),
        ("required", "Just text", False),
        ("required", calls("run", ("command", "true", "ls")), True),
        ("required", calls("run", ("other", "true", "ls")), False),
        ("required", calls("weather", ("unit", "true", "C")), False),
    ],
)
def test_the_tool_call_markup(llm, choice, reply, allowed):
    assert allows(llm, TOOLS, choice, reply) == allowed


def allows(llm, tools, choice, reply):
    prompt = llm.engine.chat_template.render(HELLO, tools=tools, tool_choice=choice)
    grammar = grammar_for(SamplingParams(), prompt.tool_use)
    state = llm.engine.input_processor.grammars.make(prompt.token_ids, grammar, None)
    tokens = [*TOKENIZER.encode(f"Hm.</think>{reply}").ids, 1]
    return len(list(state.masks(tokens))) > len(tokens)


def tool(strict=False, **schema):
    function = {"name": "f", "parameters": {"type": "object", **schema}, "strict": strict}
    return [{"type": "function", "function": function}]


NUMBER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"type": "array", "items": {"$ref": "#"}}}}, '[{"a": []}]', "[[]]"),
        ({"properties": {"b": NUMBER, "a": {"$ref": "#/properties/b"}}}, "1", "true"),
        ({"$ref": "#/$defs/f", "$defs": {"f": {"properties": {"a": NUMBER}}}}, "1", "true"),
        ({"properties": {}, "additionalProperties": NUMBER}, "1", "true"),
        ({"properties": {}, "required": ["a"]}, "1", None),
        ({"additionalProperties": False}, None, "1"),
        ({"properties": {"a": False}}, None, "1"),
        ({"properties": {"a": {"const": {"$ref": "#"}}}}, '{"$ref": "#"}', "{}"),
    ],
)
def test_required_calls_follow_the_whole_schema(llm, schema, good, bad):
    for value, allowed in (good, True), (bad, False):
        reply = calls("f", *([("a", "false", value)] if value else []))
        assert allows(llm, tool(**schema), "required", reply) == allowed


def test_a_parameter_carries_only_the_definitions_that_it_uses(llm):
    properties = {f"p{n}": NUMBER for n in range(30)}
    tools = tool(properties=properties, **{"$defs": {"large": {"description": "x" * 20_000}}})
    assert allows(llm, tools, "required", calls("f", ("p7", "false", "1")))


@pytest.mark.parametrize(
    ("tools", "params", "pattern"),
    [
        (None, {}, "tool_choice"),
        (tool(), {"regex": "a"}, "drop one"),
        (tool(strict=True, minProperties=1), {}, "minProperties at the top"),
        (tool(strict=True, properties={"a": {"$ref": "#/absent"}}), {}, "/absent"),
    ],
)
def test_a_required_call_that_cannot_be_enforced_is_refused(
    llm, tools, params, pattern, monkeypatch
):
    monkeypatch.setattr(llm.engine.chat_template, "_encode", lambda *_: [0])
    with pytest.raises(FlashjaxError, match=pattern):
        llm.chat(HELLO, SamplingParams(**params), tools=tools, tool_choice="required")


@pytest.mark.parametrize("choice", ["a<think>b", "<｜end▁of▁sentence｜>!"])
def test_a_grammar_may_spell_a_special_token(llm, choice):
    (completion,) = llm.generate(["Hello"], greedy(60, choices=[choice]))
    assert (completion.text, completion.finish_reason) == (choice, "stop")


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/absent"}}, "does not exist"),
        ({"json_schema": {"enum": list(range(200_000))}}, "over the limit of 500,000"),
        (
            {
                "json_schema": {
                    "type": "object",
                    "properties": {"a": {"$ref": "#"}},
                    "required": ["a"],
                }
            },
            "enforced",
        ),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"[^\s\S]"}, "nothing matches it"),
    ],
)
def test_a_bad_grammar_harms_no_other_request(llm, grammar, pattern):
    bystander = llm.stream(CASES["short"]["prompt"], greedy(24))
    text = next(bystander)
    with pytest.raises(FlashjaxError, match=pattern) as caught:
        llm.generate(["Hello"], SamplingParams(**grammar))
    assert "\n" not in str(caught.value)
    assert text + "".join(bystander) == CASES["short"]["greedy_text"]
    assert_idle(llm)
