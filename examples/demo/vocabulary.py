"""The demo's tokenizer. Each fixed span of the chat template is one token."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from random import Random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from checkpoints_convert.synthetic_tokenizer import BOS, CHAT_TOKENS, EOS, PAD, generate_tokenizer
from examples.demo.tasks import LARGEST_FACTOR, Chat, Message, lesson
from flashjax.inputs.chat import ChatTemplate

SIZE = 1920
_MERGED_SIZE = 450
_CHATS = 20_000
_SLOT = "SLOT"
_PIECES = r' ?[\p{L}_]+|-?\d{1,3}|[{\[]?"[":,{}\[\] ]*|[\s\S]'


def train_tokenizer(seed: int) -> Tokenizer:
    """The commonest pieces of the text are tokens. A few merges shorten any other word."""
    rng, fixed = Random(seed), _fixed_spans()
    texts = list(_texts(lesson(rng) for _ in range(_CHATS)))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = Regex("|".join([*map(re.escape, fixed), _PIECES]))
    split = pre_tokenizers.Sequence([pre_tokenizers.Split(pieces, "isolated"), to_bytes])
    counts = Counter(piece for text in texts for piece, _ in split.pre_tokenize_str(text))

    learner = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=_MERGED_SIZE,
        special_tokens=[BOS, EOS, PAD],
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator((piece for piece in counts if piece.isalpha()), trainer)
    learnt = json.loads(learner.to_str())["model"]

    vocabulary, numbers = learnt["vocab"], map(str, range(-9, LARGEST_FACTOR**2 + 1))
    needed = [to_bytes.pre_tokenize_str(piece)[0][0] for piece in (*fixed, *numbers)]
    for piece in needed + [piece for piece, _ in counts.most_common() if not piece.isdigit()]:
        if len(vocabulary) < SIZE - len(CHAT_TOKENS):
            vocabulary.setdefault(piece, len(vocabulary))
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = split
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, PAD])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in CHAT_TOKENS])
    return tokenizer


def _fixed_spans() -> list[str]:
    """What the template writes between its markers and the caller's own words, longest first."""
    call = {"name": _SLOT, "arguments": json.dumps({_SLOT: _SLOT})}
    messages: list[Message] = [
        {"role": "user", "content": _SLOT},
        {"role": "assistant", "tool_calls": [{"id": "call", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "call", "content": _SLOT},
    ]
    schema = {"type": "object", "properties": {_SLOT: {"type": "string"}}, "required": [_SLOT]}
    function = {"name": _SLOT, "description": _SLOT, "parameters": schema}
    letters = generate_tokenizer(300)
    prompt = ChatTemplate(letters, None).render(
        messages, tools=[{"type": "function", "function": function}], schema=schema
    )
    text = letters.decode(prompt.token_ids, skip_special_tokens=False)
    delimiters = "|".join(map(re.escape, (BOS, EOS, *CHAT_TOKENS, _SLOT, "75")))
    spans = re.split(rf"{delimiters}|(?=\n\n## |\n\nYou MUST)|(?<=Schemas\n\n)|(?<=reply:\n)", text)
    return sorted({s for s in spans if len(s) > 1}, key=lambda s: (-len(s), s))


def _texts(chats: Iterable[Chat]) -> Iterator[str]:
    for chat in chats:
        yield from (json.dumps(tool["function"]) for tool in chat.tools or ())
        if chat.schema is not None:
            yield json.dumps(chat.schema or {"type": "json_object"})
        for message in chat.messages:
            content = message["content"]
            parts = [content] if isinstance(content, str) else content
            yield from (part for part in parts if isinstance(part, str))
            yield message.get("reasoning_content", "")
            yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))
