"""The conversations that a recording holds. Each reaches a part of the model that others do not."""

import base64
import io
import json
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from flashjax.config import ModelConfig

_MARGIN = 1.25  # How far past a limit a prompt goes.
_WHO = "cat", "dog", "farmer", "teacher", "child", "baker", "doctor", "bird"
_DID = "saw", "found", "painted", "opened", "carried", "lost", "bought", "cleaned"
_WHAT = "door", "box", "window", "book", "basket", "boat", "letter", "table"
_WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


class Prompt(NamedTuple):
    name: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


def prompts_for(config: ModelConfig, tokenizer: Tokenizer) -> Iterator[Prompt]:
    yield Prompt("short", [_user("What is 17*19? Explain how to work it out.")])
    reaches = {"past the window": config.sliding_window}
    if ratios := [config.compress_ratios[layer] for layer in config.index_source_layer_ids]:
        reaches["past the top-k"] = config.index_topk * max(ratios)
    if (layer := config.candidate_source_layer_id) is not None:
        groups = config.candidate_topk_blocks * config.candidate_block_size
        reaches["past the candidate pool"] = groups * config.compress_ratios[layer]
    for name, reach in reaches.items():
        story = _story(tokenizer, int(reach * _MARGIN), seed=name)
        question = "What is the code word? Then repeat the first three sentences."
        yield Prompt(name, [_user(f"The code word is tiger. {story} {question}")])
    yield _with_tools()
    if config.vision:
        picture = {"type": "image_url", "image_url": {"url": _picture()}}
        question = "What colour is this? Describe each shape, and where it is."
        yield Prompt("with an image", [_user([picture, {"type": "text", "text": question}])])


def _user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _story(tokenizer: Tokenizer, tokens: int, seed: str) -> str:
    choice, sentences = random.Random(seed).choice, []
    while tokens > 0:
        sentences.append(f" The {choice(_WHO)} {choice(_DID)} the {choice(_WHAT)}.")
        tokens -= len(tokenizer.encode(sentences[-1], add_special_tokens=False).ids)
    return "".join(sentences).strip()


def _with_tools() -> Prompt:
    """The tool call is in the history, since servers leave its markup out of the logprobs."""
    function = {"name": _WEATHER["name"], "arguments": json.dumps({"city": "Paris"})}
    call = {"id": "call_0", "type": "function", "function": function}
    messages = [
        _user("What is the weather in Paris?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "sunny, 21°C"},
    ]
    return Prompt("with tools", messages, [{"type": "function", "function": _WEATHER}])


def _picture() -> str:
    """Draw an image that is not square or symmetric, so that swapped rows and columns show."""
    image, file = Image.new("RGB", (640, 480), "red"), io.BytesIO()
    draw = ImageDraw.Draw(image)
    draw.ellipse((40, 40, 200, 200), "blue")
    draw.rectangle((440, 320, 600, 440), "yellow")
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
