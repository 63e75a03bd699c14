"""Checking what a caller passes in, and making requests of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.engine.request import Request
from flashjax.errors import FlashjaxError, PromptTooLong, is_integer, require
from flashjax.inputs.tokenizer import TextStream, encode
from flashjax.sampling_params import SamplingParams

type Prompt = str | Sequence[int]


class RequestMaker(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer
    max_model_len: int

    def for_reply(self, prompt: Prompt, params: SamplingParams, name: str) -> list[Request]:
        """One request for each of the `n` completions."""
        ids = self._token_ids(prompt, name, reply_length=max(params.min_tokens, 1))
        self.config.check_token_ids("stop_token_ids", params.stop_token_ids)
        self.config.check_token_ids("logit_bias", params.logit_bias or ())
        ends = frozenset(
            (*params.stop_token_ids, *(() if params.ignore_eos else self.config.eos_token_id))
        )
        max_length = min(len(ids) + (params.max_tokens or self.max_model_len), self.max_model_len)
        requests = [
            Request(list(ids), params, max_length, ends, TextStream(self.tokenizer, params.stop))
            for _ in range(params.n)
        ]
        if params.seed is not None:
            for index, request in enumerate(requests):
                request.seed = int(params.seed) + index
        return requests

    def for_logits(self, prompt: Prompt) -> Request:
        ids = self._token_ids(prompt, "the prompt", reply_length=0)
        return Request(ids, SamplingParams(), max_length=len(ids), wants_logits=True)

    def _token_ids(self, prompt: Prompt, name: str, reply_length: int) -> list[int]:
        ids = encode(self.tokenizer, prompt) if isinstance(prompt, str) else as_list(prompt)
        require(
            is_list(ids) and all(map(is_integer, ids)), name, prompt, "text or a list of token ids"
        )
        if not ids:
            raise FlashjaxError(f"{name} is empty; give it at least one token")
        if len(ids) + reply_length > self.max_model_len:
            reply = f" and its reply at least {reply_length}" if reply_length else ""
            raise PromptTooLong(
                f"{name} is too long: it has {len(ids)} tokens{reply}, but max_model_len is "
                f"{self.max_model_len}; shorten it or raise max_model_len"
            )
        self.config.check_token_ids(name, ids)
        return [int(token) for token in ids]


def as_list(value: Any) -> Any:
    """An array's values as a list. Anything else is left as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
