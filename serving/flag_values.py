"""Numbers and JSON in flags, read as vLLM reads them."""

import decimal
import json
import re
from typing import Any

from flashjax.errors import FlashjaxError, explaining, require

_SCALED = r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])"
_STRING_OR_SCALED = re.compile(rf'"(?:[^"\\]|\\.)*"|(?<![\w.]){_SCALED}\b')


def expand_number(flag: str, text: str) -> str:
    """2k is 2000 and 2K is 2048, and likewise m, g and t. Any other text is returned as it is."""
    if not (match := re.fullmatch(_SCALED, text.strip())):
        return text
    number, unit = match.groups()
    if unit.isupper() and "." in number:
        raise FlashjaxError(
            f"{flag} is {text}, but {unit} counts in 1,024s and takes no fraction; "
            f"write {number}{unit.lower()}, or the whole number"
        )
    base = 1024 if unit.isupper() else 1000
    return str(int(decimal.Decimal(number) * base ** ("kmgt".index(unit.lower()) + 1)))


def json_value(flag: str, text: str) -> Any:
    """Outside its strings, it may have numbers such as 80m."""
    expanded = _STRING_OR_SCALED.sub(lambda match: expand_number(flag, match[0]), text)
    fix = "write it in single quotes, with double quotes inside"
    with explaining(f"{flag} is not JSON", fix, ValueError, RecursionError):
        return json.loads(expanded)


def json_object(flag: str, text: str) -> dict[str, Any]:
    content = json_value(flag, text)
    require(isinstance(content, dict), flag, text, "a JSON object")
    return content
