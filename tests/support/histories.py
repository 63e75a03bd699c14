"""Random histories in each protocol's form, whose texts are all different."""

import itertools
import json
import re

PROTOCOLS = "chat", "messages", "responses"
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAABAAAAAQCAIAAACQkWg2AAAAGUlEQVR4nGNkYPjPQApgIkn1qIZRDUNKAwA+MAEfWiW9yg"
    "AAAABJRU5ErkJggg=="
)
URL = f"data:image/png;base64,{PIXEL}"
SCHEMA = {
    "type": "object",
    "properties": {"é": {"type": "number", "default": None, "minimum": 1e-7}},
}
_IMAGES = {
    "chat": {"type": "image_url", "image_url": {"url": URL}},
    "messages": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PIXEL},
    },
    "responses": {"type": "input_image", "image_url": URL},
}


def tools_for(protocol):
    function = {"name": "run", "description": "Run it.", "parameters": SCHEMA}
    if protocol == "chat":
        return [{"type": "function", "function": f} for f in (function, {"name": "bare"})]
    if protocol == "messages":
        later = {"name": "later", "input_schema": SCHEMA, "defer_loading": True}
        return [{"name": "run", "input_schema": SCHEMA}, later]
    inner = [{"type": "function", **function}]
    space = {"type": "namespace", "name": "mcp", "description": "Tools.", "tools": inner}
    return [*inner, space, {"type": "custom", "name": "apply_patch"}, {"type": "web_search"}]


class Histories:
    """Each text is `word<number>.`, unless `blanks` lets some be empty."""

    def __init__(self, rng, blanks=False):
        self.rng, self._blanks, self._numbers = rng, blanks, itertools.count()

    def valid(self, protocol):
        """One that DeepSeek's own API accepts."""
        entries = [self._said(protocol, "user")]
        for _ in range(self.rng.randint(0, 6)):
            entries += self.turn(protocol)
        return [*entries, self._said(protocol, "user")]

    def turn(self, protocol):
        kind = self.rng.choice(["user", "system", "assistant", "calls", "calls"])
        if kind in ("user", "system"):
            return [self._said(protocol, kind)]
        ids = [f"c{self.rng.random()}" for _ in range(self.rng.randint(1, 3) * (kind == "calls"))]
        return getattr(self, f"_{protocol}_reply")(ids, self.rng.sample(ids, len(ids)))

    def text(self):
        return "" if self._blanks and self.rng.random() < 0.2 else f"word{next(self._numbers)}."

    def _some(self, make, least=0):
        return [make() for _ in range(self.rng.randint(least, 2))]

    def _content(self, protocol, images=True):
        if self.rng.random() < 0.5:
            return self.text()
        kind = "input_text" if protocol == "responses" else "text"
        parts = self._some(lambda: {"type": kind, "text": self.text()}, least=1)
        if images and self.rng.random() < 0.2:
            parts.insert(self.rng.randint(0, len(parts)), _IMAGES[protocol])
        return parts

    def _said(self, protocol, role):
        return {"role": role, "content": self._content(protocol, images=role != "assistant")}

    def _arguments(self):
        return {"a": self.text(), "b": self.rng.choice([1.5e300, [None, {"é": "\n"}], True, -3])}

    def _chat_reply(self, ids, answered):
        functions = ({"name": "run", "arguments": json.dumps(self._arguments())} for _ in ids)
        calls = [{"id": id, "type": "function", "function": next(functions)} for id in ids]
        reply = self._said("chat", "assistant") | {"reasoning_content": self.text()}
        results = [self._said("chat", "tool") | {"tool_call_id": id} for id in answered]
        return [reply | {"tool_calls": calls or None}, *results]

    def _messages_reply(self, ids, answered):
        blocks = self._some(lambda: {"type": "thinking", "thinking": self.text()})
        blocks += self._some(lambda: {"type": "text", "text": self.text()}, least=1)
        blocks += [
            {"type": "tool_use", "id": id, "name": "run", "input": self._arguments()} for id in ids
        ]
        found = [{"type": "tool_reference", "tool_name": "later"}]
        contents = (found if self.rng.random() < 0.2 else self._content("messages") for _ in ids)
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": next(contents)} for id in answered
        ]
        results += self._some(lambda: {"type": "text", "text": self.text()})
        return [{"role": "assistant", "content": blocks}] + [
            {"role": "user", "content": results}
        ] * bool(results)

    def _responses_reply(self, ids, answered):
        def thought():
            return {
                "type": "reasoning",
                "content": self._some(lambda: {"type": "reasoning_text", "text": self.text()}),
            }

        items = self._some(thought) + self._some(lambda: self._said("responses", "assistant"))
        for id in ids:
            function = {
                "type": "function_call",
                "name": "run",
                "arguments": json.dumps(self._arguments()),
            }
            custom = {"type": "custom_tool_call", "name": "apply_patch", "input": self.text()}
            call = self.rng.choice([function, function | {"namespace": "mcp"}, custom])
            items.append(call | {"call_id": id})
        for id in answered:
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": id,
                    "output": self._content("responses"),
                }
            )
            if self.rng.random() < 0.2:
                text = f"<image_resize_notice>{self.text()}</image_resize_notice>"
                items.append(
                    {"role": "developer", "content": [{"type": "input_text", "text": text}]}
                )
        return items

    def damaged(self):
        """Turns of every protocol, with entries dropped, repeated and moved, and ids lost."""
        rng = self.rng
        entries = [
            entry for _ in range(rng.randint(1, 6)) for entry in self.turn(rng.choice(PROTOCOLS))
        ]
        entries = [entry for entry in entries if rng.random() < 0.8]
        entries += rng.sample(entries, min(len(entries), rng.randint(0, 1)))
        for _ in range(rng.randint(0, 3) if entries else 0):
            entries.insert(rng.randrange(len(entries)), entries.pop(rng.randrange(len(entries))))
        text = json.dumps([self._said("chat", "user"), *entries])
        return json.loads(rng.choice([text, text, _without_ids(text, ""), _without_ids(text, "c")]))

    def garbled(self, value):
        """With a few values swapped for others of any type."""
        if self.rng.random() < 0.04:
            return self.rng.choice(
                [None, 7, 1.5, True, "", "text", [], [7], {}, {"type": []}, [{}]]
            )
        if isinstance(value, dict):
            return {
                key: self.garbled(each) for key, each in value.items() if self.rng.random() < 0.98
            }
        return list(map(self.garbled, value)) if isinstance(value, list) else value


def _without_ids(text, replacement):
    return re.sub(r'"c0\.\d+"', f'"{replacement}"', text)
