"""Structured output: the grammar bitmasks that say which tokens a reply may take next."""

import dataclasses
import itertools
import math
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32
from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.inputs.detokenizer import Vocabulary
from flashjax.inputs.grammars import MARKUP_TOKEN, Grammar
from flashjax.inputs.matchers import GrammarCache, Matcher
from flashjax.inputs.tokenizer import encode

type Mask = UInt32[np.ndarray, " words"]
"""A bit for each token, the first in the lowest place; set if the token is allowed."""

_SCAN = 2**14  # Tokens that are searched in one call, during which no other thread runs.


def mask_of(tokens: Sequence[int], vocab_size: int) -> Mask:
    allowed = np.zeros(math.ceil(vocab_size / 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def mask_allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


class GrammarCompiler:
    """Compiles grammars for one vocabulary. The input processor owns it; any thread may call it."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.think, self.end_think, self.markup = map(
            tokenizer.token_to_id, ("<think>", "</think>", MARKUP_TOKEN)
        )
        self.only_end_think = mask_of(
            [] if self.end_think is None else [self.end_think], config.vocab_size
        )
        self.no_end = ~mask_of(config.eos_token_id, config.vocab_size)
        self._cache, self._lock = GrammarCache(), threading.Lock()
        self._vocabulary: Any = None

    def make(
        self, prompt: Sequence[int], grammar: Grammar | None, thinking_budget: int | None
    ) -> "GrammarState | None":
        if grammar is None and thinking_budget is None:
            return None
        matcher = grammar and Matcher(self._cache.get(self._load_vocabulary(), grammar.lark))
        budget = math.inf if thinking_budget is None else thinking_budget
        on_markup = bool(grammar and grammar.on_markup)
        return GrammarState(self, matcher, on_markup, self.starts_in_reasoning(prompt), budget)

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
        spelling = Vocabulary(tokenizer).token_bytes
        self.tokens = [  # llguidance knows a special token by this first byte.
            b"\xff" * (token in special) + spelling(token) for token in range(config.vocab_size)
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
    _matcher: Matcher | None  # None if there is only a thinking budget.
    _awaits_markup: bool
    _thinking: bool
    _thinking_tokens_left: float

    def fork(self) -> "GrammarState":
        return dataclasses.replace(self, _matcher=self._matcher and self._matcher.fork())

    @property
    def failure(self) -> str | None:
        """Why the reply cannot go on, if the grammar has run into a limit."""
        failed = self._matcher and self._matcher.failed
        return "its grammar grew too complex; simplify it" if failed else None

    def accept(self, token: int) -> None:
        if self._thinking:
            self._thinking = token != self._compiler.end_think
            self._thinking_tokens_left -= 1
        elif self._awaits_markup:
            self._awaits_markup = token != self._compiler.markup
        elif self._matcher:
            self._matcher.accept(token)

    def masks(self, drafts: Sequence[int]) -> Iterator[Mask | None]:
        """Bitmasks for the next token and the one after each draft, up to a masked draft token."""
        yield (mask := self._mask())
        ahead = self.fork() if drafts else self
        for token in drafts:
            if mask is not None and not mask_allows(mask, token):
                return
            ahead.accept(token)
            mask = ahead._mask()
            if self._matcher and ahead.failure:  # Or the end that it forces would pass for real.
                self._matcher.failed = True
            yield mask

    def _mask(self) -> Mask | None:
        matcher = None if self._awaits_markup else self._matcher
        if self._thinking:
            if self._thinking_tokens_left <= 0:
                return self._compiler.only_end_think
            return self._compiler.no_end if matcher else None  # An answer has to follow.
        if matcher is None:
            return None
        mask = matcher.mask()
        return ~self._compiler.no_end if mask is None else np.frombuffer(mask, np.uint32)
