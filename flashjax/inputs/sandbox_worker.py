"""The process that `sandbox.py` tries calls in. It is a script that imports nothing of ours.

It reads a line with a job's name and a length, and then that many bytes. It answers with one byte
if it is still alive. What the call returned or raised is of no interest.
"""

import contextlib
import resource
import signal
import sys
import threading

STACK_BYTES, MEMORY_BYTES, CPU_SECONDS = 4 * 2**20, 2**30, 10
GRAMMAR = "grammar"  # Any other job is the name of one of deepseek-recipe's protocols.
DONE = b"."
_COPIES = 8  # Of a request's text, which may be mostly images.


def _serve() -> None:
    import deepseek_recipe
    import llguidance

    vocabulary = llguidance.LLTokenizer("byte")
    while True:
        sys.stdout.buffer.write(DONE)
        sys.stdout.buffer.flush()
        if not (line := sys.stdin.buffer.readline()):
            return
        job, length = line.decode().split()
        _limit(resource.RLIMIT_DATA, MEMORY_BYTES + _COPIES * int(length))
        text = sys.stdin.buffer.read(int(length)).decode()
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process.
        with contextlib.suppress(deepseek_recipe.ConversionError, TypeError, ValueError):
            if job == GRAMMAR:
                llguidance.LLMatcher(vocabulary, text, log_level=0).compute_bitmask()
            else:
                getattr(deepseek_recipe, job)(text).convert(deepseek_recipe.ConversionOptions())
        del text


def _limit(kind: int, size: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # The hard limit is lower still.
        resource.setrlimit(kind, (size, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    _limit(resource.RLIMIT_CORE, 0)
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_serve)
    thread.start()
    thread.join()
