"""Engram's token classes and n-gram hashes. They depend on token ids alone."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int32, Int64
from tokenizers import Regex, Tokenizer, normalizers

from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError


def token_classes(tokenizer: Tokenizer) -> Int64[np.ndarray, " vocab"]:
    """Each token's class. Tokens that differ only in case, accents or spacing share one."""
    unaccented = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents()]
    one_space = normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")
    fold = normalizers.Sequence([*unaccented, normalizers.Lowercase(), one_space])
    strip = normalizers.Strip()

    def key(token: int) -> str | None:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # Part of a character: only the raw token tells these apart.
            return str(tokenizer.id_to_token(token))
        folded: str = fold.normalize_str(text)
        return folded if folded == " " else strip.normalize_str(folded) or text

    numbers: dict[str | None, int] = {}
    tokens = range(tokenizer.get_vocab_size())
    return np.array([numbers.setdefault(key(token), len(numbers)) for token in tokens], np.int64)


def bucket_primes(config: ModelConfig) -> Int64[np.ndarray, "layers orders heads"]:
    """The size of each head's part of a table: the first primes from `engram_vocab_size` on."""
    shape = (len(config.engram_layer_ids), config.engram_max_ngram_size - 1, config.engram_n_heads)
    numbers = itertools.count(max(config.engram_vocab_size, 2))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return np.fromiter(primes, np.int64, math.prod(shape)).reshape(shape)


def recent_tokens(
    token_ids: Sequence[int], start: int, end: int, images: Iterable[range], lookback: int
) -> Int32[np.ndarray, "tokens lookback"]:
    """Each position's token and those before it, latest first, or -1 where padding stands in."""
    ids = np.full(end - start + lookback - 1, -1, np.int32)
    known = token_ids[max(start - lookback + 1, 0) : end]
    ids[-len(known) :] = known
    recent = ids[np.arange(end - start)[:, None] + np.arange(lookback)[::-1]]
    positions = np.arange(start, end)[:, None]
    for span in images:  # Looking back stops at an image as it does at the sequence's start.
        recent[(positions >= span.start) & (positions - np.arange(lookback) < span.stop)] = -1
    return recent


@dataclasses.dataclass(eq=False)
class NgramHasher:
    classes: Int64[np.ndarray, " vocab"]
    pad_class: int
    multipliers: Int64[np.ndarray, "layers lookback"]
    primes: Int64[np.ndarray, "layers orders heads"]
    offsets: Int64[np.ndarray, "layers orders heads"]

    @classmethod
    def of(cls, config: ModelConfig, tokenizer: Tokenizer) -> "NgramHasher":
        classes, primes = token_classes(tokenizer), bucket_primes(config)
        count = int(classes.max()) + 1
        if count != config.engram_compressed_vocab_size:
            raise FlashjaxError(
                f"the tokenizer gives {count} Engram token classes, but the model was trained with "
                f"{config.engram_compressed_vocab_size} (engram_compressed_vocab_size); "
                "use the tokenizer.json that came with these weights"
            )
        if (sizes := primes.sum((1, 2)).tolist()) != list(config.engram_num_embeddings):
            raise FlashjaxError(
                f"engram_vocab_size gives Engram tables of {sizes} rows, but engram_num_embeddings "
                f"is {list(config.engram_num_embeddings)}; use the checkpoint's own config.json"
            )
        pad_class = int(classes[min(config.engram_pad_token_id, len(classes) - 1)])
        # The embedding may be padded past the tokenizer's last id.
        classes = np.pad(classes, (0, config.vocab_size - len(classes)), constant_values=pad_class)
        bound = (2**63 - 1) // count // 2
        draws = [
            np.random.default_rng(10007 * layer).integers(0, bound, config.engram_max_ngram_size)
            for layer in config.engram_layer_ids
        ]
        ends = primes.reshape(len(primes), -1).cumsum(1).reshape(primes.shape)
        return cls(classes, pad_class, 2 * np.array(draws, np.int64) + 1, primes, ends - primes)

    def row_ids(
        self, token_ids: Sequence[int], start: int, end: int, images: Iterable[range] = ()
    ) -> Int32[np.ndarray, "tokens layers rows"]:
        """The table rows for positions `start` to `end` of a sequence."""
        return self.hash(recent_tokens(token_ids, start, end, images, self.multipliers.shape[1]))

    def hash(
        self, ids: Int32[np.ndarray, "tokens lookback"]
    ) -> Int32[np.ndarray, "tokens layers rows"]:
        """The table rows for what `recent_tokens` gives."""
        recent = np.where(ids < 0, self.pad_class, self.classes[ids])
        hashes = np.bitwise_xor.accumulate(recent[:, None] * self.multipliers, axis=-1)
        rows: np.ndarray = hashes[..., 1:, None] % self.primes + self.offsets
        return rows.reshape(len(ids), len(self.primes), -1).astype(np.int32)
