"""Checking what a caller passes in, and making requests of it."""

import functools
import secrets
import weakref
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from flashjax.config import ModelConfig, VisionConfig
from flashjax.engine.prefix_hash import extend_page_hashes
from flashjax.engine.request import Request
from flashjax.engine.step import Capture
from flashjax.errors import FlashjaxError, PromptTooLong, are_integers, require
from flashjax.inputs.detokenizer import Vocabulary
from flashjax.inputs.grammars import Grammar, ToolUse, grammar_for
from flashjax.inputs.images import ImageSource, Span, place_images, place_last_images
from flashjax.inputs.structured_output import GrammarCompiler
from flashjax.inputs.token_filter import TokenFilter
from flashjax.inputs.tokenizer import MOST_TOKENS_TO_TRUNCATE, encode
from flashjax.options import Options
from flashjax.planning.limits import SchedulerConfig
from flashjax.sampling_params import SamplingParams

if TYPE_CHECKING:
    from flashjax.inputs.chat import ChatPrompt, ChatTemplate

type Prompt = str | Sequence[int]

MAX_PROMPT_LOGPROBS = 2**25  # For one prompt. As dicts they take about 3 GB.


class InputProcessor:
    """Checks and tokenizes prompts, and compiles their grammars. Any thread may call it."""

    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, limits: SchedulerConfig, options: Options
    ) -> None:
        self.config, self.tokenizer, self.max_model_len = config, tokenizer, limits.max_model_len
        self.most_tokenized = max(2 * self.max_model_len, 100_000)  # Longer texts are not counted.
        self._block_size, self._options = limits.block_size, options
        self.grammars, self.vocabulary = GrammarCompiler(config, tokenizer), Vocabulary(tokenizer)
        self._latest: tuple[Any, ToolUse | None, Any] = lambda: None, None, None

    @functools.cached_property
    def chat_template(self) -> "ChatTemplate":
        from flashjax.inputs.chat import ChatTemplate  # Only chats need its large library.

        return ChatTemplate(self.tokenizer, self.config.image_token_id, self.most_tokenized)

    def process_chat(
        self, messages: Any, params: SamplingParams, *options: Any, **named: Any
    ) -> "tuple[list[Request], ChatPrompt]":
        """The options are those of `ChatTemplate.render`."""
        prompt = self.chat_template.render(
            messages, *options, **named, is_truncated=params.truncate_prompt_tokens is not None
        )
        return self.process(prompt.token_ids, params, prompt.images, prompt.tool_use), prompt

    def process(
        self,
        prompt: Prompt,
        params: SamplingParams,
        images: Sequence[ImageSource] = (),
        tool_use: ToolUse | None = None,
        name: str = "the prompt",
    ) -> list[Request]:
        """One request for each of the `n` completions."""
        return self.process_all({name: prompt}, params, images, tool_use)

    def process_all(
        self,
        prompts: Mapping[str, Prompt],
        params: SamplingParams,
        images: Sequence[ImageSource] = (),
        tool_use: ToolUse | None = None,
    ) -> list[Request]:
        """As `process`, for prompts by their names. What `params` calls for is built only once."""
        sequences = [self._truncated(each, images, name, params) for name, each in prompts.items()]
        token_filter, grammar = self._constraints(params, tool_use)
        # Nothing can follow the end of a grammar.
        goes_on = params.ignore_eos and (grammar is None or grammar.on_markup)
        ends = frozenset((*params.stop_token_ids, *(() if goes_on else self.config.eos_token_id)))
        requests, most = [], self.max_model_len
        for ids, spans in sequences:
            self._check_prompt_logprobs(len(ids), params.prompt_logprobs)
            state = self.grammars.make(ids, grammar, params.thinking_budget)
            waits = not params.stop_in_reasoning and self.grammars.starts_in_reasoning(ids)
            hashes: list[bytes] = []
            for index in range(params.n):
                own = state and state.fork()
                request = Request(
                    *(ids, params, min(len(ids) + (params.max_tokens or most), most), ends, spans),
                    grammar=token_filter.over(own) if token_filter else own,
                    stops_after_token=self.grammars.end_think if waits else None,
                    seed=secrets.randbits(64) if params.seed is None else int(params.seed) + index,
                    prompt_page_hashes=hashes,
                )
                requests.append(request)
            if self._options.enable_prefix_caching:  # Here, so that the engine's thread need not.
                extend_page_hashes(hashes, request, len(ids) // self._block_size, self._block_size)
        return requests

    def _constraints(
        self, params: SamplingParams, tool_use: ToolUse | None
    ) -> tuple[TokenFilter | None, Grammar | None]:
        """The latest are kept, since a dataset's items come one by one with the same parameters."""
        held, held_use, constraints = self._latest
        if held() is not params or repr(held_use) != repr(tool_use):  # 1 is not True.
            for name in "stop_token_ids", "logit_bias", "allowed_token_ids":
                self.config.check_token_ids(name, getattr(params, name) or ())
            token_filter = TokenFilter.of(params, self.tokenizer, self.config)
            constraints = token_filter, grammar_for(params, tool_use)
            self._latest = weakref.ref(params), tool_use, constraints
        return constraints

    def process_for_capture(
        self, prompt: Prompt, images: Sequence[ImageSource], capture: Capture
    ) -> Request:
        """A request that ends with its prompt."""
        require(is_list(images), "images", images, "a list of paths or Pillow images")
        ids, spans = self.expand(prompt, images, "the prompt")
        self._check_length(ids, len(spans) < len(images), "the prompt", reply_length=0)
        return Request(ids, SamplingParams(), len(ids), images=spans, capture=capture)

    def encode(self, text: str, add_special: bool = False, is_truncated: bool = False) -> list[int]:
        limit = max(self.most_tokenized, MOST_TOKENS_TO_TRUNCATE if is_truncated else 0)
        return encode(self.tokenizer, text, add_special, limit)

    def expand(
        self, prompt: Prompt, images: Sequence[ImageSource], name: str
    ) -> tuple[list[int], list[Span]]:
        """Checked ids, with each image's span as far as the context reaches."""
        ids = self._token_ids(prompt, name)
        if not images:
            return ids, []
        return place_images(ids, images, *self._vision(), self.max_model_len)

    def _truncated(
        self, prompt: Prompt, images: Sequence[ImageSource], name: str, params: SamplingParams
    ) -> tuple[list[int], list[Span]]:
        """As `expand`, cut as `params` asks, and with room for the reply."""
        least = max(params.min_tokens, 1)
        if (kept := params.truncate_prompt_tokens) is None:
            if is_list(prompt):  # Before each of perhaps millions of ids is looked at.
                self._check_length(prompt, bool(images), name, least)
            ids, spans = self.expand(prompt, images, name)
            self._check_length(ids, len(spans) < len(images), name, least)
            return ids, spans
        if kept == -1:
            room = self.max_model_len - (params.max_tokens or least)
            kept = room if room > 0 else self.max_model_len // 2
        ids, spans = self._token_ids(prompt, name, is_truncated=True), []
        if images:
            ids, spans = place_last_images(ids, images, *self._vision(), kept)
        self._check_length(ids := ids[-kept:], False, name, least)
        return ids, spans

    def _check_length(self, ids: Sized, is_part: bool, name: str, reply_length: int) -> None:
        if len(ids) + reply_length > self.max_model_len:
            reply = f" and its reply at least {reply_length}" if reply_length else ""
            raise PromptTooLong(
                f"{name} is too long: it has {'over ' * is_part}{len(ids)} tokens{reply}, but "
                f"max_model_len is {self.max_model_len}; shorten it or raise max_model_len"
            )

    def _check_prompt_logprobs(self, length: int, count: int | None) -> None:
        each = self.config.vocab_size if count == -1 else min(count or 0, self.config.vocab_size)
        if length * each > MAX_PROMPT_LOGPROBS:
            raise FlashjaxError(
                f"prompt_logprobs asks for {length * each:,} logprobs, over the limit of "
                f"{MAX_PROMPT_LOGPROBS:,}; ask for fewer, or get an array from `logits`"
            )

    def _token_ids(self, prompt: Prompt, name: str, is_truncated: bool = False) -> list[int]:
        ids = as_list(prompt)
        if isinstance(prompt, str):
            ids = self.encode(prompt, is_truncated=is_truncated)
        require(is_list(ids) and are_integers(ids), name, prompt, "text or a list of token ids")
        if not ids:
            raise FlashjaxError(f"{name} is empty; give it at least one token")
        self.config.check_token_ids(name, ids)
        return list(map(int, ids))

    def _vision(self) -> tuple[int, VisionConfig]:
        vision, placeholder = self.config.vision, self.config.image_token_id
        if vision is None or placeholder is None:
            raise FlashjaxError("this checkpoint has no vision tower; remove the images")
        if self._options.language_model_only:
            raise FlashjaxError("language_model_only is set; unset it or remove the images")
        return placeholder, vision


def as_list(value: Any) -> Any:
    """An array's values as a list. Anything else is left as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
