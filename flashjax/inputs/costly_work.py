"""A hook for the costly parts of reading a request, such as decoding a large image.

They run on the caller's thread, unless it has set a runner. The server's makes requests take turns,
and ends the work of a client that has left.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

type Runner = Callable[[Callable[[], Any], float], Any]

RUNNER: ContextVar[Runner] = ContextVar("runner", default=lambda work, _: work())


def run_costly[T](work: Callable[[], T], seconds: float = 0) -> T:
    """`seconds` is a guess at its CPU time in this process. Work that only waits has none."""
    return RUNNER.get()(work, seconds)
