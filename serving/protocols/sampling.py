"""From a request's fields to `SamplingParams`, and then to the engine's requests."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from flashjax.engine.request import Request
from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.protocols.schemas import Format, Generation, Object, OpenAIGeneration
from serving.protocols.served_model import ServedModel
from serving.settings import MAX_PROMPT_LOGPROBS, MAX_STOPS

_OBJECT = {"type": "object"}
_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos"),
    *("stop_token_ids", "logit_bias", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "cache_salt", "bad_words", "truncate_prompt_tokens"),
    *("include_stop_str_in_output", "skip_special_tokens"),
)


def schema_of(format: Format | None) -> Object | None:
    """The schema that the prompt shows. {} asks for any JSON object."""
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return {}
    schema = format.json_schema.get("schema", format.schema_)
    if not isinstance(schema, dict):
        raise ApiError(400, "a json_schema format needs a `schema` object; add one")
    return schema


def sampling_params(
    served: ServedModel,
    body: Generation,
    format: Format | None,
    max_tokens: int | None,
    stop: Sequence[str] = (),
    thinking_budget: int | None = None,
    **others: Any,
) -> SamplingParams:
    """The arguments after `body` are those that each protocol spells in its own way."""
    stops = [
        text
        for text in (*stop, *([body.stop] if isinstance(body.stop, str) else body.stop))
        if text
    ]
    if len(stops) > MAX_STOPS:
        message = f"there are {len(stops)} stop strings, over the limit of {MAX_STOPS}; send fewer"
        raise ApiError(400, message, "stop")
    budget = thinking_budget if body.thinking_token_budget is None else body.thinking_token_budget
    settings, stops_thinking = served.settings, body.stop_in_reasoning
    fields: dict[str, Any] = {name: getattr(body, name) for name in _SAME_NAMES}
    if body.top_p == 0:  # Only the likeliest token is left.
        fields |= {"top_p": 1, "temperature": min(body.temperature, 0)}
    return SamplingParams(
        max_tokens=served.generation_config.max_tokens(max(max_tokens or 0, 0)),
        stop=stops,
        stop_in_reasoning=settings.stop_in_reasoning if stops_thinking is None else stops_thinking,
        allowed_token_ids=body.allowed_token_ids or None,
        thinking_budget=None if budget == -1 else budget,
        **fields,
        **_structured_output(body, format),
        **others,
    )


def prompt_logprobs_of(body: OpenAIGeneration) -> int | None:
    count = body.prompt_logprobs
    if count and body.stream:
        raise ApiError(400, "prompt_logprobs cannot be streamed; drop one", "prompt_logprobs")
    return None if body.stream else count


def checked(requests: list[Request], max_tokens: int | None) -> list[Request]:
    """Refuse too many logprobs. With `max_tokens` at 0, each request ends with its prompt."""
    if (count := requests[0].params.prompt_logprobs) is not None:
        total = (count + 1) * sum(request.prompt_length for request in requests)
        if total > MAX_PROMPT_LOGPROBS:
            limit = (
                f"over the limit of {MAX_PROMPT_LOGPROBS:,}; ask for fewer, or split the request"
            )
            raise ApiError(400, f"the prompts would have {total:,} logprobs, {limit}")
    if max_tokens == 0:
        return [dataclasses.replace(each, max_length=each.prompt_length) for each in requests]
    return requests


def _structured_output(body: Generation, format: Format | None) -> dict[str, Any]:
    structured, schema = body.structured_outputs, schema_of(format)
    if format and schema == {}:
        schema = format.schema_ or _OBJECT  # llama.cpp takes a schema with json_object.
    any_object = _OBJECT if structured.json_object else None
    given = {
        "json_schema": (schema, structured.json_, body.guided_json, any_object),
        "regex": (structured.regex, body.guided_regex),
        "choices": (structured.choice, body.guided_choice),
    }
    rules = [(name, rule) for name, each in given.items() for rule in each if rule is not None]
    if len(rules) > 1:
        raise ApiError(400, "the request has several formats for its answer; keep one")
    strict = format is not None and (format.strict or format.json_schema.get("strict") is True)
    return dict(rules) | {"strict_schema": strict or structured.disable_fallback}
