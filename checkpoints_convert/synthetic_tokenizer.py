"""A synthetic tokenizer of any size, with DeepSeek's chat tokens."""

import itertools
import string

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from flashjax.inputs.tokenizer import IMAGE_TOKEN

BOS, EOS, PAD = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"
CHAT_TOKENS = (
    "<｜System｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
    "<｜latest_reminder｜>",
    IMAGE_TOKEN,
)
_SPACE = "Ġ"  # As byte-level BPE spells it.


def generate_tokenizer(size: int) -> Tokenizer:
    """Byte-level BPE whose merges are the shortest runs of letters, with and without a space."""
    tokens = [BOS, EOS, PAD, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    runs = (
        start + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for start in (_SPACE, "")
    )
    num_merges = size - len(tokens) - len(CHAT_TOKENS)
    merged = list(itertools.islice((run for run in runs if len(run) > 1), num_merges))
    vocabulary = {token: index for index, token in enumerate(tokens + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(run[:-1], run[-1]) for run in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, PAD])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in CHAT_TOKENS])
    return tokenizer
