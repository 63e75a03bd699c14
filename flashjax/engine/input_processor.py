"""Checking what a caller passes in, and making requests of it."""

import functools
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.engine.prefix_hash import extend_page_hashes
from flashjax.engine.request import Request
from flashjax.engine.step import Capture
from flashjax.errors import FlashjaxError, PromptTooLong, is_integer, require
from flashjax.inputs.grammars import ToolUse, grammar_for
from flashjax.inputs.images import ImageSource, Span, place_images
from flashjax.inputs.structured_output import GrammarCompiler
from flashjax.inputs.tokenizer import encode
from flashjax.options import Options
from flashjax.planning.limits import SchedulerConfig
from flashjax.sampling_params import SamplingParams

if TYPE_CHECKING:
    from flashjax.inputs.chat import ChatPrompt, ChatTemplate

type Prompt = str | Sequence[int]


class InputProcessor:
    """Checks and tokenizes prompts, and compiles their grammars. Any thread may call it."""

    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, limits: SchedulerConfig, options: Options
    ) -> None:
        self.config, self.tokenizer, self.max_model_len = config, tokenizer, limits.max_model_len
        self.most_tokenized = max(2 * self.max_model_len, 100_000)  # Longer texts are not counted.
        self._block_size, self._options = limits.block_size, options
        self.grammars = GrammarCompiler(config, tokenizer)

    @functools.cached_property
    def chat_template(self) -> "ChatTemplate":
        from flashjax.inputs.chat import ChatTemplate  # Only chats need its large library.

        return ChatTemplate(self.tokenizer, self.config.image_token_id, self.most_tokenized)

    def process_chat(
        self, messages: Any, params: SamplingParams, *options: Any, **named: Any
    ) -> "tuple[Request, ChatPrompt]":
        """For one reply. The options are those of `ChatTemplate.render`."""
        prompt = self.chat_template.render(messages, *options, **named)
        (request,) = self.process(prompt.token_ids, params, prompt.images, prompt.tool_use)
        return request, prompt

    def process(
        self,
        prompt: Prompt,
        params: SamplingParams,
        images: Sequence[ImageSource] = (),
        tool_use: ToolUse | None = None,
        name: str = "the prompt",
    ) -> list[Request]:
        """One request for each of the `n` completions."""
        ids, spans = self._sequence(prompt, images, name, reply_length=max(params.min_tokens, 1))
        self.config.check_token_ids("stop_token_ids", params.stop_token_ids)
        self.config.check_token_ids("logit_bias", params.logit_bias or ())
        grammar = grammar_for(params, tool_use)
        state = self.grammars.make(ids, grammar, params.thinking_budget)
        # Nothing can follow the end of a grammar.
        goes_on = params.ignore_eos and (grammar is None or grammar.on_markup)
        ends = frozenset((*params.stop_token_ids, *(() if goes_on else self.config.eos_token_id)))
        max_length = min(len(ids) + (params.max_tokens or self.max_model_len), self.max_model_len)
        hashes: list[bytes] = []
        requests = [
            Request(
                *(ids, params, max_length, ends, spans, state and state.fork()),
                seed=secrets.randbits(64) if params.seed is None else int(params.seed) + index,
                prompt_page_hashes=hashes,
            )
            for index in range(params.n)
        ]
        if self._options.enable_prefix_caching:  # Here, so that the engine's thread need not.
            extend_page_hashes(hashes, requests[0], len(ids) // self._block_size, self._block_size)
        return requests

    def process_for_capture(
        self, prompt: Prompt, images: Sequence[ImageSource], capture: Capture
    ) -> Request:
        """A request that ends with its prompt."""
        require(is_list(images), "images", images, "a list of paths or Pillow images")
        ids, spans = self._sequence(prompt, images, "the prompt", reply_length=0)
        return Request(ids, SamplingParams(), len(ids), images=spans, capture=capture)

    def _sequence(
        self, prompt: Prompt, images: Sequence[ImageSource], name: str, reply_length: int
    ) -> tuple[list[int], list[Span]]:
        ids, spans = self.expand(prompt, images, name)
        if len(ids) + reply_length > self.max_model_len:
            reply = f" and its reply at least {reply_length}" if reply_length else ""
            size = f"over {len(ids)}" if len(spans) < len(images) else len(ids)
            raise PromptTooLong(
                f"{name} is too long: it has {size} tokens{reply}, but max_model_len is "
                f"{self.max_model_len}; shorten it or raise max_model_len"
            )
        return ids, spans

    def expand(
        self, prompt: Prompt, images: Sequence[ImageSource], name: str
    ) -> tuple[list[int], list[Span]]:
        """Checked ids, with each image's span as far as the context reaches."""
        ids = as_list(prompt)
        if isinstance(prompt, str):
            ids = encode(self.tokenizer, prompt, limit=self.most_tokenized)
        holds = is_list(ids) and all(map(is_integer, ids))
        require(holds, name, prompt, "text or a list of token ids")
        if not ids:
            raise FlashjaxError(f"{name} is empty; give it at least one token")
        self.config.check_token_ids(name, ids)
        ids = [int(token) for token in ids]
        spans: list[Span] = []
        if images:
            vision, placeholder = self.config.vision, self.config.image_token_id
            if vision is None or placeholder is None:
                raise FlashjaxError("this checkpoint has no vision tower; remove the images")
            if self._options.language_model_only:
                raise FlashjaxError("language_model_only is set; unset it or remove the images")
            ids, spans = place_images(ids, images, placeholder, vision, self.max_model_len)
        return ids, spans


def as_list(value: Any) -> Any:
    """An array's values as a list. Anything else is left as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
