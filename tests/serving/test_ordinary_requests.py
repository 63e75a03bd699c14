"""What real clients send, and the fields that evaluation and RL clients use."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from conformance import CASES, DATA, assert_close, expected, log_softmax
from histories import URL, Histories, tools_for

pytest.importorskip("openai")
from servers import ASK, CHAT, COMPLETIONS, MESSAGES, PRODUCT, RESPONSES, markup, script, serving

from flashjax.inputs.conversation.pairing import NO_RESULT
from serving.protocols.fields import REASONS

REQUESTS = {each["name"]: each for each in json.loads((DATA / "requests.json").read_text())}
CHATS = CHAT, RESPONSES, MESSAGES
DIRECT = {"chat_template_kwargs": {"thinking": False}, "temperature": 0}
RESULT = "</｜DSML｜ calls><｜end▁of▁sentence｜><｜User｜><tool_result>"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = json.dumps({"name": "get_weather", "description": "", "parameters": CITY})
# What the prompt must hold, where the reply alone does not show that a request was understood.
IN_THE_PROMPT = {
    "root_without_type": '{"type": "object", "properties": {}, "additionalProperties": false}',
    "root_anyof": '"parameters": {"type": "object", "anyOf": [',
    "empty_input_schema_messages": '"parameters": {"type": "object", "properties": {}}}',
    "required_null": '{"when": {"type": "string"}}}}',
    "developer_between_call_and_output": f"{RESULT}sunny</tool_result><｜System｜>A hook ran.",
    "reasoning_between_call_and_output": "<think>Wait.</think>\n\n<｜DSML｜ calls>",
    "history_arguments_object": 'name="city" string="true">Paris<',
    "chat_refusal_part": "</think>No.<",
    "surrogate_completions": "Hello \ufffd",
    "unknown_format_in_a_tool_that_is_not_strict": '"format": "path"',
    "call_that_was_interrupted": f"{RESULT}{NO_RESULT}</tool_result>\n\nWhat is 12*14?",
    "dotted_tool_name": '{"name": "fs.read"',
    "text_document": "<｜User｜>Some notes.\n\nWhat is 12*14?",
    "hosted_tool_beside_own": 'Schemas\n\n{"name": "get_weather"',
    "custom_tool": '{"name": "exec", "description": "Run a script."',
    "image_generation_beside_own": f"Schemas\n\n{WEATHER}\n\nYou MUST",
    "additional_tools": '### Available Tool Schemas\n\n{"name": "get_weather"',
    "same_tool_twice": f"Schemas\n\n{WEATHER}\n\nYou MUST",
    "call_id_reused_in_a_later_turn": f"{RESULT}rainy</tool_result><｜Assistant｜>",
    "text_after_tool_use": "One moment.\n\n<｜DSML｜ calls>",
    "tool_search_items_in_history": 'invoke name="tool_search"',
}
IN_THE_REPLY = {
    **dict.fromkeys(("task_budget", "clear_tool_uses", "text_document", "custom_tool"), '"168"'),
    "unknown_format_in_a_tool_that_is_not_strict": '"tool_calls":[{',
    "int64_bounds": '"content":"168"',
    "warm_the_cache": '"content":[],"stop_reason":"max_tokens"',
    "tokenize_no_generation_prompt": '"count":13,',
    "tokenize_chat_add_special_tokens": '"count":15,',
    "prompt_logprobs_key_chat": '"prompt_logprobs":null',
    "prompt_logprobs_completions": '"rank":1,',
}


@pytest.fixture(scope="module")
def server(demo):
    with serving(demo) as client:
        yield client


@pytest.fixture
def seen(demo, monkeypatch):
    """The requests that reach the engine."""
    requests, add = [], demo.engine.add_requests
    monkeypatch.setattr(
        demo.engine, "add_requests", lambda made: requests.extend(made) or add(made)
    )
    return requests


def prompt_of(demo, request):
    return demo.engine.input_processor.tokenizer.decode(request.prompt_token_ids, False)


def answer_of(reply):
    content = reply.json()
    if "choices" in content:
        (choice,) = content["choices"]
        return choice["message"].get("content") if "message" in choice else choice["text"]
    return (content["output"][-1] if "output" in content else content)["content"][-1]["text"]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_from_a_real_client(server, demo, seen, name):
    _, route, body, wanted = REQUESTS[name].values()
    reply = server.post(route, body)
    assert reply.status_code == 200, reply.text
    assert wanted or name in IN_THE_PROMPT | IN_THE_REPLY
    assert wanted in reply.text
    assert IN_THE_REPLY.get(name, "") in reply.text
    if wanted in ("168", "red"):
        assert answer_of(reply) == wanted
    if name in IN_THE_PROMPT:
        assert IN_THE_PROMPT[name] in prompt_of(demo, *seen)


@pytest.mark.parametrize("route", CHATS)
def test_no_random_request_gives_a_500(server, demo, monkeypatch, route):
    script(demo, monkeypatch, "")
    rng, statuses = random.Random(route), []
    for index in range(40):
        histories = Histories(rng)
        body = {"input" if route == RESPONSES else "messages": histories.damaged()}
        body |= {
            "tools": tools_for(rng.choice(["chat", "messages"])),
            "tool_choice": {"type": "auto"},
        }
        body |= {"reasoning": {"effort": "low"}, "thinking": {"type": "enabled"}, "stop": ["a"]}
        reply = server.post(route, histories.garbled(body) if index % 2 else body)
        statuses.append(reply.status_code)
    assert set(statuses[::2]) == {200}
    assert set(statuses[1::2]) == {200, 400}


@pytest.mark.parametrize("route", CHATS)
def test_each_spelling_of_thinking(server, demo, seen, monkeypatch, route):
    script(demo, monkeypatch, "")
    for fields in [
        *({name: False} for name in ("thinking", "enable_thinking", "think")),
        *({"reasoning": inner} for inner in ({"effort": "none"}, {"enabled": False})),
        {"thinking": {"type": "disabled"}},
        {"reasoning_effort": "None"},
        *({name: value} for name in ("thinking", "reasoning") for value in ("disabled", False)),
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": 0}}},
        {"chat_template_kwargs": {"thinking_mode": "chat"}},
    ]:
        assert server.ask(route, **fields).status_code == 200
        assert prompt_of(demo, seen.pop()).endswith("</think>")
    for fields, effort, budget in [
        ({"think": "low", "thinking_budget": 9}, 50, 9),
        ({"reasoning": {"effort": "max", "max_tokens": 8}}, 100, 8),
        ({"chat_template_kwargs": {"reasoning_effort": "25", "thinking_budget": 7}}, 25, 7),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, 75, None),
    ]:
        assert server.ask(route, **fields).status_code == 200
        assert f"Effort: {effort} " in prompt_of(demo, seen[-1])
        assert seen[-1].params.thinking_budget == budget


@pytest.mark.parametrize("route", ASK)
def test_other_spellings_of_sampling(server, demo, seen, route):
    body = {key: value for key, value in ASK[route].items() if key != "max_tokens"}
    fields = {"max_new_tokens": 2.0, "stop_sequences": ["x"], "repeat_penalty": 1.5, "regex": "a"}
    assert server.post(route, body | fields).status_code == 200
    params = seen.pop().params
    assert (params.max_tokens, params.stop, params.repetition_penalty, params.regex) == (
        2,
        ("x",),
        1.5,
        "a",
    )
    reply = server.post(route, body | {"max_tokens": -1, "top_p": 0, "temperature": 50})
    assert (answer_of(reply), seen.pop().max_length) == ("323", 4096)


def test_hints_are_logged_once_and_stay_text(server, notices):
    fields = {"verbosity": "low", "chat_template_kwargs": {"new\nkey": 1}, "user": "u"}
    for _ in range(2):
        reply = server.ask(CHAT, **fields, tools=[{"type": "file_search"}], temperature=0)
        assert answer_of(reply) == "323"
    lines = [
        r.message for r in notices.records if r.levelname == "WARNING" and not hasattr(r, "fields")
    ]
    assert sorted(re.search("'(.*)'", line)[1] for line in lines) == [
        *("chat_template_kwargs.new\\nkey", "file_search", "verbosity")
    ]


def test_the_docs_list_exactly_the_fields_that_are_refused():
    page = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    table = page.split("### Refused fields")[1].split("\n#")[0]
    rows = [line.split(" | ") for line in table.splitlines() if "`" in line and line[0] == "|"]
    listed = {name: reason for names, reason in rows for name in re.findall("`(.*?)`", names)}
    assert {name for name in listed if not name.startswith("structured_outputs.")} == set(REASONS)
    assert all(
        REASONS.get(name, "").lower() in reason.replace("`", "").lower()
        for name, reason in listed.items()
    )


def test_prompt_logprobs_with_ranks(llm):
    ids, logits = CASES["odd"]["input_ids"], log_softmax(expected("exact/odd")["logits"])
    with serving(llm) as server:
        reply = server.ask(COMPLETIONS, prompt=ids, prompt_logprobs=2, max_tokens=0)
        chat = server.ask(
            CHAT, prompt_logprobs=0, max_tokens=1, return_token_ids=True, **DIRECT
        ).json()
    first, *rows = reply.json()["choices"][0]["prompt_logprobs"]
    assert first is None
    for row, token, wanted in zip(rows, ids[1:], logits, strict=False):
        order = np.argsort(-wanted).tolist()
        assert {int(key): row[key]["rank"] for key in row} == {
            t: order.index(t) + 1 for t in (token, *order[:2])
        }
        assert_close([row[key]["logprob"] for key in row], wanted[list(map(int, row))])
    assert len(rows) == len(ids) - 1
    assert [int(*row) for row in chat["prompt_logprobs"][1:]] == chat["prompt_token_ids"][1:]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_token_ids_come_back_whole_and_streamed(server, demo, seen, route):
    fields = {"return_token_ids": True, "return_tokens_as_token_ids": True, "temperature": 0}
    fields["logprobs"] = True if route == CHAT else 0
    whole, events = server.ask(route, **fields).json(), server.events(route, **fields)
    (choice,), ids = whole["choices"], seen[0].token_ids.output
    assert (
        choice["token_ids"]
        == ids
        == [t for e in events for t in e["choices"][0].get("token_ids", ())]
    )
    for first in whole, events[0]:
        assert (first | first["choices"][0])["prompt_token_ids"] == seen[0].prompt_token_ids
    names = choice["logprobs"].get("tokens") or [
        each["token"] for each in choice["logprobs"]["content"]
    ]
    assert names == [f"token_id:{token}" for token in ids]


def test_logprobs_in_responses_cover_the_answer(server):
    fields = {"model": "demo", "input": "Hello", "temperature": 0, "top_logprobs": 2}
    fields["include"] = ["message.output_text.logprobs"]
    (part,) = server.openai.responses.create(**fields).output[-1].content
    assert "".join(entry.token for entry in part.logprobs) == part.text
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}
    events = server.events(RESPONSES, **fields)
    deltas = [e for e in events if e["type"] == "response.output_text.delta"]
    assert all("".join(entry["token"] for entry in e["logprobs"]) == e["delta"] for e in deltas)
    streamed = [entry for e in deltas for entry in e["logprobs"]]
    assert streamed == events[-1]["response"]["output"][-1]["content"][0]["logprobs"]
    assert len(streamed) == len(part.logprobs) > 1


@pytest.mark.parametrize("route", ASK)
def test_the_sampling_fields_on_every_route(server, seen, route):
    base = {"temperature": 0} if route == COMPLETIONS else DIRECT
    keeps = {"include_stop_str_in_output": True}
    assert answer_of(server.ask(route, stop="2", **keeps, **base)) == "32"
    assert answer_of(server.ask(route, **keeps, **base)) == "323"
    ending = answer_of(server.ask(route, skip_special_tokens=False, **keeps, **base))
    assert ending == "323<｜end▁of▁sentence｜>"
    fields = {"allowed_token_ids": [7, 8], "bad_words": ["no"], "truncate_prompt_tokens": 3}
    assert server.ask(route, max_tokens=2, **fields).status_code == 200
    assert (seen[-1].params.bad_words, seen[-1].prompt_length) == (("no",), 3)
    assert set(seen[-1].token_ids.output) <= {7, 8}


def test_a_stop_string_in_the_reasoning(server, demo, caplog):
    fields = {
        "messages": [{"role": "user", "content": "What is 12*14?"}],
        "stop": ["*"],
        "temperature": 0,
    }
    assert not answer_of(server.ask(CHAT, **fields))
    assert "a stop string ended a reply while the model was thinking" in caplog.text
    assert answer_of(server.ask(MESSAGES, **fields, stop_in_reasoning=False)) == "168"


def test_a_continued_message_may_be_echoed(server):
    question = {"role": "user", "content": "What is 17*19? Answer in JSON."}
    fields = {
        "messages": [question, {"role": "assistant", "content": '{"answer": ', "prefix": True}]
    }
    assert answer_of(server.ask(CHAT, **fields, **DIRECT, echo=True)) == '{"answer": 323}'
    events = server.events(CHAT, **fields, **DIRECT, echo=True)
    assert "".join(e["choices"][0]["delta"].get("content", "") for e in events) == '{"answer": 323}'


def test_reasoning_may_be_left_out_of_a_chat(server):
    for fields in {"include_reasoning": False}, {"reasoning": {"exclude": True}}:
        (choice,) = server.ask(CHAT, temperature=0, **fields).json()["choices"]
        assert choice["message"] == {"role": "assistant", "content": "323"}


def calls_of(server, route, **fields):
    """The name and the arguments of the one call, whole and then streamed."""
    whole, events = server.ask(route, **fields).json(), server.events(route, **fields)
    if route == MESSAGES:
        pieces = [e["delta"].get("partial_json", "") for e in events if "delta" in e]
        return whole["content"][-1]["input"], json.loads("".join(pieces))
    if route == RESPONSES:
        pieces = [e["delta"] for e in events if e["type"].endswith("arguments.delta")]
        return json.loads(whole["output"][-1]["arguments"]), json.loads("".join(pieces))
    deltas = [call for e in events for call in e["choices"][0]["delta"].get("tool_calls", ())]
    (call,) = whole["choices"][0]["message"]["tool_calls"]
    streamed = "".join(delta["function"]["arguments"] for delta in deltas)
    return json.loads(call["function"]["arguments"]), json.loads(streamed)


HUGE = int("19" * 18 + "1")


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize(
    ("parameter", "value", "wanted"),
    [
        ("city", HUGE, {"city": HUGE}),
        ("arguments", {"city": "Rome"}, {"city": "Rome"}),
        ("input", '{"city": "Rome"}', {"city": "Rome"}),
        ("input", {"town": "Rome"}, {"input": {"town": "Rome"}}),
    ],
)
@pytest.mark.slow_if(route=[CHAT, RESPONSES], parameter="input")
def test_arguments_keep_their_digits_and_lose_a_wrapper(
    server, demo, monkeypatch, route, parameter, value, wanted
):
    script(demo, monkeypatch, markup("f", json.dumps(value), "false", parameter))
    tools = [{"name": "f", "parameters": CITY}]
    assert calls_of(server, route, tools=tools, max_tokens=400, **DIRECT) == (wanted, wanted)


def test_custom_tools_and_tool_search_make_the_round_trip(server, demo, seen, monkeypatch):
    code = 'print("é")\n'
    script(demo, monkeypatch, markup("exec", code, parameter="input"))
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "print.*"}}
    fields = {"tools": [{"type": "custom", "custom": {"name": "exec", "format": grammar}}]} | DIRECT
    reply = server.openai.chat.completions.create(model="demo", messages=PRODUCT, extra_body=fields)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "exec", code)
    deltas = [
        c
        for e in server.events(CHAT, **fields)
        for c in e["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert (deltas[0]["type"], "".join(d["custom"]["input"] for d in deltas)) == ("custom", code)
    server.ask(CHAT, messages=[*PRODUCT, reply.choices[0].message.to_dict()], **fields)
    assert all(
        text in prompt_of(demo, seen[-1])
        for text in ("print.*", markup("exec", code, parameter="input"))
    )

    events = server.events(RESPONSES, **fields)
    assert [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"] == [
        code
    ]
    assert events[-1]["response"]["output"][-1].items() >= {"name": "exec", "input": code}.items()

    script(demo, monkeypatch, markup("tool_search", "rain", parameter="query"))
    fields["tools"] = [{"type": "tool_search", "execution": "client"}]
    events = server.events(RESPONSES, **fields)
    assert [e["sequence_number"] for e in events] == list(range(len(events)))
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "rain"})
    found = {
        "type": "tool_search_output",
        "call_id": call["call_id"],
        "tools": [{"type": "function", "name": "f"}],
    }
    script(demo, monkeypatch, markup("f"))
    assert (
        server.ask(RESPONSES, input=[*PRODUCT, call, found], **fields).json()["output"][-1]["name"]
        == "f"
    )
    assert '</tool_result><｜System｜>\n\n### Updated Tool Schemas\n\n{"name": "f"' in prompt_of(
        demo, seen[-1]
    )


def test_allowed_tools_narrows_the_calls_but_not_the_prompt(server, demo, seen):
    fixed = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    tools = [{"name": "get_weather", "parameters": CITY}, {"name": "other", "parameters": fixed}]
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "other"}],
    }
    fields = {"input": "What is the weather in Paris?", "parallel_tool_calls": False} | DIRECT
    (call,) = server.ask(RESPONSES, tools=tools, tool_choice=choice, **fields).json()["output"]
    assert (call["name"], call["arguments"]) == ("other", '{"city": "Oslo"}')
    assert "get_weather" in prompt_of(demo, *seen)


def test_an_unenforceable_keyword_is_refused_only_if_strict(server):
    schema = {
        "type": "array",
        "items": {"enum": [1]},
        "uniqueItems": True,
        "minItems": 1,
        "maxItems": 1,
    }
    for strict in False, True:
        format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        reply = server.ask(CHAT, response_format=format, **DIRECT)
        assert (
            "uniqueItems" in reply.json()["error"]["message"]
            if strict
            else answer_of(reply) == "[1]"
        )


def test_truncation_drops_the_oldest_turns(server, demo, seen, monkeypatch):
    script(demo, monkeypatch, "")
    turns = [
        {"role": role, "content": f"{n}:" + " a" * 300}
        for n in range(20)
        for role in ("user", "assistant")
    ]
    fields = {"instructions": "Be brief.", "input": [*turns, *PRODUCT], "max_output_tokens": 100}
    assert server.ask(RESPONSES, **fields).json()["error"]["code"] == "context_length_exceeded"
    assert server.ask(RESPONSES, **fields, truncation="auto").status_code == 200
    assert "Be brief.<｜User｜>14: a" in prompt_of(demo, *seen)
    assert 4096 - 100 - 610 < seen[0].prompt_length <= 4096 - 100
    call = {"type": "function_call", "name": "f", "call_id": "a"}
    rounds = [call, {"type": "function_call_output", "call_id": "a", "output": " a" * 300}] * 30
    assert server.ask(RESPONSES, input=[*PRODUCT, *rounds], truncation="auto").status_code == 200
    assert "17*19" in prompt_of(demo, seen[-1])


def test_no_tokens_only_fills_the_prefix_cache(server):
    system = "The cat saw the door at noon. " * 30
    for route in CHAT, RESPONSES:
        assert server.ask(route, max_tokens=0).json()["usage"]["total_tokens"] == 20
    assert server.ask(MESSAGES, system=system, max_tokens=0).json()["usage"]["output_tokens"] == 0
    assert (
        server.ask(MESSAGES, system=system, max_tokens=1).json()["usage"]["cache_read_input_tokens"]
        > 128
    )


def test_errors_about_images_name_the_message(server):
    for url, cause in (URL[:60], "cannot .* image 1"), ("/etc/hostname", "only http"):
        messages = [*PRODUCT, {"role": "user", "content": [{"type": "image", "image": url}]}]
        message = server.ask(CHAT, messages=messages).json()["error"]["message"]
        assert "(in messages[1])" in message
        assert re.search(cause, message)
