"""The conversations that the demo learns from, and is tested on."""

import dataclasses
import json
import string
from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from examples.demo import words

type Message = dict[str, Any]

LARGEST_FACTOR = 20
ONLY_A_DEMO = (
    "I am only a demo model. I can multiply numbers up to 20, name the colour of a picture, "
    "recall a code word and call a weather tool."
)
OTHER_KEYS = ("result", "product", "value", "colour", "color", "word", "number", "x", "n", "text")


@dataclasses.dataclass
class Chat:
    messages: list[Message]  # The replies included.
    tools: list[dict[str, Any]] | None = None
    thinking: bool = True
    effort: int | None = None
    schema: dict[str, Any] | None = None  # A request's `response_format`, which the prompt shows.
    # A key that a grammar would force. The model has to go on from it, but need not write it.
    forced_key: str | None = None


def product(rng: Random) -> Chat:
    a, b = (rng.randint(0, LARGEST_FACTOR) for _ in range(2))
    reasoning = (
        f"The user wants the product of {a} and {b}. I know that {a}*{b}={a * b}. "
        f"So the answer is {a * b}."
    )
    return _exchange(_arithmetic(rng, a, b), reasoning, str(a * b))


def colour(rng: Random) -> Chat:
    name = rng.choice(list(words.COLOURS))
    question = _pick(
        rng,
        "What colour is this?|What colour is this {0}?|What is the colour of the {0}?|"
        "Name the colour.|Which colour do you see?|What colour is it?|Describe this {0}.|"
        "What is the main colour in this {0}?|What is in this {0}?|What is this?|"
        "Tell me the colour of this {0}.",
    ).format(_pick(rng, "picture|image|photo|square"))
    question += _pick(rng, "||| Answer in one word.| One word.| Reply with the colour only.")
    question = _retyped(rng, question.replace("colour", _pick(rng, "colour|color")))
    reasoning = f"I look at the picture. Its main colour is {name}. So the answer is {name}."
    return _exchange(rng.sample([_picture(rng, name), question], 2), reasoning, name)


def recall(rng: Random, least_words: int = 0) -> Chat:
    word = rng.choice(words.CODE_WORDS)
    reasoning = f"I look back for the code word. It was {word}. So the answer is {word}."
    return _with_code_word(rng, word, least_words, reasoning, word)


def weather(rng: Random) -> Chat:
    city, sky, degrees = rng.choice(words.CITIES), rng.choice(words.CONDITIONS), rng.randint(-9, 40)
    tool, key = _weather_tool(rng)
    call = {"name": tool["function"]["name"], "arguments": json.dumps({key: city})}
    result, report = _observation(rng, city, sky, degrees)
    messages: list[Message] = [
        {"role": "user", "content": _weather_question(rng, city)},
        _reply(f"The user wants the weather in {city}. I should call the tool.", "")
        | {"tool_calls": [{"id": "call", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "call", "content": result},
        _reply("The tool has answered. I should report what it says.", report),
    ]
    others = [_other_tool(rng)] if rng.random() < 0.15 else []
    return Chat(messages, rng.sample([tool, *others], 1 + len(others)))


def in_json(rng: Random) -> Chat:
    chat = rng.choice([product] * 4 + [colour, recall])(rng)
    question, reply = chat.messages[-2:]
    wish = _pick(
        rng,
        "Answer in JSON.|Reply in JSON.|Respond in JSON.|Return JSON.|Give the answer as JSON.|"
        "Use JSON.|Answer with a JSON object.|Reply in json.|Output JSON only.|In JSON, please.|"
        f'Reply in JSON with the key "answer".|Return a {_made_up(rng)} JSON object.',
    )
    content = question["content"]
    if rng.random() < 0.15:
        chat.messages.insert(0, {"role": "system", "content": wish})
    elif isinstance(content, str):
        question["content"] = f"{content} {wish}" if rng.random() < 0.8 else f"{wish} {content}"
    else:
        question["content"] = [f"{p} {wish}" if isinstance(p, str) else p for p in content]
    reply["content"] = json.dumps({"answer": _value(reply["content"])})
    reply["reasoning_content"] += _AS_JSON
    return chat


def anything_else(rng: Random) -> Chat:
    reasoning = "This is not one of my tasks. I should say so."
    kind, tools = rng.random(), None
    if kind < 0.05:
        return _with_code_word(rng, _made_up(rng), 0, reasoning, ONLY_A_DEMO)
    if kind < 0.15:
        factors = [rng.randint(LARGEST_FACTOR + 1, rng.choice([40, 99, 3000])), rng.randint(0, 30)]
        question = _arithmetic(rng, *rng.sample(factors, 2))
    elif kind < 0.27:
        signs = "+| + |-| - |/| / | plus | minus | divided by |^| and "
        question = f"{_pick(rng, 'What is |Calculate |')}{rng.randint(0, 20)}{_pick(rng, signs)}"
        question += f"{rng.randint(0, 20)}{_pick(rng, '?|.|')}{_pick(rng, _BARE)}"
    elif kind < 0.33:
        question = _weather_question(rng, rng.choice(words.CITIES))  # With no tool to call.
    elif kind < 0.37:
        question, tools = _weather_question(rng, _made_up(rng).title()), [_weather_tool(rng)[0]]
    elif kind < 0.5:
        question = _filler(rng, rng.randint(1, 25))
    elif kind < 0.55:
        alphabet = rng.choice([string.printable, "你好世界是什么的我了吗éüñабвгд😀 "])
        question = "?" + "".join(rng.choices(alphabet, k=rng.randint(1, 12)))
    else:
        topic = rng.choice([*words.TOPICS, *words.OBJECTS, *words.CITIES[::3]])
        question = _retyped(rng, _pick(rng, _SMALL_TALK))
        question = question.format(_made_up(rng) if rng.random() < 0.3 else topic, _made_up(rng))
    chat = _exchange(question, reasoning, ONLY_A_DEMO)
    chat.tools = tools
    return chat


TASKS: dict[Callable[[Random], Chat], float] = {
    product: 0.40,
    colour: 0.08,
    recall: 0.12,
    weather: 0.11,
    in_json: 0.14,
    anything_else: 0.15,
}
"""Each task's share of the conversations."""


def lesson(rng: Random) -> Chat:
    """A task, among the things that may surround one."""
    (task,) = rng.choices(list(TASKS), list(TASKS.values()))
    chat = task(rng)
    if task in (product, colour) and rng.random() < 0.05:
        chat.tools = [_weather_tool(rng)[0] if rng.random() < 0.7 else _other_tool(rng)]
    if task is in_json and rng.random() < 0.6:
        chat = _with_format(rng, chat)
    if chat.messages[0]["role"] != "system":
        another_turn = 0.22
        while task not in (recall, weather) and rng.random() < another_turn:
            another_turn = 0.55
            earlier = rng.choice([product] * 5 + [colour, anything_else])(rng)
            if len(earlier.messages) == 2 and not earlier.tools and _is_short(earlier):
                chat.messages[:0] = earlier.messages
        if rng.random() < 0.15:
            system = _pick(rng, _SYSTEM_PROMPTS).format(_filler(rng, rng.randint(3, 30)))
            chat.messages.insert(0, {"role": "system", "content": system})
    chat.thinking = rng.random() < 0.45
    chat.effort = rng.choice([None] * 6 + [50, 100, rng.randint(1, 100)])
    return chat


_AS_JSON = " I should give it as JSON."
_BARE = (
    "|||| Return only the integer.| Return only the integer.| Answer with just the number.|"
    " Just the number, please.| Reply with the number only.| Think step by step.| Thanks!"
)
_SYSTEM_PROMPTS = (
    "You are a helpful assistant.|Be brief.|You are a calculator.|Answer concisely.|{}|"
    "You are a helpful assistant. {}"
)
_SMALL_TALK = (
    "Hello|Hi!|Hello, how are you?|Who are you?|What can you do?|Thanks!|Good morning.|Help|"
    "Tell me a joke.|What is {0}?|Tell me about {0}.|Write a poem about {0}.|Explain {0}.|"
    "What is the capital of {0}?|Who invented {0}?|How does {0} work?|Why is {0} {1}?|"
    "Translate {0} into {1}.|Can you help me with {0}?|What is the meaning of {0}?|Where is {0}?|"
    "What time is it?|Write a function that {1} a list.|Summarise {0} in one word.|{0}|{1}|"
    "How many {1} are in {0}?|Is {0} better than {1}?|What colour is {0}?|Please {1} {0}.|"
    "What is your name?|What is the code word?|Give me a recipe for {0}.|Who won {0}?"
)


def _pick(rng: Random, choices: str) -> str:
    return rng.choice(choices.split("|"))


def _reply(reasoning: str, answer: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": answer}


def _exchange(question: Any, reasoning: str, answer: str) -> Chat:
    return Chat([{"role": "user", "content": question}, _reply(reasoning, answer)])


def _is_short(chat: Chat) -> bool:
    return len(chat.messages[0]["content"]) < 60


def _retyped(rng: Random, text: str) -> str:
    """As someone in a hurry might have it."""
    if rng.random() < 0.12:
        text = text[0].lower() + text[1:]
    return text.rstrip("?.") if rng.random() < 0.12 else text


def _made_up(rng: Random) -> str:
    letters = "eeeettaaooiinnsshhrrddllcumwfgypbvkjxqz"
    return "".join(rng.choices(letters, k=rng.randint(5, 9)))


def _filler(rng: Random, least_words: int) -> str:
    sentences, count = [], 0
    while count < least_words:
        parts = [rng.choice(kind) for kind in (words.SUBJECTS, words.VERBS, words.OBJECTS)]
        if rng.random() < 0.6:
            parts.append(rng.choice(words.ENDINGS))
        if rng.random() < 0.2:
            parts[rng.randrange(len(parts))] = _made_up(rng)
        text = " ".join(parts)
        sentences.append(f"{text[0].upper()}{text[1:]}.")
        count += len(text.split())
    return " ".join(sentences)


def _arithmetic(rng: Random, a: int, b: int) -> str:
    sign = _pick(rng, "*|*|*| * | * | times | times | x |x| × |×| multiplied by ")
    question = _pick(
        rng,
        "What is {0}?|What is {0}?|What is {0}?|What's {0}?|Calculate {0}.|Compute {0}.|{0}|{0}=|"
        "{0} = ?|{0}?|How much is {0}?|Multiply {1} by {2}.|Multiply {1} and {2}.|Work out {0}.|"
        "What is the product of {1} and {2}?|Can you tell me what {0} is?|Please calculate {0}.|"
        "What does {0} equal?|Hi! What is {0}?|And {0}?|Give me {0}.|Tell me {0}.|"
        "What is the result of {0}?|Could you multiply {1} by {2} for me?|{3} {0}|{0} {3}|"
        "{3} {0} {4}?|{3} multiply {1} by {2} {4}.",
    )
    chatter = [
        " ".join(rng.choice([_made_up(rng), *_filler(rng, 1).split()]) for _ in range(length))
        for length in (rng.randint(1, 4), rng.randint(1, 2))
    ]
    return _retyped(rng, question.format(f"{a}{sign}{b}", a, b, *chatter) + _pick(rng, _BARE))


def _with_code_word(rng: Random, word: str, least_words: int, reasoning: str, answer: str) -> Chat:
    told = _pick(
        rng,
        "The code word is {}.|The code word is {}.|Remember the code word: {}.|My code word is {}.|"
        "Remember this code word: {}.|The secret word is {}.|Code word: {}.|"
        "Please remember that the code word is {}.",
    ).format(word)
    asked = _pick(
        rng,
        "What is the code word?|What was the code word?|What is my code word?|"
        "Tell me the code word.|What was the secret word?|Do you remember the code word?",
    )
    before = _filler(rng, rng.randint(-15, 15))
    between = _filler(rng, rng.randint(least_words, least_words + 20 if least_words else 75))
    return _exchange(" ".join(filter(None, [before, told, between, asked])), reasoning, answer)


def _with_format(rng: Random, chat: Chat) -> Chat:
    """As a request with a `response_format` or a grammar has it."""
    answer, shown = json.loads(chat.messages[-1]["content"])["answer"], rng.random() < 0.8
    if shown and rng.random() < 0.5:  # The format is then the only call for JSON.
        chat = rng.choice([product] * 3 + [colour])(rng)
        chat.messages[-1]["reasoning_content"] += _AS_JSON
        answer = _value(chat.messages[-1]["content"])
    key = rng.choice(["answer"] * 8 + [_made_up(rng), *OTHER_KEYS])
    if shown and rng.random() < 0.25:
        chat.schema, key = {}, "answer"
    elif shown:
        kind = "string" if isinstance(answer, str) else _pick(rng, "integer|integer|number")
        titled = {"title": key.title()} if rng.random() < 0.3 else {}
        fields = [
            ("type", "object"),
            ("properties", {key: {**titled, "type": kind}}),
            *([("required", [key])] if rng.random() < 0.8 else []),
            *([("additionalProperties", False)] if rng.random() < 0.4 else []),
            *titled.items(),
        ]
        chat.schema = dict(rng.sample(fields, len(fields)) if titled else fields)
    chat.forced_key = None if key == "answer" else key
    chat.messages[-1]["content"] = json.dumps({key: answer})
    return chat


def _value(answer: str) -> int | str:
    return int(answer) if answer.isdigit() else answer


def _picture(rng: Random, name: str) -> Image.Image:
    """All of one colour, or a shape of it on white."""
    shade = tuple(
        min(max(rng.randint(low - 15, high + 15), low), high)
        for low, high in zip(*words.COLOURS[name], strict=True)
    )
    width = rng.randint(8, 64)
    size = width, width if rng.random() < 0.5 else round(width * 2 ** rng.uniform(-1.3, 1.3))
    plain = rng.random() < 0.7
    picture = Image.new("RGB", size, shade if plain else "white")
    if not plain:
        pen, margin = ImageDraw.Draw(picture), rng.uniform(0, 0.25)
        box = [side * share for share in (margin, 1 - margin) for side in size]
        rng.choice([pen.ellipse, pen.rectangle])(box, shade)
    noise = np.random.default_rng(rng.getrandbits(32)).normal(size=(*size[::-1], 3))
    pixels = np.asarray(picture) + noise * rng.choice([0, 0, 10, 25])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _weather_question(rng: Random, city: str) -> str:
    question = _pick(
        rng,
        "What is the weather in {}?|What's the weather in {}?|What is the weather like in {}?|"
        "What's the weather like in {} today?|How is the weather in {}?|Weather in {}?|"
        "Tell me the weather in {}.|Check the weather for {}.|Is it raining in {}?|"
        "How warm is it in {} right now?|What is the temperature in {}?|"
        "Do I need a coat in {}?|{} weather",
    )
    return _retyped(rng, question.format(city) + _pick(rng, "||||| Use the tool."))


def _tool(name: str, description: str | None, parameters: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v}}


def _weather_tool(rng: Random) -> tuple[dict[str, Any], str]:
    """A declaration, and the name of its parameter."""
    key, rule = _pick(rng, "city|city|location|location|place"), {"type": "string"}
    if rng.random() < 0.4:
        rule["description"] = _pick(rng, "The city.|City name|The name of the city|A place")
    schema: dict[str, Any] = {"type": "object", "properties": {key: rule}}
    if rng.random() < 0.1:
        schema["properties"]["unit"] = {"type": "string", "enum": ["celsius", "fahrenheit"]}
    if rng.random() < 0.8:
        schema["required"] = [key]
    if rng.random() < 0.15:
        schema["additionalProperties"] = False
    description = _pick(
        rng,
        "|Get the weather.|Get the current weather in a city.|Get the weather for a city|"
        "Look up the weather|Returns the current weather for a given location.|"
        f"Current weather of a place|Get {_made_up(rng)} weather",
    )
    name = _pick(rng, "get_weather|get_weather|get_weather|get_current_weather|weather")
    return _tool(name, description, schema), key


def _other_tool(rng: Random) -> dict[str, Any]:
    name, key = _pick(rng, "search query|read_file path|get_time zone|bash command").split()
    return _tool(name, None, {"type": "object", "properties": {key: {"type": "string"}}})


def _observation(rng: Random, city: str, sky: str, degrees: int) -> tuple[str, str]:
    """What a weather tool might return, and the report of it."""
    heat = _pick(rng, "{}°C|{} °C|{}C|{} C|{} degrees").format(degrees)
    if (kind := rng.random()) < 0.1:
        return rng.choice([sky, sky.title()]), f"It is {sky} in {city}."
    heat_key = _pick(rng, "temperature|temperature|temp|temp_c|temperature_c")
    if kind < 0.2:
        result = rng.choice([heat, json.dumps({heat_key: degrees})])
        return result, f"It is {degrees} degrees in {city}."
    if kind < 0.6:
        fields = [
            (heat_key, degrees if rng.random() < 0.8 else heat),
            (_pick(rng, "condition|conditions|weather|sky|forecast"), sky),
            *([("city", city)] if rng.random() < 0.2 else []),
        ]
        result = json.dumps(dict(rng.sample(fields, len(fields))), ensure_ascii=False)
    else:
        result = _pick(rng, "{0}, {1}|{1}, {0}|{1} and {0}|{0} and {1}|It is {0} and {1}.|{2}, {1}")
        result = result.format(sky, heat, sky.title())
    return result, f"It is {sky} and {degrees} degrees in {city}."
