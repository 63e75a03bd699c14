"""Trying a client's grammar in a worker process, since compiling it could take this one down.

llguidance follows `$ref` by recursion, and a small regex can cost it gigabytes. Python can catch
neither. So a grammar is compiled here only if a worker, under limits, has survived it.
"""

import atexit
import hashlib
import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from flashjax.errors import FlashjaxError
from flashjax.inputs import sandbox_worker
from flashjax.inputs.costly_work import run_costly
from flashjax.inputs.sandbox_worker import CPU_SECONDS, MEMORY_BYTES, STACK_BYTES

type _Worker = subprocess.Popen[bytes]

MAX_WORKERS = 4
_idle: deque[_Worker] = deque()  # There are as many workers as threads have needed at once.
_turns = threading.BoundedSemaphore(MAX_WORKERS)
_stack_size_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


class Trial(NamedTuple):
    seconds: float  # Of CPU time.
    error: str  # What llguidance has against a grammar, if anything.


_MOST_TRIALS = 4096
_trials: dict[bytes, Trial] = {}  # Agents send the same tools, and so the same parts, on each turn.


def try_grammar(lark: str) -> Trial:
    key = hashlib.sha256(lark.encode()).digest()
    if (trial := _trials.get(key)) is None:
        if len(_trials) >= _MOST_TRIALS:
            _trials.clear()
        trial = _trials[key] = _try_in_worker(lark)
    return trial


def _try_in_worker(lark: str) -> Trial:
    """Waits for a free worker. A grammar that ends its worker is refused."""
    data, answer = lark.encode(), b""
    with _turns:
        worker = run_costly(_take_worker)  # Its client may have left meanwhile.
        assert worker.stdin is not None
        assert worker.stdout is not None
        try:
            worker.stdin.writelines([f"{len(data)}\n".encode(), data])
            worker.stdin.flush()
            answer = worker.stdout.readline()
        except BrokenPipeError:
            pass
        finally:
            (_idle.append if answer else _stop)(worker)
    if not answer:
        raise too_complex()
    return Trial(*json.loads(answer))


def too_complex() -> FlashjaxError:
    return FlashjaxError(
        "the schema or grammar is too complex: its $refs nest hundreds deep, or compiling it is "
        f"over the limit of {MEMORY_BYTES >> 20} MiB or {CPU_SECONDS} seconds; simplify it"
    )


def _take_worker() -> _Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _start_worker()
        if worker.poll() is None:
            return worker
        _stop(worker)


def _start_worker() -> _Worker:
    worker = subprocess.Popen(
        [sys.executable, "-P", sandbox_worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Printing a backtrace takes memory, and can hang a worker that has run out of it.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUST_BACKTRACE": "0"},
        start_new_session=True,  # Ctrl-C is not for it. It ends when its input does.
    )
    assert worker.stdout is not None
    if not worker.stdout.readline():
        _stop(worker)
        raise RuntimeError(f"the worker that checks schemas did not start: {worker.args!r}")
    return worker


def _stop(worker: _Worker) -> None:
    worker.kill()
    worker.communicate()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _stop(_idle.pop())


def on_a_large_stack[T](call: Callable[[], T]) -> T:
    """The caller's stack may be smaller than the worker's: 2 MiB under `ulimit -s unlimited`."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    with _stack_size_lock:
        usual = threading.stack_size(4 * STACK_BYTES)
        try:
            threading.Thread(target=run, name="schema", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result.result()
