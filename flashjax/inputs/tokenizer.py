"""Text to token ids and back."""

import bisect
import functools
import math
from pathlib import Path

from tokenizers import Encoding, Tokenizer

from flashjax.errors import FlashjaxError, PromptTooLong, explaining
from flashjax.inputs.costly_work import run_costly

IMAGE_TOKEN = "<｜deepseek_image｜>"
MOST_TOKENS_TO_TRUNCATE = 2**21
_SECONDS_PER_CHARACTER = 0.3e-6
_LONG_TEXT, _PIECE, _OVERLAP = 2000, 2**16, 2**11  # Characters.
_shared = functools.cache(int)  # One object for each id, so that a token takes 8 bytes and not 40.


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
    """The text's ids. `add_special` adds whatever the tokenizer's file says, such as a BOS."""
    check_unicode(text)
    _check_count(0, limit)
    if not (text or add_special):
        return []
    if len(text) < _LONG_TEXT:
        return list(map(_shared, tokenizer.encode(text, add_special_tokens=add_special).ids))
    if len(text) <= _PIECE or (ids := _in_pieces(tokenizer, text, limit)) is None:
        # Only the forms for batches let other threads run meanwhile.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special)
        return list(map(_shared, encoding.ids))
    if add_special:
        around = tokenizer.encode("a")
        own = [index for index, part in enumerate(around.sequence_ids) if part is not None]
        ids = [*around.ids[: own[0]], *ids, *around.ids[own[-1] + 1 :]]
    return ids


def _in_pieces(tokenizer: Tokenizer, text: str, limit: float) -> list[int] | None:
    """Tokenizing takes 200 times a text's size in memory, so a long one goes a piece at a time.

    The pieces overlap. None means that they disagree, as they do if a tokenizer adds a space.
    """
    ids: list[int] = []
    expected: list[int] = []
    start = 0
    while True:
        piece = text[start : start + _PIECE]
        work = functools.partial(tokenizer.encode_batch, [piece], add_special_tokens=False)
        (encoding,) = run_costly(work, len(piece) * _SECONDS_PER_CHARACTER)
        found, is_last = encoding.ids, start + _PIECE >= len(text)
        if found[: len(expected)] != expected:
            _check_count(len(ids) * len(text) // start, limit)
            return None
        cut = len(found) if is_last else _first_token_from(encoding, _PIECE - _OVERLAP)
        ids += map(_shared, found[:cut])
        _check_count(len(ids), limit)
        if is_last:
            return ids
        if not 0 < cut < len(found):
            return None
        expected = found[cut : (cut + len(found)) // 2]
        start += _start_of(encoding, cut)


def _first_token_from(encoding: Encoding, character: int) -> int:
    """Of the word that is at this character; or of the character, if the word is very long."""
    tokens, start_of = range(len(encoding)), functools.partial(_start_of, encoding)
    token = min(bisect.bisect_left(tokens, character, key=start_of), len(tokens) - 1)
    word = encoding.token_to_word(token) or 0
    first = bisect.bisect_left(tokens, word, key=lambda each: encoding.token_to_word(each) or 0)
    if start_of(first) > character - _OVERLAP:
        return first
    return bisect.bisect_left(tokens, start_of(token), key=start_of)


def _start_of(encoding: Encoding, token: int) -> int:
    return (encoding.token_to_chars(token) or (0, 0))[0]


def _check_count(count: int, limit: float) -> None:
    if count > limit:
        raise PromptTooLong("the prompt is too long, at over twice max_model_len; shorten it")


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FlashjaxError(
            f"the prompt is not valid Unicode near {text[error.start :][:20]!a}; pass it as UTF-8"
        ) from error
