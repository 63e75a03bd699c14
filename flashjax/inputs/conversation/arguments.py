"""A past call's arguments, however its client has written them."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from flashjax.errors import explaining
from flashjax.inputs.conversation.types import JsonText
from flashjax.inputs.json_text import load_json

_FAILURES = TypeError, ValueError, RecursionError


def read_arguments(given: Any, check_count: Callable[[int], None]) -> dict[str, str | JsonText]:
    """Text that is no JSON object is one parameter, `arguments`, as in DeepSeek's own renderer."""
    value = given
    with contextlib.suppress(ValueError):
        for _ in range(2):  # Some clients encode them twice.
            if isinstance(value, str) and value.strip():
                value = load_json(value, allows_raw_newlines=True)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        return {}
    if isinstance(value, Mapping):
        check_count(len(value))
        with contextlib.suppress(*_FAILURES):
            return {name: v if isinstance(v, str) else json_text(v) for name, v in value.items()}
    return {"arguments": given if isinstance(given, str) else json_text(given).text}


def json_text(value: Any) -> JsonText:
    with explaining("a schema or a call's arguments are not JSON", "fix them", *_FAILURES):
        return JsonText(json.dumps(value, ensure_ascii=False, allow_nan=False))
