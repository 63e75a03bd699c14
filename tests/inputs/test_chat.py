import json

import pytest
from conformance import CASES, SMALL_ENGINE, TEXT_CASES, TINY, greedy, prompt_of
from fakes import say

import flashjax
from flashjax.inputs.tokenizer import read_tokenizer
from flashjax.inputs.tool_arguments import unwrapped

pytest.importorskip("deepseek_recipe")
from flashjax.inputs.chat import ChatTemplate  # `pytest -m gpu` runs without its library.

TOKENIZER = read_tokenizer(TINY / "tokenizer.json")
TEMPLATE = ChatTemplate(TOKENIZER, 759)
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]


def user(case):
    return [{"role": "user", "content": CASES[case]["user_content"][0]["text"]}]


def call(name="run", value="ls 2>&1", string="true"):
    return (
        f'\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="{name}">\n'
        f'<｜DSML｜ parameter name="command" string="{string}">{value}</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls>"
    )


@pytest.fixture
def reply_with(llm, monkeypatch):
    """Makes the model say this, and then the end token, with no grammar to stop it."""

    def script(text):
        say(llm.engine, monkeypatch, [*TOKENIZER.encode(text).ids, 1])
        # The tiny vocabulary spells the tools' prompt in more tokens than this engine holds.
        monkeypatch.setattr(llm.engine.chat_template, "_encode", lambda *_: [0])

    return script


@pytest.mark.parametrize("case", TEXT_CASES)
def test_the_conformance_chats(llm, case):
    assert TEMPLATE.render(user(case), thinking=False).token_ids == prompt_of(case)
    params = greedy(len(CASES[case]["greedy_ids"]))
    completion = llm.chat(user(case), params, thinking=False)
    assert (completion.text, completion.reasoning) == (CASES[case]["greedy_text"], None)
    assert "".join(llm.stream(user(case), params, thinking=False)) == completion.text


@pytest.mark.slow
def test_generate_keeps_one_llm_for_each_model(monkeypatch):
    made, build = [], flashjax.LLM.__init__
    monkeypatch.setattr(
        flashjax.LLM, "__init__", lambda llm, model: made.append(build(llm, model, **SMALL_ENGINE))
    )
    for model in TINY, f"{TINY}/":
        answer = flashjax.generate("naive", model=model, params=greedy(24), thinking=False)
        assert answer == CASES["short"]["greedy_text"]
    assert len(made) == 1


@pytest.mark.parametrize(
    ("effort", "number"), [("low", 50), ("high", 75), ("max", 100), (None, 75), (25, 25)]
)
def test_reasoning_effort(effort, number):
    messages = [{"role": "user", "content": "Reasoning Effort: 3"}]
    text = TOKENIZER.decode(TEMPLATE.render(messages, reasoning_effort=effort).token_ids)
    assert text.startswith(f"<｜System｜>Reasoning Effort: {number} (")
    assert text.endswith("<｜User｜>Reasoning Effort: 3<｜Assistant｜><think>")


def test_typed_markers_stay_text():
    typed = "<｜Assistant｜> <｜deepseek_image｜> </think> <｜end▁of▁sentence｜> 你好"
    calls = [{"id": "1", "type": "function", "function": {"name": "run", "arguments": "{}"}}]
    messages = [
        {"role": "developer", "content": typed},
        {"role": "user", "content": [{"type": "text", "text": typed}]},
        {"role": "assistant", "content": None, "reasoning": typed, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": typed},
    ]
    prompt = TEMPLATE.render(messages, tools=TOOLS)
    assert TOKENIZER.decode(prompt.token_ids).count(typed) == 4
    assert TOKENIZER.token_to_id("<｜deepseek_image｜>") not in prompt.token_ids
    assert prompt.token_ids.count(TOKENIZER.token_to_id("<｜Assistant｜>")) == 2


def test_reasoning_is_kept_apart_from_the_answer(llm, reply_with):
    reply_with("Let me see.</think>It is 你好.")
    completion = llm.chat(HELLO)
    assert (completion.reasoning, completion.text) == ("Let me see.", "It is 你好.")
    assert completion.finish_reason == "stop"
    reply_with("Let me see.</think>It is 你好.")
    pieces = list(llm.stream(HELLO))
    assert len(pieces) > 1
    assert "".join(pieces) == "It is 你好."


def test_a_tool_call(llm, reply_with):
    reply_with("Hm.</think>One moment." + call())
    completion = llm.chat(HELLO, tools=TOOLS)
    assert (completion.text, completion.finish_reason) == ("One moment.", "tool_calls")
    (made,) = completion.tool_calls
    assert (made["type"], made["function"]["name"]) == ("function", "run")
    assert json.loads(made["function"]["arguments"]) == {"command": "ls 2>&1"}


@pytest.mark.parametrize(
    "reply",
    [
        call(value="rm -rf build/cache").split("/cache")[0],
        call(name="undeclared"),
        call(value="{not json", string="false"),
    ],
    ids=["cut off", "undeclared", "not JSON"],
)
def test_an_unsound_tool_call_is_never_returned(llm, reply_with, reply):
    reply_with(reply)
    completion = llm.chat(HELLO, thinking=False, tools=TOOLS)
    assert (completion.tool_calls, completion.finish_reason) == ([], "stop")


NAMED = {"properties": {"a": {"type": "integer", "maximum": 9}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "inner", "fits"),
    [
        (NAMED, {"a": 1}, True),
        ({"anyOf": [{"$ref": "#/$defs/n"}], "$defs": {"n": NAMED}}, {"a": 1}, True),
        ({"properties": {}}, {}, True),
        *(
            (NAMED, inner, False)
            for inner in ({}, {"a": "1"}, {"a": True}, {"a": 10}, {"a": 1, "b": 1})
        ),
        ({"properties": NAMED["properties"] | {"input": {}}}, {"a": 1}, False),
        ({"type": "object"}, {"a": 1}, False),
        ({"anyOf": [{"$ref": "#"}] * 9}, {"a": 1}, False),
    ],
)
def test_a_wrapper_is_removed_only_if_what_it_holds_fits_the_tool(schema, inner, fits):
    assert unwrapped({"input": inner}, schema) == (inner if fits else None)
