"""The process that `sandbox.py` tries grammars in. It is a script that imports nothing of ours.

It reads a line with a length, and then a grammar of that many bytes. If it is still alive, it
answers with a line of JSON: the CPU time that compiling took, and the grammar's error.
"""

import contextlib
import json
import resource
import signal
import sys
import threading
import time
from typing import Any

import psutil

STACK_BYTES, MEMORY_BYTES, CPU_SECONDS = 4 * 2**20, 96 * 2**20, 3
# A mask's work is bounded by the fuel and the items of a step. The limit on a row is checked only
# after the work is done, so it would end replies and save nothing.
_PARSER_LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 1_000_000,
    "step_lexer_fuel": 600_000,
    "step_max_items": 200_000,
    "max_items_in_row": 200_000,
    "max_lexer_states": 100_000,
}


def new_matcher(vocabulary: Any, lark: str) -> Any:
    """The one way to compile a grammar, so that the worker and the server do the same work."""
    import llguidance

    limits = llguidance.LLParserLimits(**_PARSER_LIMITS, verbose_errors=False)
    return llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=limits)


def _serve() -> None:
    import llguidance

    vocabulary = llguidance.LLTokenizer("byte")
    at_rest = getattr(psutil.Process().memory_info(), "data", 0)  # Only Linux has the limit.
    print(flush=True)
    while line := sys.stdin.buffer.readline():
        _limit(resource.RLIMIT_DATA, at_rest + MEMORY_BYTES)
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process.
        error = _grammar_error(vocabulary, sys.stdin.buffer.read(int(line)).decode())
        print(json.dumps([time.process_time() - start, error[:1000]]), flush=True)


def _grammar_error(vocabulary: Any, lark: str) -> str:
    matcher = new_matcher(vocabulary, lark)
    matcher.compute_bitmask()
    return matcher.get_error()


def _limit(kind: int, size: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # The hard limit is lower still.
        resource.setrlimit(kind, (size, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    _limit(resource.RLIMIT_CORE, 0)
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_serve)
    thread.start()
    thread.join()
