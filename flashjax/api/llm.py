"""The Python interface."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
from jaxtyping import Float32

from flashjax.checkpoint.save import save_module
from flashjax.completion import Completion
from flashjax.engine.core import Engine
from flashjax.engine.input_processor import Prompt, as_list, is_list
from flashjax.engine.loader import Loader, assets_of
from flashjax.engine.output_processor import RequestState
from flashjax.engine.step import Capture
from flashjax.engine.sync_engine import Piece, run_requests, stream_chat, stream_text
from flashjax.errors import is_integer, require, require_known
from flashjax.inputs.images import ImageSource
from flashjax.model.transformer import Transformer
from flashjax.options import DEMO, Options
from flashjax.runtime.profiling import profile
from flashjax.sampling_params import SamplingParams
from flashjax.trace import Trace
from flashjax.utils.notebook import html_table

type Messages = Sequence[Mapping[str, Any]]
type Model = str | os.PathLike[str]
type Tools = Sequence[Mapping[str, Any]]


class LLM:
    """A model and its engine, for offline inference.

    `model` is "demo", a checkpoint's folder, a Hub id, or a module from `load`. The options are the
    fields of `flashjax.options.Options`. Any thread may call it, and the calling threads step the
    engine. Its `engine` is not a stable interface.
    """

    def __init__(self, model: Model | Transformer = DEMO, **options: Any) -> None:
        self.engine = Engine.from_options(model, Options.from_keywords(options))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Continue texts or lists of token ids as they are, with no template and no BOS.

        `params` is one for all the prompts, or one for each. The result has `n` completions for
        each prompt, in order.
        """
        listed = as_list(prompts)
        if isinstance(listed, str) or (is_list(listed) and listed and is_integer(listed[0])):
            listed = [listed]
        require(is_list(listed), "prompts", prompts, "a list of texts or of token-id lists")
        each: Any = params if is_list(params) else [params] * len(listed)
        require(len(each) == len(listed), "len(params)", len(each), f"{len(listed)}, one a prompt")
        names = [f"prompt {i}" for i in range(len(listed))] if len(listed) > 1 else ["the prompt"]
        requests = []
        # Neighbours with the same parameters share a compiled grammar.
        for _, run in itertools.groupby(range(len(listed)), key=lambda index: id(each[index])):
            indices = list(run)
            named = {names[index]: listed[index] for index in indices}
            requests += self.engine.input_processor.process_all(named, _checked(each[indices[0]]))
        return [state.completion() for state in run_requests(self.engine, requests)]

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        thinking: bool = True,
        reasoning_effort: str | int | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> Completion:
        """The next turn of a conversation, given as OpenAI's message dicts."""
        pieces = self._stream_chat(messages, params, thinking, reasoning_effort, tools, tool_choice)
        *_, last = pieces
        return cast(Completion, last.completion)

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> Generator[str]:
        """Pieces of the answer's text as they come. Closing the generator cancels the request.

        Messages are treated as by `chat`, whose options apply; anything else as by `generate`.
        """
        prompt: Any = prompt_or_messages
        if _is_chat(prompt, chat_options):
            return _texts(self._stream_chat(prompt, params, **chat_options))
        (request,) = self.engine.input_processor.process(prompt, _for_one_reply(params))
        return _texts(stream_text(self.engine, request))

    def logits(
        self, token_ids: Sequence[int], images: Sequence[ImageSource] = ()
    ) -> Float32[np.ndarray, "tokens vocab"]:
        """Every position's logits, through the engine's own step.

        Each image has one placeholder in `token_ids`, which is expanded to its span.
        """
        return np.array(self._capture(token_ids, images, "logits").prompt_logprobs)

    def trace(
        self, prompt_or_messages: Prompt | Messages, stream: bool = False, **chat_options: Any
    ) -> Trace:
        """What each layer does with each token of a prompt, or of a chat's prompt.

        `stream` adds the residual stream after each layer.
        """
        prompt: Any = prompt_or_messages
        images: Sequence[ImageSource] = ()
        if _is_chat(prompt, chat_options):
            rendered = self.engine.chat_template.render(prompt, **chat_options)
            prompt, images = rendered.token_ids, rendered.images
        state = self._capture(prompt, images, "trace_with_residual" if stream else "trace")
        ids, tokenizer = state.prompt_token_ids, self.engine.input_processor.tokenizer
        texts = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
        return Trace(token_ids=np.array(ids, np.int32), tokens=texts, layers=state.trace or [])

    def profile(self, folder: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Write an XLA profile of the `with` block to the folder, for XProf and Perfetto."""
        return profile(folder)

    def close(self) -> None:
        """Free the weights and the KV cache. Requests that are still running end with `abort`."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self.engine.description}>"

    def _repr_html_(self) -> str:
        title, facts = self.engine.description
        return html_table({"LLM": title, **facts})

    def _capture(
        self, prompt: Prompt, images: Sequence[ImageSource], what: Capture
    ) -> RequestState:
        request = self.engine.input_processor.process_for_capture(prompt, images, what)
        (state,) = run_requests(self.engine, [request])
        self.engine.check_open()
        return state

    def _stream_chat(
        self, messages: Messages, params: SamplingParams | None, *options: Any, **named: Any
    ) -> Generator[Piece]:
        """Not a generator itself, so bad input is refused before the first piece is read."""
        inputs, params = self.engine.input_processor, _for_one_reply(params)
        return stream_chat(self.engine, *inputs.process_chat(messages, params, *options, **named))


_CHAT_OPTIONS = ("thinking", "reasoning_effort", "tools", "tool_choice")


def _is_chat(prompt: Any, chat_options: Mapping[str, Any]) -> bool:
    require_known("chat option", chat_options, _CHAT_OPTIONS)
    return bool(chat_options or (is_list(prompt) and prompt and isinstance(prompt[0], Mapping)))


def _checked(params: Any) -> SamplingParams:
    require(isinstance(params, SamplingParams | None), "params", params, "a SamplingParams")
    return params or SamplingParams()


def _for_one_reply(params: Any) -> SamplingParams:
    params = _checked(params)
    require(params.n == 1, "n", params.n, "1 in chat and stream; generate takes more")
    return params


def _texts(pieces: Generator[Piece]) -> Generator[str]:
    with contextlib.closing(pieces):
        yield from (piece.text for piece in pieces if piece.text)


_shared_llm = functools.cache(LLM)
_shared_llm_lock = threading.Lock()


def generate(
    prompt: str, model: Model = DEMO, params: SamplingParams | None = None, **chat_options: Any
) -> str:
    """The answer to one message, as from `LLM.chat`. The model stays loaded for later calls."""
    require(isinstance(prompt, str) and prompt, "the prompt", prompt, "text that is not empty")
    require(isinstance(model, str | os.PathLike), "model", model, "a folder or a Hub id")
    require_known("chat option", chat_options, _CHAT_OPTIONS)
    params = _checked(params)
    is_folder = model != DEMO and os.path.isdir(model)
    with _shared_llm_lock:
        llm = _shared_llm(os.path.realpath(model) if is_folder else os.fspath(model))
    return llm.chat([{"role": "user", "content": prompt}], params, **chat_options).text


def load(model: Model = DEMO, dequantize: bool = False, **options: Any) -> Transformer:
    """The model as a plain Flax module: `module(token_ids)` gives logits, with no engine.

    `dequantize` makes every weight a float32 parameter, for gradients. The options are `device`,
    `revision`, `dtype`, `activations`, `kernels`, `engram` and `kv_cache_dtype`. The module has no
    KV cache, and quantizes keys and values only if `kv_cache_dtype` is "packed".
    """
    known = "device", "revision", "dtype", "activations", "kv_cache_dtype", "kernels", "engram"
    require_known("option of load", options, known)
    settings = Options.from_keywords({"kv_cache_dtype": "float32", **options})
    return Loader.from_checkpoint(model, settings, dequantize, for_engine=False).read()


def save(module: Transformer, folder: str | os.PathLike[str]) -> None:
    """Write a module from `load` to a new or empty folder, in DeepSeek's format.

    Float weights are quantized again, so a change too small for MXFP4 or FP8 is lost.
    """
    assets_of(module)
    require(isinstance(folder, str | os.PathLike) and folder, "folder", folder, "a path")
    save_module(module, folder)
