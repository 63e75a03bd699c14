"""Parsing the JSON that clients send, within limits."""

import functools
import itertools
import json
import re
import time
from collections.abc import Callable
from typing import Any

from flashjax.errors import FlashjaxError

MAX_JSON_DEPTH = 100
MAX_JSON_ITEMS = 500_000  # Objects, arrays and keys. Each takes 3 bytes to send and 100 to hold.
_MANY_VALUES, _BETWEEN_PAUSES, _PAUSE_SECONDS = 200_000, 512, 1e-4
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTAINERS = frozenset((dict, list))


def load_json(text: str, allows_raw_newlines: bool = False) -> Any:
    """Lone surrogates become U+FFFD, since agents cut text in the middle of an emoji.

    It raises a `FlashjaxError` past a limit, and any other `ValueError` if the text is not JSON.
    """
    containers = text.count("{") + text.count("[")
    over = containers + text.count(":") > MAX_JSON_ITEMS
    if over and sum(map(_STRING.sub("", text).count, "{[:")) > MAX_JSON_ITEMS:
        limit = f"{MAX_JSON_ITEMS:,} objects, arrays and keys"
        raise FlashjaxError(f"the JSON is over the limit of {limit}; send less")
    parse_int = _integer_reader() if text.count(",") > _MANY_VALUES else int
    try:
        value = json.loads(
            text, parse_int=parse_int, parse_constant=_refuse, strict=not allows_raw_newlines
        )
    except RecursionError:
        raise _too_deep() from None
    if containers > MAX_JSON_DEPTH:
        _check_depth(value)
    if _SURROGATE_ESCAPE.search(text) or not (text.isascii() or _is_unicode(text)):
        written = json.dumps(value, ensure_ascii=False)
        if not _is_unicode(written):
            return json.loads(well_formed(written))
    return value


def well_formed(text: str) -> str:
    """Half a surrogate pair is no character, so it becomes U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def _integer_reader() -> Callable[[str], int]:
    """For long lists of token ids. Equal ids share one object, and other threads get to run.

    The parser alone would hold the GIL, and so the engine, for 150 ms over a million ids.
    """
    shared, counter = functools.lru_cache(_MANY_VALUES)(int), itertools.count(1)

    def read(digits: str) -> int:
        if not next(counter) % _BETWEEN_PAUSES:
            time.sleep(_PAUSE_SECONDS)
        return shared(digits)

    return read


def _check_depth(value: Any) -> None:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(MAX_JSON_DEPTH):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        mixed = (each for each in members if not _CONTAINERS.isdisjoint(map(type, each)))
        if not (level := [child for each in mixed for child in each if type(child) in _CONTAINERS]):
            return
    raise _too_deep()


def _too_deep() -> FlashjaxError:
    return FlashjaxError(f"the JSON is nested more than {MAX_JSON_DEPTH} deep; flatten it")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")
