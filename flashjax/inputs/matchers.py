"""Compiled grammars, which replies share, and the cache that keeps them between requests."""

import array
import random
import re
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import psutil

from flashjax.errors import FlashjaxError
from flashjax.inputs.sandbox import MAX_WORKERS, on_a_large_stack, try_grammar
from flashjax.inputs.sandbox_worker import MEMORY_BYTES, new_matcher
from flashjax.utils.log import warn_once

CACHE_BYTES, CACHE_ENTRIES = 256 * 2**20, 64
# llguidance does not say what a grammar holds, but it allocates no faster than this.
_BYTES_PER_SECOND = 300e6
_GROWTH_BYTES, _CHECK_SECONDS = 48 * 2**20, 0.05
# A grammar's masks may take this long on average, and may run this far ahead of that.
# A pattern with a maxLength takes up to 7 ms at a vocabulary of 129,280.
MASK_SECONDS, MASK_CREDIT_SECONDS = 0.02, 1.0
_TRIAL_TOKENS = 48
_BYTES_PER_TOKEN, _REPLAY_SECONDS_PER_TOKEN = 1024, 20e-6  # More than an ordinary reply takes.


class CompiledGrammar:
    """The start of a grammar. Copies of an llguidance matcher share its lexer, which grows as
    it meets new text and fails for all of them at once. So a lexer that has grown large or has
    failed is replaced, and each reply replays its tokens on the new one.

    An input thread makes it, and from then on only the engine's thread changes it.
    """

    def __init__(self, vocabulary: Any, lark: str) -> None:
        self._vocabulary, self._lark = vocabulary, lark
        self.is_too_slow, self._overrun = False, 0.0
        trial = try_grammar(lark)
        _refuse(trial.error)
        self._compiled_bytes = min(trial.seconds * _BYTES_PER_SECOND, MEMORY_BYTES)
        self._compile_seconds = trial.seconds
        self._compile()
        self._try_out()
        if any("oneOf" in warning for warning in self._start.get_grammar_warnings()):
            warn_once("a schema's oneOf is enforced as anyOf, since its branches may overlap")

    def _compile(self) -> None:
        # The copies are kept here, so that no waiting reply keeps an old lexer alive.
        self.copies = weakref.WeakKeyDictionary[Matcher, Any]()
        self._start: Any = None  # The old lexer is freed before the new one is measured.
        self._start = on_a_large_stack(lambda: new_matcher(self._vocabulary, self._lark))
        self.is_worn, self._resident = False, _resident_bytes()
        self._seconds, self._next_check = 0.0, _GROWTH_BYTES / _BYTES_PER_SECOND

    @property
    def size(self) -> float:
        """The most bytes that it may hold."""
        return self._compiled_bytes + min(self._seconds * _BYTES_PER_SECOND, _GROWTH_BYTES)

    def matcher_of(self, reply: "Matcher") -> Any:
        if self.is_worn:
            self._compile()
            self._charge(self._compile_seconds)
        if reply not in self.copies:
            self.copies[reply] = self._start.deep_copy()
            if reply.tokens:
                self._replay(reply)
        return self.copies[reply]

    def mask(self, matcher: Any) -> bytes:
        began = time.thread_time()
        mask = matcher.compute_bitmask()
        self._charge(seconds := time.thread_time() - began)
        self._seconds += seconds
        # If the process has grown by much, these masks have taken long enough to be the cause.
        if self._seconds > self._next_check:
            self._next_check = self._seconds + _CHECK_SECONDS
            usual = _BYTES_PER_TOKEN * sum(len(reply.tokens) for reply in self.copies)
            self.is_worn = _resident_bytes() - self._resident > _GROWTH_BYTES + usual
        return mask

    def _replay(self, reply: "Matcher") -> None:
        began, resident, matcher = time.thread_time(), _resident_bytes(), self.copies[reply]
        for token in reply.tokens:  # One at a time, so that other threads may run.
            matcher.consume_token(token)
        self._charge(time.thread_time() - began - _REPLAY_SECONDS_PER_TOKEN * len(reply.tokens))
        self._resident += _resident_bytes() - resident  # Another lexer would not save this.

    def _charge(self, seconds: float) -> None:
        self._overrun = max(self._overrun + max(seconds, 0) - MASK_SECONDS, 0)
        self.is_too_slow |= self._overrun > MASK_CREDIT_SECONDS

    def _try_out(self) -> None:
        """Write the start of a reply at random. Most grammars that would fail later fail here."""
        matcher, chance = self._start.deep_copy(), random.Random(0)
        for _ in range(_TRIAL_TOKENS):
            if matcher.is_stopped() or self.is_too_slow or self.is_worn:
                break
            mask = np.frombuffer(self.mask(matcher), np.uint8)
            place = int(chance.choice(np.flatnonzero(mask)))
            bits = [bit for bit in range(8) if mask[place] >> bit & 1]
            matcher.consume_token(8 * place + chance.choice(bits))
        _refuse(matcher.get_error())
        if self.is_too_slow:
            _refuse(f"its masks are over the limit of {MASK_SECONDS * 1e3:.0f} ms a token")
        self._overrun = 0.0


class Matcher:
    """One reply's place in a grammar. It takes no copy of llguidance's until it is first used."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar, self.tokens, self.failed = grammar, array.array("i"), False

    def fork(self) -> "Matcher":
        fork, copies = Matcher(self._grammar), self._grammar.copies
        fork.tokens, fork.failed = self.tokens[:], self.failed
        if self in copies:
            copies[fork] = copies[self].deep_copy()
        return fork

    def accept(self, token: int) -> None:
        self._use(lambda matcher: matcher.consume_token(token))
        self.tokens.append(token)

    def mask(self) -> bytes | None:
        """None if the grammar has run into a limit."""
        return self._use(self._grammar.mask)

    def _use[T](self, call: Callable[[Any], T]) -> T | None:
        """A lexer can fill up with other replies' states, so that gets one more try."""
        for _ in range(2):
            if self.failed or self._grammar.is_too_slow:
                break
            result = call(matcher := self._grammar.matcher_of(self))
            if not (error := matcher.get_error()):
                return result
            self._grammar.is_worn = True
            del matcher
            if "too many states" not in error:
                break
        self.failed = True
        return None


class GrammarCache:
    """The grammars that were used last. Threads that want the same one wait for one compile."""

    def __init__(self) -> None:
        self._entries: dict[str, Future[CompiledGrammar]] = {}  # The oldest first.
        self._lock, self._turns = threading.Lock(), threading.BoundedSemaphore(MAX_WORKERS)

    def get(self, vocabulary: Any, lark: str) -> CompiledGrammar:
        with self._lock:
            entry = self._entries.pop(lark, None)
            known = entry.result() if entry and entry.done() else None
            if is_new := entry is None or bool(known and (known.is_worn or known.is_too_slow)):
                entry = Future()
            assert entry is not None
            self._entries[lark] = entry
        if is_new:
            try:
                with self._turns:
                    entry.set_result(CompiledGrammar(vocabulary, lark))
            except BaseException as error:
                with self._lock:
                    del self._entries[lark]
                entry.set_exception(error)
        compiled = entry.result()
        self._trim()
        return compiled

    def _trim(self) -> None:
        with self._lock:
            sizes = {k: each.result().size for k, each in self._entries.items() if each.done()}
            while len(sizes) > CACHE_ENTRIES or sum(sizes.values()) > CACHE_BYTES:
                del self._entries[oldest := next(iter(sizes))], sizes[oldest]


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _refuse(error: str) -> None:
    if not error:
        return
    cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(error.split()))
    cause = re.split(r" \d+ \| | <state>| <non-verbose/>|; either increase", cause)[0][:200]
    if cause.startswith("NoExtension"):
        cause = "nothing matches it"
    elif "oneOf constraints" in cause:
        cause = "the branches of its oneOf may overlap, which a strict schema cannot allow"
    elif re.search(r"[Tt]oo (many|large|big)|fuel|precomputation|stack level", cause):
        cause = f"it is over a limit of the grammar library: {cause}"
    raise FlashjaxError(f"the schema or grammar cannot be enforced ({cause}); simplify it")
