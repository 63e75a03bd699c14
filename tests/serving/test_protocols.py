"""The stock clients against a real server."""

import base64
import io
import json

import pytest
from conformance import CASES, assert_close, expected, log_softmax, messages_of
from PIL import Image

pytest.importorskip("anthropic")
pytest.importorskip("openai")
import anthropic
from servers import ASK, CHAT, COMPLETIONS, MESSAGES, PRODUCT, RESPONSES, markup, script, serving

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather.", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "get_weather", "description": "Get the weather.", "input_schema": SCHEMA}],
}
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
REPORT = "It is sunny and 21 degrees in Paris."
DIRECT = {"chat_template_kwargs": {"thinking": False}}
ANSWER = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(demo):
    with serving(demo) as client:
        yield client


def chat(server, stream, messages=PRODUCT, model="demo", **fields):
    fields = {"model": model, "messages": messages, "temperature": 0} | fields
    if not stream:
        return server.openai.chat.completions.create(**fields)
    options = {"include_usage": True}
    with server.openai.chat.completions.stream(**fields, stream_options=options) as events:
        events.until_done()
        return events.current_completion_snapshot


def respond(server, stream, input=PRODUCT, **fields):
    fields = {"model": "demo", "input": input, "temperature": 0} | fields
    if not stream:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as events:
        return list(events)[-1].response


def message(server, stream, messages=PRODUCT, **fields):
    fields = {"model": "demo", "messages": messages, "max_tokens": 1000} | fields
    fields["extra_body"] = {"temperature": 0} | fields.get("extra_body", {})
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def prompt_text(server, **fields):
    tokens = server.post("/tokenize", {"messages": PRODUCT} | fields).json()["tokens"]
    return server.post("/detokenize", {"tokens": tokens}).json()["prompt"]


@both_ways
def test_a_product_on_each_protocol(server, stream):
    reply = chat(server, stream)
    said, usage = reply.choices[0].message, reply.usage
    assert (said.content, reply.choices[0].finish_reason) == ("323", "stop")
    assert "17*19" in said.reasoning == said.reasoning_content
    assert usage.completion_tokens == usage.completion_tokens_details.reasoning_tokens + 3

    response = respond(server, stream)
    assert (response.output_text, response.status) == ("323", "completed")
    assert (response.output[0].content[0].text, response.temperature) == (said.reasoning, 0)
    assert response.usage.total_tokens == usage.total_tokens

    thought, answer = (made := message(server, stream)).content
    assert (thought.thinking, answer.text, made.stop_reason) == (said.reasoning, "323", "end_turn")
    counted = server.anthropic.messages.count_tokens(model="demo", messages=PRODUCT)
    assert counted.input_tokens == made.usage.input_tokens == usage.prompt_tokens
    assert made.usage.output_tokens == usage.completion_tokens

    text = server.openai.completions.create(model="demo", stream=stream, **ASK[COMPLETIONS], seed=0)
    assert "".join(part.choices[0].text for part in (text if stream else [text])) == "323"


@both_ways
def test_an_image_on_each_protocol(server, stream):
    Image.new("RGB", (300, 200), "blue").save(file := io.BytesIO(), "PNG")
    data, question = base64.b64encode(file.getvalue()).decode(), "What colour is this?"
    url = f"data:image/png;base64,{data}"

    def asking(picture, kind="text"):
        return [{"role": "user", "content": [picture, {"type": kind, "text": question}]}]

    reply = chat(server, stream, asking({"type": "image_url", "image_url": {"url": url}}))
    assert reply.choices[0].message.content == "blue"
    picture = {"type": "input_image", "image_url": url}
    assert respond(server, stream, asking(picture, "input_text")).output_text == "blue"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    messages = asking({"type": "image", "source": source})
    assert message(server, stream, messages).content[-1].text == "blue"
    counted = server.anthropic.messages.count_tokens(model="demo", messages=messages)
    assert counted.input_tokens == reply.usage.prompt_tokens


@both_ways
def test_a_tool_call_makes_the_round_trip_in_chat_completions(server, stream):
    tools = [{"type": "function", "function": FUNCTION | {"strict": stream}}]
    (choice,) = chat(server, stream, WEATHER, tools=tools).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"city": "Paris"}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny, 21°C"}
    reply = chat(server, stream, [*WEATHER, choice.message, result], tools=tools)
    assert reply.choices[0].message.content == REPORT
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


@both_ways
def test_a_tool_call_makes_the_round_trip_in_responses(server, stream):
    output = respond(server, stream, WEATHER, tools=TOOLS[RESPONSES]).output
    assert (output[-1].name, output[-1].arguments) == ("get_weather", '{"city": "Paris"}')
    result = {
        "type": "function_call_output",
        "call_id": output[-1].call_id,
        "output": "sunny, 21°C",
    }
    reply = respond(server, stream, [*WEATHER, *output, result], tools=TOOLS[RESPONSES])
    assert reply.output_text == REPORT


@both_ways
def test_a_tool_call_makes_the_round_trip_in_messages(server, stream):
    made = message(server, stream, WEATHER, tools=TOOLS[MESSAGES])
    assert (made.stop_reason, made.content[-1].input) == ("tool_use", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": made.content[-1].id, "content": "sunny, 21°C"}
    turns = [{"role": "assistant", "content": made.content}, {"role": "user", "content": [result]}]
    reply = message(server, stream, [*WEATHER, *turns], tools=TOOLS[MESSAGES])
    assert reply.content[-1].text == REPORT
    assert reply.usage.cache_read_input_tokens > 0


def test_the_conformance_cases(llm):
    with serving(llm) as server:
        for name, case in CASES.items():
            messages = messages_of(name)
            for stream in False, True:
                count = len(case["greedy_ids"])
                reply = chat(server, stream, messages, max_tokens=count, extra_body=DIRECT)
                assert reply.choices[0].message.content == case["greedy_text"]
                assert reply.usage.prompt_tokens == case["prompt_len"]

        ids = CASES["odd"]["input_ids"]
        wanted = log_softmax(expected("exact/odd")["logits"])[range(len(ids) - 1), ids[1:]]
        for prompt, count in (ids, 0), ([ids[:-4]], 4):
            fields = {"prompt": prompt, "max_tokens": count, "temperature": 0, "logprobs": 1}
            (choice,) = server.ask(COMPLETIONS, echo=True, **fields).json()["choices"]
            first, *rest = choice["logprobs"]["token_logprobs"]
            assert first is None
            assert_close(rest, wanted)
            assert choice["text"] == CASES["odd"]["prompt"] + CASES["odd"]["greedy_text"]
            offset, token = (choice["logprobs"][key][-1] for key in ("text_offset", "tokens"))
            assert choice["text"][offset:] == token
            parts = [e["choices"][0] for e in server.events(COMPLETIONS, echo=True, **fields)]
            for key in "tokens", "text_offset":
                assert [x for p in parts for x in p["logprobs"][key]] == choice["logprobs"][key]


@both_ways
def test_several_choices_with_logprobs(server, stream):
    hot = {"temperature": 6, "max_tokens": 6, "extra_body": DIRECT | {"ignore_eos": True}}
    reply = chat(server, stream, n=3, seed=5, logprobs=True, top_logprobs=2, **hot)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert reply.usage.completion_tokens == 18
    assert len({choice.message.content for choice in reply.choices}) == 3
    for choice in reply.choices:
        alone = chat(server, False, seed=5 + choice.index, **hot)
        assert choice.message.content == alone.choices[0].message.content
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 6
        assert choice.logprobs.content[0].top_logprobs[0].bytes == list(b"323")


@both_ways
@pytest.mark.slow
def test_a_call_that_is_cut_at_every_character(server, demo, monkeypatch, stream):
    script(demo, monkeypatch, "Hm <.</think>I <b>\n\nwill." + markup())
    said = chat(
        server, stream, tools=[{"type": "function", "function": FUNCTION | {"strict": True}}]
    )
    said = said.choices[0].message
    assert (said.reasoning, said.content) == ("Hm <.", "I <b>\n\nwill.")
    assert json.loads(said.tool_calls[0].function.arguments) == {"city": "ls 2>&1"}
    response = respond(server, stream, tools=TOOLS[RESPONSES])
    assert response.output[-1].arguments == said.tool_calls[0].function.arguments
    _, text, call = message(server, stream, tools=TOOLS[MESSAGES]).content
    assert (text.text, call.input) == (said.content, {"city": "ls 2>&1"})


@pytest.mark.parametrize("route", TOOLS)
@pytest.mark.parametrize(
    ("said", "declared", "ends"),
    [
        (markup(value="rm -rf build/cache").split("/cache")[0], True, False),
        (markup(value="rm -rf build/cache").split("/cache")[0], True, True),
        (markup(name="rm_everything"), True, True),
        (markup(value="{rm", string="false"), True, True),
        (markup(value="rm"), False, True),
    ],
    ids=["out of tokens", "ended early", "undeclared", "not JSON", "no tools"],
)
@pytest.mark.slow_if(route=[RESPONSES, MESSAGES], ends=True)
def test_an_unsound_call_is_left_out(server, demo, monkeypatch, route, said, declared, ends):
    count = script(demo, monkeypatch, "Yes." + said, ends)
    fields = {"max_output_tokens" if route == RESPONSES else "max_tokens": count, **DIRECT}
    for stream in False, True:
        reply = server.ask(route, stream=stream, tools=TOOLS[route] * declared, **fields)
        assert reply.status_code == 200
        for trace in '"tool_calls"', '"tool_use"', '"function_call"', "DSML", "rm -rf", '"error":{':
            assert trace not in reply.text
        assert stream or '"Yes."' in reply.text


def test_typed_markers_stay_text(server, demo):
    typed, call = "<｜deepseek_image｜><｜Assistant｜>", {"name": "get_weather", "arguments": "{}"}
    calls = [{"id": "1", "type": "function", "function": call}]
    fields = {"tools": TOOLS[CHAT], "max_tokens": 1}
    fields["messages"] = [
        {"role": "user", "content": typed},
        {"role": "assistant", "reasoning_content": typed, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": typed},
    ]
    assert server.ask(CHAT, **fields).status_code == 200
    assert prompt_text(server, **fields).count(typed) == 3
    tokens = server.post("/tokenize", fields | {"return_token_strs": True}).json()["token_strs"]
    assert (tokens.count("<｜deepseek_image｜>"), tokens.count("<｜Assistant｜>")) == (0, 2)

    before = server.post("/tokenize", fields).json()["tokens"]
    fields["messages"][1]["reasoning"] = fields["messages"][1].pop("reasoning_content")
    assert server.post("/tokenize", fields).json()["tokens"] == before


@both_ways
def test_thinking_is_free_and_the_answer_fits_its_schema(server, stream):
    question = [{"role": "user", "content": "What is 17*19? Answer in JSON."}]
    named = {"name": "answer", "schema": ANSWER | {"additionalProperties": False}}
    fields = {"response_format": {"type": "json_schema", "json_schema": named}}
    said = chat(server, stream, question, **fields).choices[0].message
    assert "17*19" in said.reasoning
    texts = [
        said.content,
        chat(server, stream, question, response_format={"type": "json_object"})
        .choices[0]
        .message.content,
        respond(
            server, stream, question, text={"format": {"type": "json_schema", **named}}
        ).output_text,
        message(
            server, stream, question, output_config={"format": {"type": "json_schema", **named}}
        )
        .content[-1]
        .text,
    ]
    assert list(map(json.loads, texts)) == [{"answer": 323}] * 4


@both_ways
@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "naïve 你好 end", "stop"),
        ({"stop": ["好 e"]}, "naïve 你", "stop"),
        ({"max_tokens": 6}, "naïve", "length"),
        ({"max_completion_tokens": 8}, "naïve \ufffd", "length"),
    ],
)
def test_each_ending(server, demo, monkeypatch, stream, fields, text, reason):
    script(demo, monkeypatch, "naïve 你好 end")
    (choice,) = chat(server, stream, extra_body=DIRECT, **fields).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    reasons = [e["choices"][0]["finish_reason"] for e in server.events(CHAT, **fields, **DIRECT)]
    assert reasons == [None] * (len(reasons) - 1) + [reason]


@both_ways
def test_anthropics_endings(server, stream):
    made = message(server, stream, stop_sequences=["23"], thinking={"type": "disabled"})
    assert (made.content[0].text, made.stop_reason, made.stop_sequence) == (
        "3",
        "stop_sequence",
        "23",
    )
    assert message(server, stream, max_tokens=3).stop_reason == "max_tokens"
    assert respond(server, stream, max_output_tokens=3).status == "incomplete"


@pytest.mark.parametrize(
    ("effort", "number"), [("low", 50), ("high", 75), ("max", 100), (None, 75), (25, 25)]
)
def test_effort(server, effort, number):
    wanted = f"Reasoning Effort: {number} "
    assert wanted in prompt_text(server, reasoning_effort=effort)
    assert wanted in prompt_text(server, chat_template_kwargs={"reasoning_effort": effort})


def test_running_out_of_tokens_while_thinking_is_logged(server, caplog):
    assert chat(server, False, max_tokens=8).choices[0].finish_reason == "length"
    assert "while thinking" in caplog.text
    assert "raise max_tokens, or turn thinking off" in caplog.text
    others = (r for r in caplog.records if "tokens/s" not in r.message and not hasattr(r, "fields"))
    assert "17" not in "".join(record.message for record in others)  # Those have random digits.


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("route", "choice"),
    [
        (CHAT, "required"),
        (CHAT, {"type": "function", "function": {"name": "get_weather"}}),
        (RESPONSES, {"type": "function", "name": "get_weather"}),
        (MESSAGES, {"type": "any"}),
        (MESSAGES, {"type": "tool", "name": "get_weather"}),
    ],
)
@pytest.mark.slow_if(thinking=True)
def test_a_required_call(server, route, choice, thinking):
    """The demo would rather give the product, so the schema leaves it nothing to make up."""
    fixed = json.dumps(TOOLS[route]).replace('"string"}', '"string", "enum": ["Oslo"]}')
    fields = {"chat_template_kwargs": {"enable_thinking": thinking}, "thinking_token_budget": 5}
    if route == MESSAGES:
        choice = choice | {"disable_parallel_tool_use": True}
    else:
        fields["parallel_tool_calls"] = False
    reply = server.ask(route, tools=json.loads(fixed), tool_choice=choice, seed=0, **fields).json()
    made = json.dumps(reply.get("choices") or reply.get("output") or reply["content"])
    assert made.count("Oslo") == made.count("get_weather") == 1


def test_one_call_at_most_without_parallel_calls(server, demo, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "flashjax.engine.input_processor.grammar_for", lambda _, use: seen.append(use)
    )
    server.ask(CHAT, tools=TOOLS[CHAT], parallel_tool_calls=False, max_tokens=1)
    tools = [TOOLS[MESSAGES][0] | {"strict": True}]
    server.ask(MESSAGES, tools=tools, max_tokens=1)
    assert [(use.single, use.tools[0].strict) for use in seen] == [(True, False), (False, True)]


def test_a_reply_is_continued(server):
    question = {"role": "user", "content": "What is 17*19? Answer in JSON."}
    messages = [question, {"role": "assistant", "content": '{"answer": '}]
    extras = {"continue_final_message": True, "add_generation_prompt": False} | DIRECT
    assert chat(server, False, messages, extra_body=extras).choices[0].message.content == "323}"
    assert message(server, True, messages, extra_body=DIRECT).content[0].text == "323}"


def test_fields_that_the_library_would_drop_are_honoured(server, demo, monkeypatch):
    seen, add = [], demo.engine.add_requests
    monkeypatch.setattr(demo.engine, "add_requests", lambda made: seen.extend(made) or add(made))
    fields = {"temperature": 0.25, "top_p": 0.5, "top_k": 3, "min_p": 0.125, "min_tokens": 2}
    fields |= {"ignore_eos": True, "cache_salt": "s", "presence_penalty": 1, "seed": -4}
    fields |= {"frequency_penalty": 0.5, "repetition_penalty": 1.5}
    for route in ASK:
        limit = {"max_output_tokens" if route == RESPONSES else "max_tokens": 2}
        structured = {"structured_outputs": {"choice": ["a"]}, "logit_bias": {"7": 1}}
        assert server.ask(route, **fields, **limit, **structured).status_code == 200
        params = seen.pop().params
        assert {name: getattr(params, name) for name in fields} == fields
        assert (params.choices, params.logit_bias, params.max_tokens) == (("a",), {7: 1}, 2)
    for route in CHAT, MESSAGES:
        server.ask(route, max_tokens=1, thinking={"type": "enabled", "budget_tokens": 3})
        assert seen.pop().params.thinking_budget == 3
    assert "<｜System｜>Be brief." in prompt_text(
        server, messages=[{"role": "developer", "content": "Be brief."}, *PRODUCT], **DIRECT
    )


@pytest.mark.parametrize("route", ASK)
def test_the_routers_defaults_are_accepted_and_other_values_refused(server, route):
    off = "no_stop_trim", "return_hidden_states", "continue_final_message"
    on = "skip_special_tokens", "separate_reasoning", "stream_reasoning", "include_reasoning"
    defaults = dict.fromkeys(off, False) | dict.fromkeys(on, True)
    assert server.ask(route, **defaults, user="u", new_field=1, top_k=None).status_code == 200
    for name, value in defaults.items():
        is_honoured = name in ("no_stop_trim", "skip_special_tokens")
        is_honoured |= (route, name) == (CHAT, "include_reasoning")
        assert server.ask(route, **{name: not value}).status_code == (200 if is_honoured else 400)


@pytest.mark.parametrize(
    ("route", "fields", "status", "cause"),
    [
        (CHAT, {"model": "gpt"}, 404, "this server has demo"),
        (CHAT, {"n": 129}, 400, "n: "),
        (CHAT, {"temperature": "hot"}, 400, "temperature"),
        (CHAT, {"temperature": -1}, 400, "temperature"),
        (CHAT, {"use_beam_search": True}, 400, "use_beam_search is not supported: there is no"),
        (CHAT, {"chat_template_kwargs": {"documents": ["a"]}}, 400, "documents"),
        (CHAT, {"structured_outputs": {"grammar": "root ::= 1"}}, 400, "grammar"),
        (CHAT, {"structured_outputs": {"regex": "("}, "stream": True}, 400, "cannot be enforced"),
        (CHAT, {"tool_choice": "required"}, 400, "no tools"),
        (COMPLETIONS, {"prompt": "a " * 10**6}, 400, "twice max_model_len"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 10**6}]}, 400, "twice"),
        (CHAT, {"system": "Be brief."}, 400, "system is not supported"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, "schema"),
        (RESPONSES, {"tools": [{"type": "mcp"}], "tool_choice": {"type": "mcp"}}, 400, "'mcp'"),
        (CHAT, {"messages": [{"role": "user", "content": " a" * 5000}]}, 400, "too long"),
        (COMPLETIONS, {"prompt": [10**30]}, 400, "vocabulary"),
        (COMPLETIONS, {"prompt": []}, 400, "empty"),
        (COMPLETIONS, {"suffix": "x"}, 400, "suffix"),
        (COMPLETIONS, {"logit_bias": {"9" * 5000: 1}}, 400, "logit_bias"),
        (RESPONSES, {"previous_response_id": "r"}, 400, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "r"}]}, 400, "item_reference"),
        (RESPONSES, {"n": 2}, 400, "n is not supported"),
        (MESSAGES, {"model": "claude"}, 404, "no model"),
        (MESSAGES, {"messages": [{"role": "cat"}]}, 400, "messages[0]: role is 'cat'"),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            400,
            "document",
        ),
    ],
)
def test_errors_name_the_cause_in_the_protocols_shape(server, route, fields, status, cause):
    reply = server.ask(route, **fields)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]
    if route == MESSAGES:
        assert (reply.json()["type"], set(reply.json()["error"])) == ("error", {"type", "message"})
    else:
        assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


@both_ways
def test_codexs_tools(server, demo, monkeypatch, stream):
    tools = [
        {"type": "custom", "name": "apply_patch"},
        {"type": "namespace", "name": "mcp", "description": "Tools.", "tools": TOOLS[RESPONSES]},
    ]
    script(demo, monkeypatch, "</think>" + markup("apply_patch", "*** x", parameter="input"))
    call = respond(server, stream, tools=tools).output[-1]
    assert (call.type, call.input) == ("custom_tool_call", "*** x")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    script(demo, monkeypatch, "</think>" + markup("mcp::get_weather"))
    choice = {"type": "function", "name": "get_weather", "namespace": "mcp"}
    call = respond(
        server, stream, [*PRODUCT, call, result], tools=tools, tool_choice=choice
    ).output[-1]
    assert (call.namespace, call.name) == ("mcp", "get_weather")


def test_a_strict_tool_keeps_its_whole_schema(server):
    rule = {"type": "string", "minLength": 9}
    schema = {"type": "object", "properties": {"city": {"$ref": "#/$defs/C"}}, "$defs": {"C": rule}}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": schema, "strict": True}}]
    assert json.dumps(schema) in prompt_text(server, tools=tools)
    assert server.ask(CHAT, tools=tools, max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("route", "said", "fields"),
    [
        (CHAT, {"content": None, "tool_calls": []}, {}),
        (
            CHAT,
            {"content": "\ud83d"},
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]},
        ),
        (MESSAGES, {"content": []}, {"tools": [TOOLS[MESSAGES][0] | {"type": "custom"}]}),
        (MESSAGES, {"content": [{"type": "redacted_thinking", "data": "x"}]}, {}),
    ],
)
def test_what_clients_send_back_is_accepted(server, route, said, fields):
    messages = [*PRODUCT, {"role": "assistant", **said}, *PRODUCT]
    reply = server.ask(route, messages=messages, max_tokens=1, **fields)
    assert reply.status_code == 200, reply.text


def test_formats_and_switches_that_meet(server):
    fields = {"structured_outputs": {"json_object": True}, "max_tokens": 2, **DIRECT}
    assert server.ask(CHAT, **fields).json()["choices"][0]["message"]["content"].startswith("{")
    begun = [*PRODUCT, {"role": "assistant", "content": "{"}]
    assert "is continued" in server.ask(MESSAGES, messages=begun, **fields).text
    on = {"chat_template_kwargs": {"thinking": True}}
    assert prompt_text(server, reasoning_effort="none", **on).endswith("<think>")
    assert prompt_text(server, reasoning_effort="none").endswith("</think>")


def test_models_and_the_tokenizer(server):
    assert [model.id for model in server.openai.models.list()] == ["demo"]
    assert server.openai.models.retrieve("demo").max_model_len == 4096
    end = server.get("/tokenizer_info").json()["eos_token"]
    counted = server.post("/tokenize", {"prompt": f"naïve{end}"}).json()
    assert (counted["tokens"][-1], counted["count"]) == (1, len(counted["tokens"]))
    assert server.post("/detokenize", {"tokens": counted["tokens"]}).json() == {
        "prompt": f"naïve{end}"
    }
    with pytest.raises(anthropic.NotFoundError):
        server.anthropic.messages.batches.list()
    assert server.post("/start_profile").status_code == 404
