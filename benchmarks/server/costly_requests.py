"""Requests that are small to send and could be costly to serve, each at a scale of 1 or 10."""

import base64
import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
NEWLINE = 201  # The demo's token.
HI = [{"role": "user", "content": "Hi"}]


class Case(NamedTuple):
    route: str
    body: dict[str, Any]
    clients: int = 1
    patience: float = 600  # The clients leave after this many seconds.


def _chat(**fields: Any) -> Case:
    return Case(CHAT, {"messages": HI, "max_tokens": 4} | fields)


def _completion(**fields: Any) -> Case:
    return Case(COMPLETIONS, {"prompt": "Hi", "max_tokens": 4} | fields)


def _pictures(width: int, height: int, mode: str, count: int = 1) -> Case:
    Image.new(mode, (width, height)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}] * count
    return _chat(messages=[{"role": "user", "content": parts}])


def _past_call(arguments: str) -> Case:
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return _chat(messages=[*HI, {"role": "assistant", "tool_calls": [call]}])


def _newlines(count: int) -> Case:
    """The penalty cancels the bias after this many, and then comes a word."""
    bias = {NEWLINE: 2 * count}
    return _chat(thinking=False, max_tokens=count + 20, logit_bias=bias, frequency_penalty=2)


_PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_LETTERS = "abcdefgh"

# One client sends each of these in turn, while another's stream is timed.
FAULTS: dict[str, Callable[[int], Case]] = {
    "a million ids and a null": lambda x: _completion(prompt=[300] * 10**6 * x + [None]),
    "the regex a? 10,000 times": lambda x: _completion(guided_regex="a?" * 10_000 * x),
    "a PNG of 64,000,000 by 1": lambda x: _pictures(64_000_000, x, "1"),
    "a million ids, n=128": lambda x: _completion(prompt=[300] * 10**6 * x, n=128)._replace(
        patience=3
    ),
    "one schema, 2,000 prompts": lambda x: _completion(
        prompt=["Hi"] * 2000 * x, guided_json=_PERSON
    ),
    "prompt_logprobs=-1": lambda x: _completion(prompt=[300] * 1000 * x, prompt_logprobs=-1),
    "a reply of 12,000 newlines": lambda x: _newlines(12_000 * x),
    "64 long stop strings": lambda x: _completion(
        stop=["\n" * 997 + a + b for a in _LETTERS for b in _LETTERS],
        logit_bias={NEWLINE: 100},
        max_tokens=1500 * x,
        stream=True,
    ),
    "8 chats of 15 large images": lambda x: _pictures(8000, 8000, "1", 15 * x)._replace(
        clients=8, patience=2
    ),
    "10 times 16 prompts, n=128": lambda x: _completion(prompt=["Hi"] * 16, n=128)._replace(
        clients=10 * x
    ),
}

# At a scale of 1, each of these is just under 5 MB, or just under a limit.
OTHERS: dict[str, Callable[[int], Case]] = {
    "a PNG of 8,000 by 8,000": lambda x: _pictures(8000, 8000, "RGB", x),
    "empty lists": lambda x: _chat(metadata=[[]] * 1_600_000 * x),
    "short messages": lambda x: _chat(
        messages=[*HI, {"role": "assistant", "content": "a"}] * 29_000 * x
    ),
    "unknown fields": lambda x: _chat(**{f"{n:x}": 0 for n in range(490_000 * x)}),
    "logit_bias": lambda x: _chat(logit_bias={str(n): 1 for n in range(450_000 * x)}),
    "a tool with a long enum": lambda x: _chat(
        tools=[{"name": "f", "parameters": {"enum": [0] * 2_400_000 * x}}]
    ),
    "many tools": lambda x: _chat(tools=[{"name": f"f{n}"} for n in range(19_000 * x)]),
    "many calls": lambda x: _chat(
        messages=[{"role": "assistant", "tool_calls": [{"name": "f"}] * 29_000 * x}]
    ),
    "many parameters": lambda x: _past_call(
        json.dumps({f"{n:>70}": 0 for n in range(59_000 * x)} | {"\U0001f642": 0})
    ),
    "a namespace's description": lambda x: _chat(
        tools=[
            {
                "type": "namespace",
                "name": "n",
                "description": "word " * 20_000,
                "tools": [{"name": f"f{n}"} for n in range(19 * x)],
            }
        ]
    ),
    "a past call's long list": lambda x: _past_call('{"a": [' + "0," * 2_400_000 * x + "0]}"),
    "a text to tokenize": lambda x: Case(
        "/tokenize", {"prompt": "The cat saw it. " * 300_000 * x, "return_token_strs": True}
    ),
    "one word to tokenize": lambda x: Case("/tokenize", {"prompt": "the" * 1_600_000 * x}),
    "ids to detokenize": lambda x: Case("/detokenize", {"tokens": [468] * 1_200_000 * x}),
    "128 echoes with logprobs": lambda x: _completion(
        prompt=[300] * 290 * x, n=128, echo=True, logprobs=20
    ),
}
