"""Short stand-ins that `deepseek-recipe` renders in place of what it would get wrong.

It rounds large integers to floats, and takes 100 times a JSON value's size in memory. It also has
no way to keep past reasoning without tools, or to close the reasoning before an empty answer.
"""

import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from flashjax.inputs.conversation.types import JsonText


class Marker(NamedTuple):
    """A special token."""

    text: str
    replaces_last: bool = False


class StandIns:
    """Those of one prompt. No client can type one, since they start with a random word."""

    _word = secrets.token_hex(12)
    _pattern = re.compile(rf'\["{_word}(\d+);{_word}"\]|{_word}(\d+);')

    def __init__(self) -> None:
        self._meanings: list[str | Marker] = []

    def text(self, meaning: str | Marker) -> str:
        self._meanings.append(meaning)
        return f"{self._word}{len(self._meanings) - 1};"

    def json(self, value: JsonText) -> list[str]:
        """It is no string, so that the library takes it for a parameter that is JSON."""
        return [self.text(value.text) + self._word]

    def resolve(self, rendered: str) -> Iterator[str | Marker]:
        """The texts and markers that this stands for. No two texts are neighbours."""
        texts, done = [], 0
        for found in self._pattern.finditer(rendered) if self._word in rendered else ():
            texts.append(rendered[done : found.start()])
            meaning, done = self._meanings[int(found[1] or found[2])], found.end()
            if isinstance(meaning, Marker):
                yield from ("".join(texts), meaning)
                texts = []
            else:
                texts.append(meaning)
        yield "".join([*texts, rendered[done:]])
