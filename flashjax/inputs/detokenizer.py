"""Incremental detokenization, in time that is linear in the reply."""

import codecs
import functools
import itertools
import re
import threading
from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer, decoders

from flashjax.inputs.stop_strings import StopChecker
from flashjax.sampling_params import SamplingParams

_ENDING = 8  # The last bytes of a stop string, which are looked for before anything is decoded.
# Byte-level BPE spells a printable byte as itself, and the others with letters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_OTHERS)}


class Vocabulary:
    """What each of a tokenizer's tokens spells. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self.special = {token for token, added in self._added.items() if added.special}
        self.is_byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        self.token_bytes = functools.cache(self._token_bytes)

    def _token_bytes(self, token: int) -> bytes:
        """They may be part of a character."""
        if token in self._added or not self.is_byte_level:
            return self.tokenizer.decode([token], skip_special_tokens=False).encode()
        return bytes(_BYTE_OF.get(letter, 63) for letter in self.tokenizer.id_to_token(token) or "")


class TokenDecoder:
    """Turns tokens into text one at a time, and holds back the bytes of an unfinished character.

    The library's stream takes quadratic time over a run of invalid bytes or of special tokens, so
    it serves only tokenizers that are not byte-level.
    """

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special if skip_special_tokens else ()
        self._bytes = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stream = None if vocabulary.is_byte_level else decoders.DecodeStream()

    def step(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if self._stream:
            return self._stream.step(self._vocabulary.tokenizer, token) or ""
        return self._bytes.decode(self._vocabulary.token_bytes(token))

    def decode(self, tokens: Sequence[int]) -> str:
        """As `step` on each token."""
        if self._stream:
            return "".join(map(self.step, tokens))
        return self._bytes.decode(b"".join(self.spellings(tokens)))

    def spellings(self, tokens: Sequence[int]) -> list[bytes]:
        spelling, skipped = self._vocabulary.token_bytes, self._skipped
        return [b"" if token in skipped else spelling(token) for token in tokens]

    def end(self) -> str:
        return self._bytes.decode(b"", final=True)


def decode_pieces(vocabulary: Vocabulary, ids: Sequence[int]) -> Iterator[str]:
    """The text of a prompt, which may be too long to hold, with its special tokens."""
    decoder = TokenDecoder(vocabulary, skip_special_tokens=False)
    for piece in itertools.batched(ids, 2048):
        yield decoder.decode(piece)
    yield decoder.end()


class IncrementalDetokenizer:
    """A reply's text as its tokens arrive, cut at the first stop string.

    The thread that steps the engine adds tokens, and the thread that reads the text decodes them.
    Only a token that may complete a stop string is decoded at once, as the next step depends on
    it. Stop strings apply only after the token `stops_after`, if there is one.
    """

    def __init__(
        self, vocabulary: Vocabulary, params: SamplingParams, stops_after: int | None = None
    ) -> None:
        self._decoder = TokenDecoder(vocabulary, params.skip_special_tokens)
        self._stops = StopChecker(params.stop, params.include_stop_str_in_output)
        self._has_stops, self._stops_after = bool(params.stop), stops_after
        endings = [stop[-_ENDING:].encode(errors="replace")[-_ENDING:] for stop in params.stop]
        self._endings = re.compile(b"|".join(map(re.escape, endings)))
        # U+FFFD stands for any invalid bytes, and other tokenizers' spelling depends on context.
        self._any_may_stop = self._has_stops and (
            not vocabulary.is_byte_level or any("\ufffd" in stop[-_ENDING:] for stop in params.stop)
        )
        self.token_ids: list[int] = []  # Tokens that fail `may_stop_at` can simply be appended.
        self._pieces: list[str] = []  # No later stop string can take these back.
        self._num_decoded = self._num_read = 0
        self._ending = self._ended = False
        self._decoding = threading.Lock()

    @property
    def stopped_by(self) -> str | None:
        return self._stops.stopped_by

    def may_stop_at(self, tokens: Sequence[int]) -> bool:
        """Whether the ending of a stop string may come with them."""
        spellings = self._decoder.spellings([*(earlier := self.token_ids[-_ENDING:]), *tokens])
        # If some spell nothing, an ending may have begun before these.
        if b"" in spellings and len(b"".join(spellings[: len(earlier)])) < _ENDING - 1:
            return True
        return self._any_may_stop or self._endings.search(b"".join(spellings)) is not None

    def push(self, token: int, may_stop: bool) -> bool:
        """Add a token, and say whether it completes a stop string."""
        if not (self._has_stops and self.may_stop_at([token])):
            self.token_ids.append(token)
            return False
        with self._decoding:
            self._decode(may_stop=False)
            self.token_ids.append(token)
            return self._decode(may_stop)

    def end(self, may_stop: bool) -> bool:
        """Add all that was held back; the result is as in `push`."""
        if not self._any_may_stop:
            self._ending = True
            return False
        with self._decoding:
            self._ending = True
            return self._decode(may_stop)

    @property
    def text(self) -> str:
        return "".join(self._settled())

    def take_text(self) -> str:
        """The text that has been settled since the last call."""
        new = self._settled()[self._num_read :]
        self._num_read += len(new)
        return "".join(new)

    def _settled(self) -> list[str]:
        with self._decoding:
            self._decode(may_stop=False)
        return self._pieces

    def _decode(self, may_stop: bool) -> bool:
        ending, new = self._ending, self.token_ids[self._num_decoded :]  # Read in this order.
        if self._ended or not (new or ending):
            return False
        self._num_decoded += len(new)
        piece = ""
        if self._stops_after is not None and self._stops_after in new:
            cut, self._stops_after = new.index(self._stops_after) + 1, None
            piece, new = self._decoder.decode(new[:cut]), new[cut:]
        rest = self._decoder.decode(new) + (self._decoder.end() if ending else "")
        if self._has_stops and self._stops_after is None:
            rest = self._stops.feed(rest, may_stop) + (self._stops.held if ending else "")
        self._pieces.append(piece + rest)
        self._ended = ending or bool(self.stopped_by)
        return bool(self.stopped_by)
