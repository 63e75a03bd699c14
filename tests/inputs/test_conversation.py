"""The normalising step, judged by the prompt that comes of it."""

import base64
import json
import random
import re

import pytest
from conformance import TINY
from histories import PIXEL, PROTOCOLS, URL, Histories, tools_for

from flashjax import FlashjaxError
from flashjax.inputs.tokenizer import IMAGE_TOKEN, read_tokenizer

pytest.importorskip("deepseek_recipe")
import deepseek_recipe as recipe  # `pytest -m gpu` runs without it.

from flashjax.inputs.chat import ChatOptions, ChatTemplate
from flashjax.inputs.conversation import normalize
from flashjax.inputs.conversation.pairing import NO_RESULT
from flashjax.inputs.conversation.tools import MODEL_NAME

TOKENIZER = read_tokenizer(TINY / "tokenizer.json")
TEMPLATE = ChatTemplate(TOKENIZER, TOKENIZER.token_to_id(IMAGE_TOKEN))
HI, RUN = {"role": "user", "content": "Hi"}, [{"name": "run"}]
BILLING = "x-anthropic-billing-header: cc_version=9.9.9; cch=1a2b3;"
everywhere = pytest.mark.parametrize("protocol", PROTOCOLS)


def render(entries, tools=(), protocol="chat", system=None, **options):
    return TEMPLATE.compose(normalize(entries, tools, protocol, system), ChatOptions(**options))


def text_of(*arguments, **options):
    return TOKENIZER.decode(render(*arguments, **options).token_ids, skip_special_tokens=False)


def outline(entries, protocol="chat"):
    """The prompt after its tools, in short: `U:`, `A:`, `S:`, `[call arguments]` and `{result}`."""
    text = text_of(entries, RUN, protocol).split("tool calls.\n")[-1]
    for pattern, short in [
        (r'<｜DSML｜ invoke name="(.*?)">\n(.*?)\n</｜DSML｜ invoke>', r"[\1\2]"),
        (r'<｜DSML｜ parameter name="(.*?)" string="\w+">(.*?)</｜DSML｜ parameter>', r" \1=\2"),
        (r"<tool_result>(.*?)</tool_result>", r"{\1}"),
        (r"<｜Assistant｜><think>$|<think></think>|<｜end▁of▁sentence｜>|</?｜DSML｜ calls>", ""),
        (r"<｜([UAS])\w+｜>", r" \1:"),
    ]:
        text = re.sub(pattern, short, text, flags=re.S)
    return " ".join(text.replace(NO_RESULT, "none").split()).replace(": ", ":")


def calling(*ids, content=None, arguments="{}"):
    calls = [{"id": id, "function": {"name": "run", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def said(role, *parts):
    return {"role": role, "content": list(parts)}


@everywhere
def test_what_deepseeks_api_accepts_gets_the_same_token_ids(protocol):
    special = recipe.SpecialTokens(image=IMAGE_TOKEN)
    encoding = recipe.DeepseekV41Encoding().with_special_tokens(special)
    encoding = encoding.with_tokenizer(recipe.Tokenizer.from_file(str(TINY / "tokenizer.json")))
    requests = recipe.ChatCompletionRequest, recipe.MessagesRequest, recipe.ResponsesRequest
    request, rng = requests[PROTOCOLS.index(protocol)], random.Random(0)
    for _ in range(60):
        entries, thinking = Histories(rng, blanks=True).valid(protocol), rng.random() < 0.8
        tools = tools_for(protocol) if rng.random() < 0.7 or "later" in str(entries) else []
        body = {"model": MODEL_NAME, "messages": entries, "input": entries, "tools": tools}
        options = recipe.ConversionOptions(default_thinking_mode=thinking)
        theirs = (
            request(json.dumps(body)).convert(options.with_special_tokens(special)).conversation
        )
        ours = render(entries, tools, protocol, thinking=thinking)
        assert ours.token_ids == encoding.encode(theirs)


@everywhere
def test_every_text_of_a_damaged_history_reaches_the_prompt(protocol):
    rng = random.Random(1)
    for _ in range(100):
        entries = Histories(rng).damaged()
        prompt = render(entries, tools_for("messages"), protocol)
        text = TOKENIZER.decode(prompt.token_ids, skip_special_tokens=False)
        words = [sorted(re.findall(r"word\d+\.", each)) for each in (text, json.dumps(entries))]
        assert words[0] == words[1]
        assert len(prompt.images) == text.count(IMAGE_TOKEN) == json.dumps(entries).count(PIXEL)
        for turn in text.split("<｜Assistant｜>")[1:]:
            assert turn.count("<tool_result>") >= turn.count(' invoke name="')


@everywhere
def test_a_garbled_history_is_read_or_refused_by_its_place(protocol):
    rng, refusals = random.Random(2), []
    for _ in range(400):
        histories = Histories(rng)
        lists = histories.damaged(), tools_for(rng.choice(PROTOCOLS))
        entries, tools = (
            [e for e in map(histories.garbled, each) if type(e) is dict] for each in lists
        )
        try:
            conversation = normalize([HI, *entries], tools, protocol)
        except FlashjaxError as error:
            refusals.append(str(error))
        else:
            assert TEMPLATE.compose(conversation, ChatOptions()).token_ids
    assert 20 < len(refusals) < 380
    assert all(re.fullmatch(r"(messages|input|tools)\[\d+\]: .*", each) for each in refusals)


@pytest.mark.parametrize(
    ("entries", "wanted"),
    [
        ([calling("a"), HI, result("a", "1")], "A:[run] U:{1} Hi"),
        ([calling("a"), said("developer", "Hook"), result("a", "1")], "A:[run] U:{1} S:Hook"),
        ([calling("a"), said("assistant", "Wait"), result("a", "1")], "A:Wait [run] U:{1}"),
        (
            [calling("a"), calling("b"), result("b", "2"), result("a", "1")],
            "A:[run] [run] U:{1} {2}",
        ),
        ([calling("a", "b"), result("b", "2"), HI], "A:[run] [run] U:{none} {2} Hi"),
        ([calling("a")], "A:[run] U:{none}"),
        ([result("a", "1")], "{1}"),
        ([result("a", "1"), calling("a")], "A:[run] U:{1}"),
        ([calling("a"), result("a", "1"), result("a", "2")], "A:[run] U:{1} {2}"),
        ([calling("", None), result("", "1"), result(None, "2")], "A:[run] [run] U:{1} {2}"),
        ([calling(7, 7), result(7, "1"), result("7", "2")], "A:[run] [run] U:{1} {2}"),
        ([calling("a"), HI, calling("a"), result("a", "2")], "A:[run] U:{none} Hi A:[run] U:{2}"),
        (
            [calling("a"), HI, said("assistant", "Soon"), result("a", "1")],
            "A:[run] U:{none} Hi A:Soon U:{1}",
        ),
        (
            [calling("a"), result("a", [{"type": "file", "n": 1}])],
            'A:[run] U:{[{"type":"file", "n":1}]}',
        ),
        (
            [calling("a"), result("a", {"type": "text", "n": 1})],
            'A:[run] U:{{"type":"text", "n":1}}',
        ),
        (
            [calling("a"), result("a", [{"type": "input_image", "file_id": "f"}])],
            "A:[run] U:{[Unsupported content:input_image]}",
        ),
        (
            [
                calling("a", content=[{"type": "tool_use", "id": "a", "name": "run"}]),
                result("a", "1"),
            ],
            "A:[run] U:{1}",
        ),
        (
            [
                {
                    "role": "model",
                    "parts": [
                        {"type": "step-start"},
                        {"functionCall": {"name": "run", "args": {"a": 1}}},
                    ],
                },
                {"type": "ghost_snapshot"},
                said(
                    "user",
                    {"functionResponse": {"name": "run", "response": "1"}},
                    {"cachePoint": {}},
                ),
            ],
            "A:[run a=1] U:{1}",
        ),
        ([calling("a"), result("a", None)], "A:[run] U:{}"),
        ([calling("a"), result("a", [{"t": 1}, 2])], 'A:[run] U:{[{"t":1}, 2]}'),
        (
            [
                {"role": "assistant", "function_call": {"name": "run", "arguments": "{}"}},
                {"role": "function", "name": "run", "content": "1"},
            ],
            "A:[run] U:{1}",
        ),
        (
            [
                {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
                {"type": "web_search_call", "id": "w"},
                {"type": "local_shell_call_output", "call_id": "a", "output": "1"},
            ],
            'A:[local_shell command=["ls"]] U:{1}',
        ),
        (
            [
                said("assistant", {"type": "tool-call", "toolCallId": "a", "toolName": "run"}),
                said("tool", {"type": "tool-result", "toolCallId": "a", "result": "1"}),
            ],
            "A:[run] U:{1}",
        ),
        ([{"role": "assistant", "content": None, "refusal": "No."}, HI], "A:No. U:Hi"),
        (
            [said("assistant", {"type": "image_url", "image_url": URL}), HI],
            "A:[Unsupported Image] U:Hi",
        ),
    ],
)
def test_histories_as_agents_leave_them(entries, wanted):
    for protocol in PROTOCOLS:
        assert outline([HI, *entries], protocol) == f"U:Hi {wanted}"


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        *((blank, "") for blank in ("", " ", None, "null", "[]", {})),
        ('{"a": "x\\ud83c"}', " a=x\ufffd"),
        ({"a": "x"}, " a=x"),
        (json.dumps('{"a": 1}'), " a=1"),
        ('{"a": "two\nlines"}', " a=two lines"),
        (
            '{"a": [1919191919191919191919191919191919191]}',
            " a=[1919191919191919191919191919191919191]",
        ),
        ('{"a": 1e999}', ' arguments={"a":1e999}'),
        ('{"a": "cut', ' arguments={"a":"cut'),
    ],
)
def test_a_past_calls_arguments(arguments, wanted):
    entries = [HI, calling("a", arguments=arguments), result("a", "1")]
    assert outline(entries) == f"U:Hi A:[run{wanted}] U:{{1}}"


NOTES = base64.b64encode(b"Notes").decode()


@pytest.mark.parametrize(
    "part",
    [
        *({"type": kind, "text": "Notes"} for kind in ("text", "input_text", "output_text", None)),
        {"type": "document", "source": {"type": "text", "data": "Notes"}},
        {
            "type": "document",
            "source": {"type": "content", "content": [{"type": "text", "text": "Notes"}]},
        },
        {"type": "input_file", "file_data": f"data:text/plain;base64,{NOTES}"},
        {"type": "file", "file": {"file_data": f"data:text/csv;base64,{NOTES}"}},
        {"type": "file", "source_type": "base64", "mime_type": "text/plain", "data": NOTES},
        {"type": "resource", "resource": {"uri": "file:///notes", "text": "Notes"}},
        {"type": "search_result", "content": [{"type": "text", "text": "Notes"}]},
    ],
)
def test_a_part_that_is_text(part):
    assert outline([said("user", part)]) == "U:Notes"
    assert "Notes" in outline([HI, calling("a"), result("a", [part])])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": {"url": URL}},
        {"type": "image", "source": {"type": "url", "url": URL}},
        {"type": "image", "data": PIXEL, "mimeType": "image/png"},
        {"type": "file", "file": {"file_data": URL}},
    ],
)
def test_a_part_that_is_an_image(part):
    prompt = render([said("user", IMAGE_TOKEN, part)])
    ((data, where),) = prompt.images
    assert (data.endswith(f";base64,{PIXEL}"), where) == (True, "messages[0]")
    assert prompt.token_ids[-3] == 759  # The typed placeholder before it stays text.
    assert prompt.token_ids.count(759) == 1


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"},
}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (said("user", PDF), "'document'"),
        (said("user", {"type": "input_audio", "input_audio": {"data": "AAAA"}}), "'input_audio'"),
        (said("user", {"type": "input_image", "file_id": "f"}), "file_id"),
        ({"type": "item_reference", "id": "r"}, "item_reference"),
        ({"type": "compaction", "encrypted_content": "x"}, "compaction"),
        ({"role": "cat", "content": "x"}, "'cat'"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": 7}}]}, "name"),
    ],
)
def test_what_would_change_the_meaning_is_refused_by_name_and_index(entry, cause):
    with pytest.raises(FlashjaxError, match=rf"messages\[1\]: .*{cause}"):
        render([HI, entry])


LONG = {"name": "long", "description": "word " * 20_000, "defer_loading": True}


@pytest.mark.parametrize(
    ("entries", "tools", "limit"),
    [
        ([HI] * 60_001, [], "60,000 messages"),
        ([calling(*range(30_001))], [], "60,000 messages"),
        ([calling("a", arguments=dict.fromkeys(range(60_000)))], [], "60,000 messages"),
        ([HI], RUN * 20_001, "20,000 tool definitions"),
        ([HI], [LONG | {"type": "namespace", "tools": RUN * 50}], "4,000,000 characters"),
        (
            [result("a", [{"type": "tool_reference", "tool_name": "long"}] * 50)],
            [LONG],
            "4,000,000",
        ),
    ],
    ids=["messages", "calls", "parameters", "tools", "a namespace", "references"],
)
def test_a_small_request_cannot_make_a_huge_conversation(entries, tools, limit):
    with pytest.raises(FlashjaxError, match=f"over the limit of {limit}"):
        normalize(entries, tools, "messages")


def test_a_tool_that_returns_a_pdf_does_not_end_the_conversation():
    notice = "[Unsupported document type:application/pdf]"
    assert outline([HI, calling("a"), result("a", [PDF])]) == f"U:Hi A:[run] U:{{{notice}}}"


@everywhere
@pytest.mark.parametrize(
    "system",
    [
        f"{BILLING}\nBe brief.",
        f"\n{BILLING} Be brief.",
        "X-Anthropic-Billing-Header: any other value\nBe brief.",
        [{"type": "text", "text": f"{BILLING}\r\nBe brief."}],
        [{"type": "text", "text": BILLING}, {"type": "text", "text": "Be brief."}],
        [{"type": "text", "text": "Be brief."}, {"type": "text", "text": BILLING}],
    ],
)
def test_only_the_billing_line_is_removed(protocol, system):
    wanted = text_of([HI], system="Be brief.")
    assert text_of([HI], (), protocol, system) == wanted
    assert text_of([{"role": "system", "content": system}, HI], (), protocol) == wanted
    assert BILLING in text_of([{"role": "user", "content": BILLING}], (), protocol)


CITY = {"properties": {"city": {"type": "string"}}}


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        (CITY, CITY),
        (json.dumps(CITY), CITY),
        ({}, {"properties": {}}),
        ({"type": ["object", "null"], **CITY, "required": None}, CITY),
        ({"anyOf": [CITY]}, {"anyOf": [CITY]}),
        ({"$ref": "#/$defs/a", "$defs": {"a": CITY}}, {"$ref": "#/$defs/a", "$defs": {"a": CITY}}),
        (
            {"properties": {"required": {"format": None, "default": None, "maximum": 10**30}}},
            {"properties": {"required": {"default": None, "maximum": 10**30}}},
        ),
    ],
)
def test_tool_schemas_as_generators_write_them(schema, shown):
    function = {"name": "fs.read/all", "description": None, "parameters": schema}
    wanted = {"name": "fs.read/all", "description": "", "parameters": {"type": "object"} | shown}
    tools = [
        {"type": "function", "function": function},
        {"name": "fs.read/all", "input_schema": schema},
    ]
    assert text_of([HI], tools).count("fs.read") == 1
    assert json.dumps(wanted) in text_of([HI], tools)


def test_tools_that_are_hosted_deferred_predefined_or_added_later():
    later = {"name": "later", "input_schema": CITY, "defer_loading": True}
    assert "later" not in text_of([HI], [*RUN, later], "messages")
    search = {"type": "tool_search_tool_regex_20251119", "name": "find"}
    text = text_of(
        [HI], [*RUN, later, search, {"type": "bash_20250124", "name": "bash"}], "messages"
    )
    assert re.findall(r'{"name": "(\w+)"', text) == ["run", "later", "bash"]

    added = {"type": "additional_tools", "role": "developer", "tools": RUN}
    assert text_of([added, HI], (), "responses") == text_of([HI], RUN)
    assert text_of([{"role": "system", "tools": RUN}, HI], [{"googleSearch": {}}]) == text_of(
        [HI], RUN
    )
    assert re.search(
        r'Hi<｜System｜>\s+### Updated Tool Schemas\s+{"name": "run"', text_of([HI, added])
    )
    twice = text_of([HI], [*RUN, {"name": "run", "description": "Another."}])
    assert twice.count('{"name": "run"') == 2
    with pytest.raises(FlashjaxError, match=r"tools\[1\]: a tool's name"):
        render([HI], [*RUN, {"name": 'a"b'}])


@pytest.mark.parametrize(
    ("content", "ending", "in_reasoning"),
    [
        ("<think>Half", ["<think>", "Half"], True),
        ("<think>", ["<think>"], True),
        ("<think>All</think>", ["<think>", "All", "</think>"], False),
        ("\n<think>All</think>So <think>", ["<think>", "All", "</think>", "So <think>"], False),
    ],
)
@pytest.mark.parametrize("thinking", [False, True])
def test_a_continued_message_that_opens_with_think(content, ending, in_reasoning, thinking):
    last = {"role": "assistant", "content": content}
    prompt = render([HI, last, HI, last | {"wo_eos": True}], thinking=thinking)
    wanted = [
        i
        for text in ending
        for i in (TEMPLATE._plain if "S" in text else TOKENIZER).encode(text).ids
    ]
    assert prompt.token_ids[-len(wanted) - 1 :] == [
        TOKENIZER.token_to_id("<｜Assistant｜>"),
        *wanted,
    ]
    assert prompt.starts_in_reasoning == in_reasoning
    assert prompt.token_ids.count(TOKENIZER.token_to_id("<think>")) == 1  # The earlier one is text.


def test_past_reasoning_is_kept_on_request_as_it_is_with_tools():
    entries = [HI, {"role": "assistant", "content": "Hello", "reasoning": "Hm."}, HI]
    kept, with_tools = render(entries, keeps_reasoning=True), render(entries, RUN)
    start = kept.token_ids.index(TOKENIZER.token_to_id("<｜User｜>"))
    assert kept.token_ids[start:] == with_tools.token_ids[start - len(kept.token_ids) :]
    assert "Hm." in TOKENIZER.decode(kept.token_ids)
    assert "Hm." not in text_of(entries)
