"""Structured output: the grammar bitmasks that say which tokens a reply may take next."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32
from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.inputs.grammars import MARKUP_TOKEN, Grammar
from flashjax.inputs.sandbox import guarded
from flashjax.inputs.sandbox_worker import GRAMMAR

type Mask = UInt32[np.ndarray, " words"]
"""A bit for each token, the first in the lowest place; set if the token is allowed."""


class GrammarCompiler:
    """Compiles grammars for one vocabulary. The input processor owns it; any thread may call it."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.think, self.end_think, self.markup = map(
            tokenizer.token_to_id, ("<think>", "</think>", MARKUP_TOKEN)
        )
        self.only_end_think = self._mask([] if self.end_think is None else [self.end_think])
        self.no_end = ~self._mask(config.eos_token_id)

    def make(
        self, prompt: Sequence[int], grammar: Grammar | None, thinking_budget: int | None
    ) -> "GrammarState | None":
        if grammar is None and thinking_budget is None:
            return None
        marks = (token for token in reversed(prompt) if token in (self.think, self.end_think))
        thinking = self.end_think is not None and next(marks, -1) == self.think
        matcher = self._compile(grammar.lark) if grammar else None
        budget = math.inf if thinking_budget is None else thinking_budget
        return GrammarState(self, matcher, bool(grammar and grammar.on_markup), thinking, budget)

    def starts_in_reasoning(self, prompt: Sequence[int]) -> bool:
        marks = (token for token in reversed(prompt) if token in (self.think, self.end_think))
        return self.end_think is not None and next(marks, -1) == self.think

    def _compile(self, lark: str) -> Any:
        from llguidance import LLMatcher

        vocabulary = self._vocabulary
        matcher = guarded(GRAMMAR, lark, lambda: LLMatcher(vocabulary, lark, log_level=0))
        trial = matcher.deep_copy()  # Some faults show only once the forced text has been written.
        trial.consume_tokens(trial.compute_ff_tokens())
        if not trial.is_stopped() or not trial.is_accepting():
            trial.compute_bitmask()
        if trial.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(trial.get_error().split()))
            cause = re.split(r" \d+ \| | <state>", cause)[0][:200]
            cause = "nothing matches it" if cause.startswith("NoExtension") else cause
            raise FlashjaxError(f"the schema or grammar cannot be enforced ({cause}); simplify it")
        return matcher

    @functools.cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        # A grammar may spell a special token in its text. Renamed, the token cannot stand for it.
        content = json.loads(self._tokenizer.to_str())
        known = content["model"]["vocab"]
        for token in content["added_tokens"]:
            name = token["content"]
            if token["special"] or (name.startswith("<") and name.endswith(">")):
                token["content"] = f"<\ue000{token['id']}>"
                if name in known:
                    known[token["content"]] = known.pop(name)
        ends = list(self._config.eos_token_id)
        return llguidance.LLTokenizer(json.dumps(content), self._config.vocab_size, ends)

    def _mask(self, tokens: Sequence[int]) -> Mask:
        allowed = np.zeros(math.ceil(self._config.vocab_size / 32) * 32, bool)
        allowed[list(tokens)] = True
        return np.packbits(allowed, bitorder="little").view(np.uint32)


@dataclasses.dataclass(eq=False)
class GrammarState:
    """One reply's progress through its unconstrained reasoning, and then through its grammar.

    Its request owns it, and the scheduler calls it under the engine's lock.
    """

    _compiler: GrammarCompiler
    _matcher: Any  # llguidance's, or None if there is only a thinking budget.
    _awaits_markup: bool
    _thinking: bool
    _thinking_tokens_left: float

    def fork(self) -> "GrammarState":
        return dataclasses.replace(self, _matcher=self._matcher and self._matcher.deep_copy())

    @property
    def failed(self) -> bool:
        """The grammar has run into one of the library's limits."""
        return bool(self._matcher and self._matcher.is_error())

    @property
    def failure(self) -> str | None:
        return "its grammar grew too complex; simplify it" if self.failed else None

    def accept(self, token: int) -> None:
        if self._thinking:
            self._thinking = token != self._compiler.end_think
            self._thinking_tokens_left -= 1
        elif self._awaits_markup:
            self._awaits_markup = token != self._compiler.markup
        elif self._matcher:
            self._matcher.consume_token(token)

    def masks(self, drafts: Sequence[int]) -> Iterator[Mask | None]:
        """Bitmasks for the next token and the one after each draft, up to a masked draft token."""
        yield (mask := self._mask())
        ahead = self.fork() if drafts else self
        for token in drafts:
            if mask is not None and not mask[token // 32] >> token % 32 & 1:
                return
            ahead.accept(token)
            yield (mask := ahead._mask())

    def _mask(self) -> Mask | None:
        enforcing = self._matcher and not self._awaits_markup
        if not self._thinking:
            return np.frombuffer(self._matcher.compute_bitmask(), np.uint32) if enforcing else None
        if self._thinking_tokens_left <= 0:
            return self._compiler.only_end_think
        return self._compiler.no_end if enforcing else None  # An answer has to follow.
