"""`LLM`, and the one-line `generate`."""

import asyncio
import contextlib
import copy
import functools
import os
import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np
from jaxtyping import Float32
from tokenizers import Tokenizer

from flashjax.api import jobs
from flashjax.api.mapping import map_items
from flashjax.api.module import LAYOUT_OPTIONS, Model
from flashjax.api.stepper import Stepper
from flashjax.completion import Completion
from flashjax.engine.core import Engine
from flashjax.engine.input_processor import Prompt, as_list, is_list
from flashjax.engine.output_processor import RequestState
from flashjax.engine.replies import Job, Piece, Reply
from flashjax.engine.request import Request
from flashjax.engine.step import Capture, HiddenStates
from flashjax.engine.sync_engine import run_requests, stream_reply
from flashjax.errors import PromptTooLong, are_integers, require, require_known
from flashjax.inputs.images import ImageSource
from flashjax.model.transformer import Transformer
from flashjax.options import DEMO, Options
from flashjax.runtime.profiling import profile
from flashjax.sampling_params import SamplingParams
from flashjax.trace import Trace
from flashjax.utils.notebook import html_table

type Messages = Sequence[Mapping[str, Any]]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Tools = Sequence[Mapping[str, Any]]


class LLM:
    """A model and its engine, for offline inference.

    `model` is "demo", a checkpoint's folder, a Hub id, or a module from `load`. The options are the
    fields of `flashjax.options.Options`. A module keeps its parallel layout unless they name one.
    Any thread may call it, and the calling threads step the engine. Its `engine` is not a stable
    interface.
    """

    def __init__(self, model: Model | Transformer = DEMO, **options: Any) -> None:
        if isinstance(model, Transformer) and options.keys().isdisjoint(LAYOUT_OPTIONS):
            layout = model.execution.mesh.parallel
            own = layout.tensor, layout.data, layout.expert_parallel
            options |= dict(zip(LAYOUT_OPTIONS, own, strict=True))
        self.engine = Engine.from_options(model, Options.from_keywords(options))
        self._stepper = Stepper(self.engine)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """A copy of the model's, so turning on its padding or truncation changes no prompt."""
        return copy.deepcopy(self.engine.input_processor.tokenizer)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[Completion]:
        """Continue texts or lists of token ids as they are, with no template and no BOS.

        `params` is one for all the prompts, or one for each. The result has `n` completions for
        each prompt, in order.
        """
        return self._complete(jobs.for_prompts(self.engine.input_processor, prompts, params))

    @overload
    def chat(self, messages: Messages, *options: Any, **named: Any) -> Completion: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], *options: Any, **named: Any
    ) -> list[Completion]: ...

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        thinking: bool = True,
        reasoning_effort: str | int | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> Any:
        """The `Completion` with the next turn of a conversation, given as OpenAI's message dicts.

        For a list of conversations, or `n` above 1, it is a list, as from `generate`.
        """
        given = thinking, reasoning_effort, tools, tool_choice
        options = dict(zip(jobs.CHAT_OPTIONS, given, strict=True))
        own = jobs.for_chats(
            self.engine.input_processor, messages := as_list(messages), params, options
        )
        return _for_messages(messages, self._complete(own))

    def map(
        self, items: Iterable[Any], params: SamplingParams | None = None, **chat_options: Any
    ) -> Generator[Completion]:
        """`n` completions for each prompt or conversation of any iterable, in order.

        It reads only as far ahead as keeps the engine full. A bad item raises an error with its
        index, once all those before it have been yielded. Closing the generator cancels the rest.
        """
        require_known("chat option", chat_options, jobs.CHAT_OPTIONS)
        is_iterable = isinstance(items, Iterable) or hasattr(items, "__getitem__")
        holds = is_iterable and not isinstance(items, str | bytes | Mapping)
        require(holds, "items", items, "an iterable of prompts or conversations")
        self.engine.check_open()
        params, inputs = jobs.checked(params), self.engine.input_processor
        jobs_for = functools.partial(jobs.for_item, inputs, params=params, options=chat_options)
        return map_items(self.engine, items, jobs_for, params.n)

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> Generator[str]:
        """Pieces of the answer's text as they come. Closing the generator cancels the request.

        Messages are treated as by `chat`, whose options apply; anything else as by `generate`.
        """
        job = jobs.for_stream(self.engine.input_processor, prompt_or_messages, params, chat_options)
        return _texts(stream_reply(self.engine, job))

    async def agenerate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None
    ) -> list[Completion]:
        """`generate`, while the event loop goes on. Cancelling it cancels its requests."""
        inputs = self.engine.input_processor
        return await self._stepper.complete(
            await asyncio.to_thread(jobs.for_prompts, inputs, prompts, params)
        )

    async def achat(
        self, messages: Messages | Sequence[Messages], params: Params = None, **chat_options: Any
    ) -> Any:
        """`chat`, while the event loop goes on. Calls that overlap run in one batch."""
        require_known("chat option", chat_options, jobs.CHAT_OPTIONS)
        inputs, messages = self.engine.input_processor, as_list(messages)
        own = await asyncio.to_thread(jobs.for_chats, inputs, messages, params, chat_options)
        return _for_messages(messages, await self._stepper.complete(own))

    async def astream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> AsyncGenerator[str]:
        """`stream`, for `async for`."""
        given = self.engine.input_processor, prompt_or_messages, params, chat_options
        job = await asyncio.to_thread(jobs.for_stream, *given)
        async with contextlib.aclosing(self._stepper.stream(job)) as texts:
            async for text in texts:
                yield text

    def render(self, messages: Messages, **chat_options: Any) -> list[int]:
        """The token ids of the prompt that `chat` would run, with each image's whole span."""
        require_known("chat option", chat_options, jobs.CHAT_OPTIONS)
        prompt = self.engine.chat_template.render(as_list(messages), **chat_options)
        ids, spans = self.engine.input_processor.expand(
            prompt.token_ids, prompt.images, "the prompt"
        )
        if len(spans) < len(prompt.images):
            raise PromptTooLong("the prompt's images do not fit in max_model_len; leave some out")
        return ids

    def logits(
        self, token_ids: Sequence[int], images: Sequence[ImageSource] = ()
    ) -> Float32[np.ndarray, "tokens vocab"]:
        """Every position's logits, through the engine's own step.

        Each image has one placeholder in `token_ids`, which is expanded to its span.
        """
        request = self.engine.input_processor.process_for_capture(token_ids, images, "logits")
        return np.array(self._run([request])[0].prompt_logprobs)

    def hidden_states(
        self, prompts: Any, layers: Sequence[int] = (-1,), **chat_options: Any
    ) -> list[Float32[np.ndarray, "layers tokens hidden"]]:
        """For each prompt or conversation, what these layers leave in the residual stream.

        That is the mean of its copies. For the last layer, it is the normalised rows that the head
        reads.
        """
        count, wanted = self.engine.input_processor.config.num_hidden_layers, as_list(layers)
        holds = is_list(wanted) and wanted and are_integers(wanted)
        holds = holds and all(-count <= layer < count for layer in wanted)
        require(holds, "layers", layers, f"a list of integers from {-count} to {count - 1}")
        capture, requests = HiddenStates(tuple(int(layer) % count for layer in wanted)), []
        each = [prompts] if jobs.is_chat(prompts, {}) else jobs.listed(prompts)
        for index, prompt in enumerate(each):
            with jobs.naming(f"prompt {index}"):
                requests.append(self._capturing(prompt, capture, chat_options))
        return [state.captured for state in self._run(requests)]

    def trace(
        self, prompt_or_messages: Prompt | Messages, stream: bool = False, **chat_options: Any
    ) -> Trace:
        """What each layer does with each token of a prompt, or of a chat's prompt.

        `stream` adds the residual stream after each layer.
        """
        capture: Capture = "trace_with_residual" if stream else "trace"
        (state,) = self._run([self._capturing(prompt_or_messages, capture, chat_options)])
        ids, tokenizer = state.prompt_token_ids, self.engine.input_processor.tokenizer
        texts = tokenizer.decode_batch([[token] for token in ids], skip_special_tokens=False)
        return Trace(token_ids=np.array(ids, np.int32), tokens=texts, layers=state.captured or [])

    def update_weights(self, module: Transformer) -> None:
        """Serve this module's weights and adapter from now on, with no compile.

        Requests that were made before the call finish first, with the old weights. The prefix
        cache is emptied.
        """
        self.engine.update_weights(module)

    def reset_prefix_cache(self) -> None:
        """Forget the prefixes on the device and in host memory, once running requests end."""
        self.engine.forget_prefixes()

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

    def _complete(self, own: Sequence[Job]) -> list[Completion]:
        pairs = zip(run_requests(self.engine, [job.request for job in own]), own, strict=True)
        return [Reply(self.engine, state, job.chat).completion() for state, job in pairs]

    def _capturing(self, prompt: Any, what: Capture, chat_options: Mapping[str, Any]) -> Request:
        images: Sequence[ImageSource] = ()
        if jobs.is_chat(prompt, chat_options):
            rendered = self.engine.chat_template.render(prompt, **chat_options)
            prompt, images = rendered.token_ids, rendered.images
        return self.engine.input_processor.process_for_capture(prompt, images, what)

    def _run(self, requests: Sequence[Request]) -> list[RequestState]:
        states = run_requests(self.engine, requests)
        self.engine.check_open()
        return states


def _for_messages(messages: Any, completions: list[Completion]) -> Completion | list[Completion]:
    return completions if jobs.is_batch(messages) or len(completions) > 1 else completions[0]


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
    require_known("chat option", chat_options, jobs.CHAT_OPTIONS)
    params = jobs.checked(params)
    require(params.n == 1, "n", params.n, "1 here; LLM.chat takes more")
    is_folder = model != DEMO and os.path.isdir(model)
    with _shared_llm_lock:
        llm = _shared_llm(os.path.realpath(model) if is_folder else os.fspath(model))
    return llm.chat([{"role": "user", "content": prompt}], params, **chat_options).text
