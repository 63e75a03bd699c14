"""The Python interface."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
from jaxtyping import Float32

from flashjax.checkpoint.save import save_module
from flashjax.completion import Completion
from flashjax.engine.build import assemble
from flashjax.engine.input_processor import InputProcessor, Prompt, as_list, is_list
from flashjax.engine.loader import Adopter, Loader, assets_of
from flashjax.engine.request import Request
from flashjax.engine.runner.trace_capture import Recording
from flashjax.errors import FlashjaxError, is_integer, require, require_known
from flashjax.inputs.images import ImageSource
from flashjax.model.transformer import Transformer
from flashjax.options import DEMO, Options
from flashjax.planning.memory import choose_limits, engine_bytes
from flashjax.runtime.profiling import profile
from flashjax.sampling_params import SamplingParams
from flashjax.trace import Trace
from flashjax.utils.log import logger, progress
from flashjax.utils.notebook import html_table

if TYPE_CHECKING:
    from flashjax.inputs.chat import ChatTemplate
    from flashjax.inputs.reply_parser import ReplyParser

type Messages = Sequence[Mapping[str, Any]]
type Model = str | os.PathLike[str]
type Tools = Sequence[Mapping[str, Any]]


class Piece(NamedTuple):
    """What a step added to a reply."""

    reasoning: str
    text: str
    completion: Completion | None = None  # In the last piece only.


class LLM:
    """A model with its engine.

    `model` is "demo", a checkpoint's folder, a Hub id, or a module from `load`. The options are
    the fields of `flashjax.options.Options`.
    """

    def __init__(self, model: Model | Transformer = DEMO, **options: Any) -> None:
        self._start(model, Options.from_keywords(options), lambda _: None)

    @classmethod
    def _after(cls, check: Callable[[Self], object], model: Model, settings: Options) -> Self:
        """For a caller who knows its request already: `check` runs before any weight is read."""
        llm = cls.__new__(cls)
        llm._start(model, settings, check)
        return llm

    def _start(
        self, model: Model | Transformer, settings: Options, check: Callable[[Self], object]
    ) -> None:
        loader = (
            Adopter(model, settings) if isinstance(model, Transformer) else Loader(model, settings)
        )
        config = loader.config
        limits = choose_limits(loader.model, settings, loader.free_after_loading)
        takes_images = not settings.language_model_only
        hashed = limits.block_size if settings.enable_prefix_caching else None
        self._requests = InputProcessor(
            config, loader.tokenizer, limits.max_model_len, takes_images, hashed
        )
        check(self)
        module = loader.read(engine_bytes(loader.model, limits))
        execution = module.execution
        self._title = f"{loader.name} on {execution.backend.platform}"
        self._facts = {
            **({"layout": settings.layout.flags} if settings.layout.size > 1 else {}),
            "kernels": execution.backend,
            "dtype": execution.dtype,
            "kv_cache_dtype": settings.kv_cache_dtype,
            "engram": loader.engram,
            "max_model_len": limits.max_model_len,
            "num_pages": limits.num_pages,
            "num_speculative_tokens": limits.num_drafts,
        }
        logger.info(self._summary)
        self._fingerprint = loader.fingerprint(settings, limits.block_size)
        self._engine = assemble(module, loader.hasher, limits, settings, self._fingerprint)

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
        requests = []
        for index, (prompt, its_params) in enumerate(zip(listed, each, strict=True)):
            name = f"prompt {index}" if len(listed) > 1 else "the prompt"
            requests += self._requests.process(prompt, _checked(its_params), name)
        self._finish(requests)
        return [_completion(request) for request in requests]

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
        *_, last = self._chat_pieces(
            messages, params, thinking, reasoning_effort, tools, tool_choice
        )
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
            return _texts(self._chat_pieces(prompt, params, **chat_options))
        return _texts(self._pieces(prompt, params))

    def logits(
        self, token_ids: Sequence[int], images: Sequence[ImageSource] = ()
    ) -> Float32[np.ndarray, "tokens vocab"]:
        """Every position's logits, through the engine's own step.

        Each image has one placeholder in `token_ids`, which is expanded to its span.
        """
        request = self._requests.process_for_capture(token_ids, images)
        request.wants_logits = True
        self._finish([request])
        self._check_open()
        return np.array(request.prompt_scores)

    def trace(
        self, prompt_or_messages: Prompt | Messages, stream: bool = False, **chat_options: Any
    ) -> Trace:
        """What each layer does with each token of a prompt, or of a chat's prompt.

        `stream` adds the residual stream after each layer.
        """
        prompt: Any = prompt_or_messages
        images: Sequence[ImageSource] = ()
        if _is_chat(prompt, chat_options):
            rendered = self._template.render(prompt, **chat_options)
            prompt, images = rendered.token_ids, rendered.images
        request = self._requests.process_for_capture(prompt, images)
        ids, tokenizer = request.token_ids, self._requests.tokenizer
        request.recording = recording = Recording(self._requests.config, len(ids), stream)
        self._finish([request])
        self._check_open()
        texts = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
        return Trace(token_ids=np.array(ids, np.int32), tokens=texts, layers=recording.layers())

    def profile(self, folder: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Write an XLA profile of the `with` block to the folder, for XProf and Perfetto."""
        return profile(folder)

    def close(self) -> None:
        """Free the weights and the cache. Requests that are still running end with `abort`."""
        self._engine.close()
        gc.collect(0)  # JAX lets go of the host buffers that it adopted only at a collection.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the module's globals may be gone already, so `sys` is bound above.
        if hasattr(self, "_engine") and self._engine.runner and not is_finalizing():
            self.close()

    def __repr__(self) -> str:
        return f"<LLM {self._summary}>"

    def _repr_html_(self) -> str:
        return html_table({"LLM": self._title, **self._facts})

    @property
    def _summary(self) -> str:
        return f"{self._title}: {', '.join(f'{k}={value}' for k, value in self._facts.items())}"

    @functools.cached_property
    def _template(self) -> "ChatTemplate":
        from flashjax.inputs.chat import ChatTemplate  # Only chats need its large library.

        maker = self._requests
        return ChatTemplate(maker.tokenizer, maker.config.image_token_id, maker.most_tokenized)

    def _check_open(self) -> None:
        if self._engine.runner is None:
            raise FlashjaxError("this LLM has been closed; make a new one")

    @contextlib.contextmanager
    def _running(self, requests: list[Request]) -> Iterator[None]:
        """However the block ends, Ctrl-C included, the requests leave the engine."""
        self._check_open()
        try:
            self._engine.add(requests)
            yield
        finally:
            self._engine.cancel(requests)

    def _finish(self, requests: list[Request]) -> None:
        with self._running(requests), progress("Generating", len(requests)) as advance:
            unfinished = deque(requests)
            while unfinished:
                self._engine.step()
                # Requests start in order, so only the first few can have ended.
                started = [unfinished.popleft() for _ in range(min(len(unfinished), _WATCHED))]
                going = [request for request in started if not request.finish_reason]
                unfinished.extendleft(reversed(going))
                advance(len(started) - len(going))

    def _chat_pieces(
        self, messages: Messages, params: SamplingParams | None, *options: Any, **named: Any
    ) -> Generator[Piece]:
        from flashjax.inputs.reply_parser import ReplyParser

        prompt = self._template.render(messages, *options, **named)
        pieces = self._pieces(prompt.token_ids, params, prompt.images, prompt.tool_use)
        return _parsed(pieces, ReplyParser(prompt))

    def _pieces(
        self, prompt: Prompt, params: SamplingParams | None, *extras: Any
    ) -> Generator[Piece]:
        """Bad input is refused now, and not when the first piece is asked for."""
        params = _checked(params)
        require(params.n == 1, "n", params.n, "1 in chat and stream; generate takes more")
        (request,) = self._requests.process(prompt, params, "the prompt", *extras)
        return self._raw_pieces(request)

    def _raw_pieces(self, request: Request) -> Generator[Piece]:
        text, sent = request.text, 0
        assert text is not None
        with self._running([request]):
            while not request.finish_reason:
                self._engine.step()
                if piece := text.stable_text[sent:]:
                    sent += len(piece)
                    yield Piece("", piece)
        yield Piece("", text.text[sent:], _completion(request))


_WATCHED = 1024
_CHAT_OPTIONS = ("thinking", "reasoning_effort", "tools", "tool_choice")


def _is_chat(prompt: Any, chat_options: Mapping[str, Any]) -> bool:
    require_known("chat option", chat_options, _CHAT_OPTIONS)
    return bool(chat_options or (is_list(prompt) and prompt and isinstance(prompt[0], Mapping)))


def _checked(params: Any) -> SamplingParams:
    require(isinstance(params, SamplingParams | None), "params", params, "a SamplingParams")
    return params or SamplingParams()


def _completion(request: Request) -> Completion:
    assert request.text is not None
    assert request.finish_reason is not None
    params = request.params
    prompt_logprobs: list[Any] = [None, *request.prompt_scores]
    return Completion(
        text=request.text.text,
        token_ids=request.token_ids[request.prompt_length :],
        finish_reason=request.finish_reason,
        prompt_tokens=request.prompt_length,
        logprobs=None if params.logprobs is None else request.logprobs,
        prompt_logprobs=None if params.prompt_logprobs is None else prompt_logprobs,
        cached_tokens=request.cached or 0,
        drafted_tokens=request.drafted,
        accepted_tokens=request.accepted,
    )


def _parsed(pieces: Generator[Piece], parser: "ReplyParser") -> Generator[Piece]:
    with contextlib.closing(pieces):
        for _, text, completion in pieces:
            reasoning, answer = parser.push(text, last=completion is not None)
            if completion is not None:
                calls = parser.tool_calls() if completion.finish_reason == "stop" else []
                completion = dataclasses.replace(
                    completion,
                    text=parser.answer,
                    reasoning=parser.reasoning,
                    tool_calls=calls,
                    finish_reason="tool_calls" if calls else completion.finish_reason,
                )
            yield Piece(reasoning, answer, completion)


def _texts(pieces: Generator[Piece]) -> Generator[str]:
    with contextlib.closing(pieces):
        yield from (piece.text for piece in pieces if piece.text)


_shared_llm = functools.cache(LLM)
_shared_llm_lock = threading.Lock()


def generate(
    prompt: str, model: Model = DEMO, params: SamplingParams | None = None, **chat_options: Any
) -> str:
    """The answer to one chat message. The model stays loaded for later calls."""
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
    `revision`, `dtype`, `kernels`, `engram` and `kv_cache_dtype`. The module keeps no cache, so it
    rounds keys and values only if that is "packed".
    """
    known = "device", "revision", "dtype", "kv_cache_dtype", "kernels", "engram"
    require_known("option of load", options, known)
    settings = Options.from_keywords({"kv_cache_dtype": "float32", **options})
    return Loader(model, settings, dequantize, for_engine=False).read()


def save(module: Transformer, folder: str | os.PathLike[str]) -> None:
    """Write a module from `load` to a new or empty folder, in the release's format.

    Float weights are packed again, so a change too small for MXFP4 or FP8 is lost.
    """
    assets_of(module)
    require(isinstance(folder, str | os.PathLike) and folder, "folder", folder, "a path")
    save_module(module, folder)
