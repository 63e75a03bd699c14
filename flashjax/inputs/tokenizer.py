"""Text to token ids and back."""

import itertools
import math
from pathlib import Path

from tokenizers import Tokenizer, decoders

from flashjax.errors import FlashjaxError, PromptTooLong, explaining

IMAGE_TOKEN = "<｜deepseek_image｜>"
_LONG_TEXT, _PIECE = 2000, 2**16
# Byte-level BPE spells a printable byte as itself, and the others with letters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_OTHERS)}


def read_tokenizer(path: Path) -> Tokenizer:
    failure, fix = f"cannot read the tokenizer {path}", "put the model's tokenizer.json there"
    with explaining(failure, fix, Exception):  # The library raises nothing more specific.
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    # A file may ask for either, and a prompt must reach the model as it was written.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(
    tokenizer: Tokenizer, text: str, add_special: bool = False, limit: float = math.inf
) -> list[int]:
    """The text's ids. `add_special` adds whatever the tokenizer's file says, such as a BOS.

    A text far over `limit` is refused early: tokenising takes 200 times its size in memory.
    """
    check_unicode(text)
    if limit < 0 or _counts_over(tokenizer, text, limit):
        raise PromptTooLong("the prompt is too long, at over twice max_model_len; shorten it")
    if len(text) < _LONG_TEXT:
        return list(tokenizer.encode(text, add_special_tokens=add_special).ids)
    # Only the form for batches lets other threads run meanwhile.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)


def _counts_over(tokenizer: Tokenizer, text: str, limit: float) -> bool:
    """Counts a long text a piece at a time, and stops at the limit."""
    if len(text) <= _PIECE or limit == math.inf:
        return False
    sizes = (len(encode(tokenizer, text[at : at + _PIECE])) for at in range(0, len(text), _PIECE))
    return any(count > limit for count in itertools.accumulate(sizes))


def token_bytes(tokenizer: Tokenizer, token: int, is_added: bool) -> bytes:
    """What a token spells, which may be part of a character."""
    if is_added or not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return tokenizer.decode([token], skip_special_tokens=False).encode()
    return bytes(_BYTE_OF.get(letter, 63) for letter in tokenizer.id_to_token(token) or "")


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FlashjaxError(
            f"the prompt is not valid Unicode near {text[error.start :][:20]!a}; pass it as UTF-8"
        ) from error
