"""Asking a grammar what it allows, with no model."""

import functools
import json
import types

import numpy as np
from conformance import TINY

from flashjax import SamplingParams
from flashjax.inputs.detokenizer import Vocabulary
from flashjax.inputs.grammars import Tool, ToolUse, grammar_for
from flashjax.inputs.structured_output import GrammarCompiler
from flashjax.inputs.tokenizer import read_tokenizer

TOKENIZER = read_tokenizer(TINY / "tokenizer.json")
END = 1


def new_compiler(tokenizer=TOKENIZER):
    config = types.SimpleNamespace(vocab_size=tokenizer.get_vocab_size(), eos_token_id=(END,))
    return GrammarCompiler(config, tokenizer)


compiler = functools.cache(new_compiler)


def answering(schema=None, strict=False, using=None, **params):
    params = SamplingParams(json_schema=schema, strict_schema=strict, **params)
    return (using or compiler()).make([0], grammar_for(params, None), None)


def calling(*tools, required=True, using=None):
    use = ToolUse([Tool(*tool) for tool in tools], required, opened=True, single=True)
    return (using or compiler()).make([0], grammar_for(SamplingParams(), use), None)


def call(name, arguments):
    """A call as the model writes it, after the opening of the block."""
    text = f'<｜DSML｜ invoke name="{name}">\n'
    for key, value in arguments.items():
        written = f'true">{value}' if isinstance(value, str) else f'false">{json.dumps(value)}'
        text += f'<｜DSML｜ parameter name="{key}" string="{written}</｜DSML｜ parameter>\n'
    return f"{text}</｜DSML｜ invoke>\n</｜DSML｜ calls>"


def allows(state, text, tokenizer=TOKENIZER):
    """Whether the masks lead through this text to the end, in any tokens."""
    state, left = state.fork(), text.encode()
    spellings = _spellings(tokenizer)
    while left:
        (mask,) = state.masks(())
        tokens = (spellings.get(left[:size]) for size in range(min(len(left), 40), 0, -1))
        token = next((t for t in tokens if t is not None and mask[t // 32] >> t % 32 & 1), None)
        if token is None:
            break
        state.accept(token)
        left = left[len(_vocabulary(tokenizer).token_bytes(token)) :]
    (mask,) = state.masks(())
    assert not state.failure
    return not left and END in allowed(mask)


_vocabulary = functools.cache(Vocabulary)


@functools.cache
def _spellings(tokenizer):
    tokens = range(tokenizer.get_vocab_size())
    return {_vocabulary(tokenizer).token_bytes(token): token for token in tokens}


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def random_reply(state, chance, length):
    """A reply of random allowed tokens, or None if it has not ended at this length."""
    closers, tokens = [TOKENIZER.token_to_id(token) for token in '"]},'], []
    for _ in range(length):
        (mask,) = state.masks(())
        options = allowed(mask)
        likely = [token for token in closers if token in options and chance.random() < 0.3]
        state.accept(token := int(chance.choice(likely or options)))
        assert not state.failure, TOKENIZER.decode(tokens)
        if token == END:
            return TOKENIZER.decode(tokens)
        tokens.append(token)
    return None
