"""Making requests of what `LLM`'s callers pass: one prompt or conversation, or a list of them."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flashjax.engine.input_processor import InputProcessor, as_list, is_list
from flashjax.engine.replies import Job
from flashjax.errors import FlashjaxError, is_integer, require, require_known
from flashjax.sampling_params import SamplingParams

CHAT_OPTIONS = ("thinking", "reasoning_effort", "tools", "tool_choice")


def is_chat(prompt: Any, chat_options: Mapping[str, Any]) -> bool:
    require_known("chat option", chat_options, CHAT_OPTIONS)
    return bool(chat_options or (is_list(prompt) and prompt and isinstance(prompt[0], Mapping)))


def is_batch(messages: Any) -> bool:
    return bool(is_list(messages) and messages and is_list(as_list(messages[0])))


def checked(params: Any) -> SamplingParams:
    require(isinstance(params, SamplingParams | None), "params", params, "a SamplingParams")
    return params or SamplingParams()


def listed(prompts: Any) -> Sequence[Any]:
    each = as_list(prompts)
    if isinstance(each, str) or (is_list(each) and each and is_integer(each[0])):
        return [each]
    require(is_list(each), "prompts", prompts, "a list of texts or of token-id lists")
    return each


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """An error in the block says which of many inputs it is about."""
    try:
        yield
    except FlashjaxError as error:
        raise type(error)(f"{name}: {error}") from error.__cause__


def for_prompts(inputs: InputProcessor, prompts: Any, params: Any) -> list[Job]:
    prompts = listed(prompts)
    each = _one_each(params, len(prompts), "prompt")
    names = [f"prompt {i}" for i in range(len(prompts))] if len(prompts) > 1 else ["the prompt"]
    requests = []
    # Neighbours with the same parameters share a compiled grammar.
    for _, run in itertools.groupby(range(len(prompts)), key=lambda index: id(each[index])):
        indices = list(run)
        named = {names[index]: prompts[index] for index in indices}
        requests += inputs.process_all(named, checked(each[indices[0]]))
    return list(map(Job, requests))


def for_chats(
    inputs: InputProcessor, messages: Any, params: Any, options: Mapping[str, Any]
) -> list[Job]:
    """Of one conversation, or of a list of them."""
    if not is_batch(messages):
        return _for_chat(inputs, messages, checked(params), options)
    jobs, each = [], _one_each(params, len(messages), "conversation")
    for index, (own, own_params) in enumerate(zip(messages, each, strict=True)):
        with naming(f"conversation {index}"):
            jobs += _for_chat(inputs, own, checked(own_params), options)
    return jobs


def for_item(
    inputs: InputProcessor, item: Any, params: Any, options: Mapping[str, Any]
) -> list[Job]:
    """Of a prompt or a conversation."""
    if isinstance(item, Mapping):
        raise FlashjaxError(
            "it is a dict, and not a prompt or a list of messages; take one of those from it"
        )
    if is_chat(item := as_list(item), options):
        return _for_chat(inputs, item, checked(params), options)
    return list(map(Job, inputs.process(item, checked(params))))


def for_stream(inputs: InputProcessor, item: Any, params: Any, options: Mapping[str, Any]) -> Job:
    require((n := checked(params).n) == 1, "n", n, "1 in a stream; generate and chat take more")
    (job,) = for_item(inputs, item, params, options)
    return job


def _for_chat(
    inputs: InputProcessor, messages: Any, params: SamplingParams, options: Mapping[str, Any]
) -> list[Job]:
    requests, prompt = inputs.process_chat(as_list(messages), params, **options)
    return [Job(request, prompt) for request in requests]


def _one_each(params: Any, count: int, kind: str) -> Sequence[Any]:
    each = params if is_list(params) else [params] * count
    require(len(each) == count, "len(params)", len(each), f"{count}, one a {kind}")
    return each
