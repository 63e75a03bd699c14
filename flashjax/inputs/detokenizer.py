"""Incremental detokenization, with stop strings."""

import threading
from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream


class IncrementalDetokenizer:
    """A reply's text as its tokens arrive, cut at the first stop string.

    The thread that steps the engine pushes tokens. With no stop string, no step has to wait for the
    text, so the thread that reads it decodes it.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, stop: Sequence[str]) -> None:
        self.stopped_by: str | None = None
        self._tokenizer, self._stop = tokenizer, stop
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._text, self._decoded = "", 0
        self._longest_stop = max(map(len, stop), default=0)
        self._ending = self._ended = False
        self._decoding = threading.Lock()

    def push(self, token: int, may_stop: bool) -> bool:
        """Add a token, and say whether it completes a stop string."""
        self._ids.append(token)
        return bool(self._stop) and self._decode(may_stop)

    def end(self, may_stop: bool) -> bool:
        """Add what was held back as a possibly unfinished character; the result is as in `push`."""
        self._ending = True
        return bool(self._stop) and self._decode(may_stop)

    @property
    def text(self) -> str:
        if not self._stop:
            self._decode(may_stop=False)
        return self._text

    @property
    def stable_text(self) -> str:
        """The text that no later stop string can take back."""
        text = self.text  # Read once: another thread may be taking a step.
        for start in range(max(len(text) - self._longest_stop + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return text[:start]
        return text

    def _decode(self, may_stop: bool) -> bool:
        with self._decoding:
            if self._ended:
                return False
            if self._ending:
                self._ended = True
                return self._extend(self._tokenizer.decode(self._ids)[len(self._text) :], may_stop)
            new = self._ids[self._decoded :]
            self._decoded += len(new)
            pieces = (self._decoder.step(self._tokenizer, token) or "" for token in new)
            return self._extend("".join(pieces), may_stop)

    def _extend(self, piece: str, may_stop: bool) -> bool:
        known, text = len(self._text), self._text + piece
        found = [
            (start + len(stop), start, stop)
            for stop in (self._stop if may_stop else ())
            if (start := text.find(stop, max(known - len(stop) + 1, 0))) >= 0
        ]
        _, cut, self.stopped_by = min(found, default=(0, len(text), None))  # The first completed.
        self._text = text[:cut]
        self._ended |= bool(found)
        return bool(found)
