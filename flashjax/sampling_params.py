"""How a request's tokens are chosen, and when it ends."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from flashjax.errors import (
    FlashjaxError,
    are_integers,
    explaining,
    is_integer,
    is_number,
    require,
    require_integer,
    require_known,
)

_SWITCHES = (
    *("ignore_eos", "strict_schema", "stop_in_reasoning", "include_stop_str_in_output"),
    *("skip_special_tokens", "return_routed_experts"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None
    """The most tokens to generate. By default, to the end of the context."""

    min_tokens: int = 0
    """No end token, stop token or stop string ends the reply within this many tokens."""

    temperature: float = 1.0
    """0 always takes the likeliest token."""

    top_p: float = 1.0
    """Keep the fewest likeliest tokens whose probabilities add up to this."""

    top_k: int = 0
    """Keep this many likeliest tokens; 0 or -1 keeps all."""

    min_p: float = 0.0
    """Drop tokens less likely than this share of the likeliest."""

    seed: int | None = None
    """Makes the sample repeatable, however the request is batched."""

    n: int = 1
    """Completions for each prompt."""

    stop: Sequence[str] = ()
    """End at any of these strings, which are left out of the text."""

    stop_token_ids: Sequence[int] = ()
    """End at any of these tokens, which are left out of the text."""

    stop_in_reasoning: bool = True
    """Whether stop strings apply while the model thinks."""

    include_stop_str_in_output: bool = False
    """Keep the stop string or the stop token in the text."""

    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""

    ignore_eos: bool = False
    """Go on past the model's end token."""

    logprobs: int | None = None
    """Report each generated token's logprob and this many of the likeliest; -1 for all."""

    prompt_logprobs: int | None = None
    """The same for each token of the prompt."""

    return_routed_experts: bool = False
    """Report the experts that each layer chose for each token. The prompt gets no prefix hit."""

    logit_bias: Mapping[int, float] | None = None
    """Added to these tokens' logits."""

    allowed_token_ids: Sequence[int] | None = None
    """Sample only these tokens."""

    bad_words: Sequence[str] = ()
    """Never sample the token that would complete one of these words."""

    presence_penalty: float = 0.0
    """Taken from the logit of each token that has been generated."""

    frequency_penalty: float = 0.0
    """Taken from a token's logit for each time that it has been generated."""

    repetition_penalty: float = 1.0
    """Divides positive logits, and multiplies negative ones, of tokens in the prompt or reply."""

    json_schema: Mapping[str, Any] | str | None = None
    """Structured output: the answer must be JSON that fits this schema; {} allows any JSON."""

    strict_schema: bool = True
    """Refuse a json_schema with a keyword that cannot be enforced. If not, enforce the rest."""

    regex: str | None = None
    """Structured output: the whole answer must match this regex."""

    choices: Sequence[str] | None = None
    """Structured output: the answer must be one of these."""

    thinking_budget: int | None = None
    """Close the reasoning after this many tokens."""

    truncate_prompt_tokens: int | None = None
    """Keep only this many of the prompt's last tokens; -1 keeps as many as leave the reply room."""

    cache_salt: str | None = None
    """Share cached prefixes only with requests that have the same salt."""

    def __new__(cls, **fields: Any) -> Self:
        require_known("sampling parameter", fields, cls.__dataclass_fields__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        require_integer("max_tokens", self.max_tokens, 1, optional=True)
        require_integer("min_tokens", self.min_tokens, 0)
        require_integer("top_k", self.top_k, -1, optional=True)
        require_integer("n", self.n, 1)
        require_integer("logprobs", self.logprobs, -1, optional=True)
        require_integer("prompt_logprobs", self.prompt_logprobs, -1, optional=True)
        self._check("seed", self.seed is None or is_integer(self.seed), "an integer")
        kept = self.truncate_prompt_tokens
        counts = kept is None or (is_integer(kept) and (kept > 0 or kept == -1))
        self._check("truncate_prompt_tokens", counts, "an integer of at least 1, or -1")
        for name in _SWITCHES:
            self._check(name, isinstance(getattr(self, name), bool), "True or False")
        fits = self.max_tokens is None or self.min_tokens <= self.max_tokens
        self._check("min_tokens", fits, f"at most max_tokens, {self.max_tokens}")
        for name, holds, wanted in (
            ("temperature", lambda x: x >= 0, "of at least 0"),
            ("top_p", lambda x: 0 < x <= 1, "above 0 and at most 1"),
            ("min_p", lambda x: 0 <= x <= 1, "from 0 to 1"),
            ("presence_penalty", lambda x: -2 <= x <= 2, "from -2 to 2"),
            ("frequency_penalty", lambda x: -2 <= x <= 2, "from -2 to 2"),
            ("repetition_penalty", lambda x: x > 0, "above 0"),
        ):
            value = getattr(self, name)
            self._check(name, is_number(value) and holds(value), f"a number {wanted}")

        self._check_structured_output()
        self._set_texts("stop", bool)
        self._set_texts("bad_words", str.strip)
        self._set_token_ids("stop_token_ids")
        if self.allowed_token_ids is not None:
            self._set_token_ids("allowed_token_ids")
            self._check("allowed_token_ids", self.allowed_token_ids, "at least one token id")
        if (bias := self.logit_bias) is not None:
            valid = isinstance(bias, Mapping) and all(map(_is_bias, bias.keys(), bias.values()))
            self._check("logit_bias", valid, "a mapping from token ids to finite numbers")
            clipped = {int(token): float(max(min(b, 1e300), -1e300)) for token, b in bias.items()}
            object.__setattr__(self, "logit_bias", clipped)

    def _set_texts(self, name: str, holds: Callable[[str], Any]) -> None:
        texts = _as_tuple(getattr(self, name))
        self._check(name, all(isinstance(s, str) and holds(s) for s in texts), "non-empty strings")
        object.__setattr__(self, name, texts)

    def _set_token_ids(self, name: str) -> None:
        ids = _as_tuple(getattr(self, name))
        self._check(name, are_integers(ids), "token ids")
        object.__setattr__(self, name, tuple(map(int, ids)))

    def _check_structured_output(self) -> None:
        require_integer("thinking_budget", self.thinking_budget, 0, optional=True)
        for name in "regex", "cache_salt":
            self._check(name, isinstance(getattr(self, name), str | None), "text")
        formats = "json_schema", "regex", "choices"
        if len(given := [name for name in formats if getattr(self, name) is not None]) > 1:
            names = " and ".join(given)
            raise FlashjaxError(f"{names} are both set; an answer can follow only one")
        if self.choices is not None:
            choices = () if isinstance(self.choices, str) else _as_tuple(self.choices)
            texts = choices and all(isinstance(choice, str) and choice for choice in choices)
            self._check("choices", texts, "a list of non-empty strings")
            object.__setattr__(self, "choices", choices)
        if (schema := self.json_schema) is not None:
            failures = TypeError, ValueError, RecursionError
            with explaining("json_schema is not JSON", "fix it", *failures):
                schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
            self._check("json_schema", isinstance(schema, dict), "a JSON Schema object")
            object.__setattr__(self, "json_schema", schema)

    def _check(self, name: str, holds: Any, wanted: str) -> None:
        require(holds, name, getattr(self, name), wanted)


def _is_bias(token: Any, amount: Any) -> bool:
    is_json_key = isinstance(token, str) and token.isdecimal() and len(token) < 20
    return (is_integer(token) or is_json_key) and is_number(amount)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
