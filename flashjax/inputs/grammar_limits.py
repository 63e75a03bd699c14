"""The limits on one request's grammar, which are checked while it is written."""

import re

from flashjax.errors import FlashjaxError
from flashjax.inputs.sandbox import too_complex, try_grammar
from flashjax.inputs.sandbox_worker import CPU_SECONDS

MAX_LENGTH = 500_000
MAX_DEPTH = 100  # llguidance's JSON parser stops at 128 levels.
# One step through a run of optional parts takes time and memory by the square of their number.
# That step may come in the middle of a reply, and llguidance's fuel cannot interrupt it.
MAX_REGEX_PARTS = 2048
MAX_ENUM_VALUES = 20_000
MAX_LITERAL_LENGTH = 10_000  # What is left of a forced text is tokenized again for each mask.
MAX_LEAST_COUNT = 20_000  # A forced text is worked out to its end in one step.
MAX_OPTIONAL_PROPERTIES = 1000  # Each comma predicts all that are left.
MAX_BRANCHES = 2000
MAX_PARAMETER_LISTS = 256
MAX_TOOLS = 4096


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FlashjaxError(
            f"the schema or grammar is over the limit of {limit:,} {what}; simplify it"
        )


class Budget:
    """What one grammar has used so far. References multiply a schema, so its size is no guide."""

    def __init__(self) -> None:
        self._length = self._parts_read = self._squared_regex_parts = 0
        self._seconds = 0.0
        self._errors: dict[int, str] = {}
        self._regexes: set[str] = set()

    def write(self, text: str) -> str:
        self._length += len(text)
        check_limit(self._length, MAX_LENGTH, "characters")
        return text

    def read(self, parts: int) -> None:
        """Count keywords and values, which take a few characters each, before working on them."""
        self._parts_read += parts
        check_limit(2 * self._parts_read, MAX_LENGTH, "characters")

    def check_regex(self, regex: str) -> None:
        """Regexes can be stepped through together, so their costs add up."""
        if regex not in self._regexes:
            self._regexes.add(regex)
            self.read(len(regex) // 2)
            plain = re.sub(r"(?s)\\[pPxuU]\{\w*\}|\\.", "x", regex).replace("(?", "(")
            self._squared_regex_parts += sum(map(plain.count, "(?*{")) ** 2
            parts = round(self._squared_regex_parts**0.5)
            check_limit(parts, MAX_REGEX_PARTS, "groups and quantifiers in its regexes")
            check_limit(_most_repeats(plain), MAX_LEAST_COUNT, "required repeats in a regex")

    def error_of(self, lark: str) -> str:
        """What llguidance has against this part of a grammar, if anything."""
        if (key := hash(lark)) not in self._errors:
            trial = try_grammar(lark)
            self._errors[key] = trial.error
            self._seconds += trial.seconds
            if self._seconds > CPU_SECONDS:
                raise too_complex()
        return self._errors[key]


def _most_repeats(regex: str) -> int:
    """About how many characters its counted repeats ask for. It must have no escapes."""
    totals, last = [0], 1  # For each open group, and for the part that a count would repeat.
    for part in re.finditer(r"\[\^?\]?[^\]]*\]?|\{\s*(\d{1,10})[^}]{0,20}\}|[()]|[^\[(){]+", regex):
        if part[0] == "(":
            totals.append(0)
        elif part[0] == ")" and len(totals) > 1:
            last = totals.pop()
            totals[-1] += last
        elif part[1]:
            more = last * max(int(part[1]) - 1, 0)
            totals[-1], last = totals[-1] + more, last + more
        else:
            totals[-1], last = totals[-1] + (1 if part[0][0] == "[" else len(part[0])), 1
    return sum(totals) - len(regex)
