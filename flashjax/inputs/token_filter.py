"""`allowed_token_ids` and `bad_words`, as bitmasks on top of those of a grammar."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.inputs.structured_output import GrammarState, Mask, mask_allows, mask_of
from flashjax.inputs.tokenizer import encode
from flashjax.sampling_params import SamplingParams

MAX_BAD_WORD_CHARACTERS = 100_000  # Of all the words together.
_NONE_LEFT = "allowed_token_ids, bad_words and the format left it no token to take; loosen them"


class _Prefix(NamedTuple):
    """A node in the trie of the bad words' tokens."""

    banned: list[int]  # Each would complete a word.
    longer: dict[int, "_Prefix"]


@dataclasses.dataclass(eq=False)
class TokenFilter:
    """One reply's progress through the bad words. The scheduler calls it as it does a grammar."""

    _allowed: Mask  # Shared by every reply, as the trie is.
    _root: _Prefix
    _endings: Mask  # A grammar or a budget may force the end of the answer or the reasoning.
    _grammar: GrammarState | None = None
    _begun: Sequence[_Prefix] = ()  # The words that the reply's last tokens begin.
    _is_stuck: bool = False

    @classmethod
    def of(cls, params: SamplingParams, tokenizer: Tokenizer, config: ModelConfig) -> Self | None:
        if params.allowed_token_ids is None and not params.bad_words:
            return None
        if sum(map(len, params.bad_words)) > MAX_BAD_WORD_CHARACTERS:
            limit = f"{MAX_BAD_WORD_CHARACTERS:,} characters"
            raise FlashjaxError(f"bad_words is over the limit of {limit} in all; send fewer")
        root, size = _Prefix([], {}), config.vocab_size
        # A word has other tokens after a space than at the start of a line.
        for text in {space + word.lstrip() for word in params.bad_words for space in ("", " ")}:
            node, ids = root, encode(tokenizer, text)
            for token in ids[:-1]:
                node = node.longer.setdefault(token, _Prefix([], {}))
            node.banned.extend(ids[-1:])
        allowed = mask_of(params.allowed_token_ids or range(size), size) & ~mask_of(
            root.banned, size
        )
        if not allowed.any():
            raise FlashjaxError("bad_words rules out all of allowed_token_ids; loosen them")
        endings = *config.eos_token_id, tokenizer.token_to_id("</think>")
        return cls(allowed, root, mask_of([each for each in endings if each is not None], size))

    def over(self, grammar: GrammarState | None) -> Self:
        """A new reply's filter, which also applies this grammar."""
        return dataclasses.replace(self, _grammar=grammar)

    @property
    def failure(self) -> str | None:
        if self._is_stuck:
            return _NONE_LEFT
        return self._grammar.failure if self._grammar else None

    def accept(self, token: int) -> None:
        self._is_stuck = not (
            mask_allows(self._mask(self._begun), token) or mask_allows(self._endings, token)
        )
        self._begun = self._after(self._begun, token)
        if self._grammar:
            self._grammar.accept(token)

    def masks(self, drafts: Sequence[int]) -> Iterator[Mask | None]:
        """As `GrammarState.masks`. With no token left, any is sampled, and `accept` fails it."""
        begun = self._begun
        others = self._grammar.masks(drafts) if self._grammar else [None] * (len(drafts) + 1)
        for other, token in zip(others, [*drafts, None], strict=False):
            mask = self._mask(begun)
            if other is not None and not (mask := mask & other[: len(mask)]).any():
                mask = self._endings & other[: len(mask)]
            yield mask if mask.any() else other
            if token is None or not mask_allows(mask, token):
                return
            begun = self._after(begun, token)

    def _after(self, begun: Sequence[_Prefix], token: int) -> list[_Prefix]:
        return [node.longer[token] for node in (self._root, *begun) if token in node.longer]

    def _mask(self, begun: Sequence[_Prefix]) -> Mask:
        if not (banned := [token for node in begun for token in node.banned]):
            return self._allowed
        mask, (words, bits) = self._allowed.copy(), np.divmod(np.array(banned, np.uint32), 32)
        np.bitwise_and.at(mask, words, ~(np.uint32(1) << bits))
        return mask
