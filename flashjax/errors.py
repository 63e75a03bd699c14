"""The error for bad input, and the checks that options and parameters share."""

import contextlib
import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Iterator
from typing import Any


class FlashjaxError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class PromptTooLong(FlashjaxError):
    """The prompt leaves no room in the context for its reply."""


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def are_integers(values: Iterable[Any]) -> bool:
    """Quick for a million of them, since it asks once for each type."""
    types = set(map(type, values))
    return bool not in types and all(issubclass(kind, numbers.Integral) for kind in types)


def is_number(value: Any) -> bool:
    return is_integer(value) or (
        isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    )


def require(holds: Any, name: str, value: Any, wanted: str) -> None:
    if not holds:
        shown = " ".join(repr(value)[:1000].split())
        shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
        raise FlashjaxError(f"{name} is {shown}, but it must be {wanted}")


def require_integer(name: str, value: Any, least: int, optional: bool = False) -> None:
    holds = (optional and value is None) or (is_integer(value) and value >= least)
    require(holds, name, value, f"an integer of at least {least}")


def require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            fix = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            raise FlashjaxError(f"there is no {kind} {name!r}; {fix}")


@contextlib.contextmanager
def explaining(failure: str, fix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Re-raise these kinds of error as a `FlashjaxError` that reads "failure (cause); fix"."""
    try:
        yield
    except FlashjaxError:
        raise
    except kinds as error:
        raise FlashjaxError(f"{failure} ({first_line(error)[:500]}); {fix}") from error


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
