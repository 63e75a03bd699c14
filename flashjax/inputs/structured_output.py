"""Structured output: the grammar bitmasks that say which tokens a reply may take next."""

import array
import dataclasses
import itertools
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32
from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.inputs.grammars import MARKUP_TOKEN, Grammar
from flashjax.inputs.matchers import CompiledGrammar, GrammarCache
from flashjax.inputs.tokenizer import encode, token_bytes

type Mask = UInt32[np.ndarray, " words"]
"""A bit for each token, the first in the lowest place; set if the token is allowed."""

_SCAN = 2**14  # Tokens that are searched in one call, during which no other thread runs.


class GrammarCompiler:
    """Compiles grammars for one vocabulary. The input processor owns it; any thread may call it."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.think, self.end_think, self.markup = map(
            tokenizer.token_to_id, ("<think>", "</think>", MARKUP_TOKEN)
        )
        self.only_end_think = self._mask([] if self.end_think is None else [self.end_think])
        self.no_end = ~self._mask(config.eos_token_id)
        self._cache, self._lock = GrammarCache(), threading.Lock()
        self._vocabulary: Any = None

    def make(
        self, prompt: Sequence[int], grammar: Grammar | None, thinking_budget: int | None
    ) -> "GrammarState | None":
        if grammar is None and thinking_budget is None:
            return None
        compiled = self._cache.get(self._load_vocabulary(), grammar.lark) if grammar else None
        budget = math.inf if thinking_budget is None else thinking_budget
        on_markup = bool(grammar and grammar.on_markup)
        return GrammarState(self, compiled, on_markup, self.starts_in_reasoning(prompt), budget)

    def starts_in_reasoning(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt ends after a `<think>` that it has not closed."""
        marks = {self.think, self.end_think}
        for end in range(len(prompt), 0, -_SCAN) if self.end_think is not None else ():
            if not marks.isdisjoint(piece := prompt[max(end - _SCAN, 0) : end]):
                return bool(next(filter(marks.__contains__, reversed(piece))) == self.think)
        return False

    def _load_vocabulary(self) -> Any:
        import llguidance

        with self._lock:
            if self._vocabulary is None:
                wrapped = llguidance.TokenizerWrapper(_Spellings(self._config, self._tokenizer))
                ends = list(self._config.eos_token_id)
                self._vocabulary = llguidance.LLTokenizer(wrapped, eos_token=ends)
        return self._vocabulary

    def _mask(self, tokens: Sequence[int]) -> Mask:
        allowed = np.zeros(math.ceil(self._config.vocab_size / 32) * 32, bool)
        allowed[list(tokens)] = True
        return np.packbits(allowed, bitorder="little").view(np.uint32)


class _Spellings:
    """Our tokenizer as llguidance takes one. Given the file, it would load 200 MB of its own."""

    bos_token_id = None

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, config.eos_token_id[0]
        added = tokenizer.get_added_tokens_decoder()
        special = {
            token: name
            for token, each in added.items()
            if (name := each.content)[0] + name[-1] == "<>" or each.special
        }
        self.tokens = [  # llguidance knows a special token by this first byte.
            b"\xff" * (token in special) + token_bytes(tokenizer, token, token in added)
            for token in range(config.vocab_size)
        ]
        self._special = set(special)
        self._names = re.compile("|".join(map(re.escape, special.values())) or "(?!)")

    def __call__(self, text: str | bytes) -> list[int]:
        """A grammar may spell a special token in its text. Cut in two, it stays text."""
        text = text.decode() if isinstance(text, bytes) else text
        if self._special.isdisjoint(tokens := encode(self._tokenizer, text)):
            return tokens
        cuts = [0, *(match.start() + 1 for match in self._names.finditer(text)), len(text)]
        pieces = (text[start:end] for start, end in itertools.pairwise(cuts))
        return [token for piece in pieces for token in encode(self._tokenizer, piece)]


@dataclasses.dataclass(eq=False)
class GrammarState:
    """One reply's progress through its unconstrained reasoning, and then through its grammar.

    Its request owns it, and the scheduler calls it under the engine's lock.
    """

    _compiler: GrammarCompiler
    _grammar: CompiledGrammar | None  # None if there is only a thinking budget.
    _awaits_markup: bool
    _thinking: bool
    _thinking_tokens_left: float
    _tokens: "array.array[int]" = dataclasses.field(default_factory=lambda: array.array("i"))
    _matcher: Any = None  # llguidance's, from the first time that the reply needs it.
    _start: Any = None  # What the matcher is a copy of.
    failed: bool = False
    """The grammar has run into a limit."""

    def fork(self) -> "GrammarState":
        matcher = self._matcher and self._matcher.deep_copy()
        return dataclasses.replace(self, _tokens=self._tokens[:], _matcher=matcher)

    def accept(self, token: int) -> None:
        if self._thinking:
            self._thinking = token != self._compiler.end_think
            self._thinking_tokens_left -= 1
        elif self._awaits_markup:
            self._awaits_markup = token != self._compiler.markup
        elif self._grammar:
            self._use(self._grammar, lambda matcher: matcher.consume_token(token))
            self._tokens.append(token)

    def masks(self, drafts: Sequence[int]) -> Iterator[Mask | None]:
        """Bitmasks for the next token and the one after each draft, up to a masked draft token."""
        yield (mask := self._mask())
        ahead = self.fork() if drafts else self
        for token in drafts:
            if mask is not None and not mask[token // 32] >> token % 32 & 1:
                return
            ahead.accept(token)
            yield (mask := ahead._mask())
            self.failed |= ahead.failed  # Its mask allows only the end, which is not a real one.

    def _mask(self) -> Mask | None:
        grammar = None if self._awaits_markup else self._grammar
        if self._thinking:
            if self._thinking_tokens_left <= 0:
                return self._compiler.only_end_think
            return self._compiler.no_end if grammar else None  # An answer has to follow.
        if grammar is None:
            return None
        mask = self._use(grammar, grammar.mask)
        return ~self._compiler.no_end if self.failed else np.frombuffer(mask, np.uint32)

    def _use(self, grammar: CompiledGrammar, call: Callable[[Any], Any]) -> Any:
        """A lexer can fill up with other replies' states, so that gets one more try."""
        for _ in range(2):
            if self.failed or grammar.is_too_slow:
                break
            if (start := grammar.start()) is not self._start:
                self._start, self._matcher = start, grammar.replayed(self._tokens)
            result = call(self._matcher)
            if not self._matcher.is_error():
                return result
            grammar.is_worn = True
            if "too many states" not in self._matcher.get_error():
                break
        self.failed = True
        return None
