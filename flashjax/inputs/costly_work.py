"""A hook for the costly parts of reading a request, such as decoding a large image.

They run on the caller's thread, unless it has set a runner. The server's makes requests take turns,
and ends the work of a client that has left.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

type Runner = Callable[[Callable[[], Any], bool], Any]

RUNNER: ContextVar[Runner] = ContextVar("runner", default=lambda work, _: work())


def run_costly[T](work: Callable[[], T], is_large: bool = True) -> T:
    """Work that is not large does not wait for a turn."""
    return RUNNER.get()(work, is_large)
