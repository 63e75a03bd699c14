"""From a request's fields to `SamplingParams`."""

from typing import Any

from flashjax.sampling_params import SamplingParams
from serving.errors import ApiError
from serving.protocols.schemas import Format, Generation, Object

_OBJECT = {"type": "object"}
_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "min_tokens", "ignore_eos"),
    *("stop_token_ids", "logit_bias", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "cache_salt"),
)


def schema_of(format: Format | None) -> Object | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return {}
    schema = format.json_schema.get("schema", format.schema_)
    if not isinstance(schema, dict):
        raise ApiError(400, "a json_schema format needs a `schema` object; add one")
    return schema


def sampling_params(
    body: Generation, schema: Object | None, stop: list[str] | None = None, **others: Any
) -> SamplingParams:
    """`others` are the parameters that each protocol spells in its own way."""
    structured = body.structured_outputs
    any_object = _OBJECT if structured.json_object else None
    schema = _OBJECT if schema == {} else schema
    given = {
        "json_schema": (schema, structured.json_, body.guided_json, any_object),
        "regex": (structured.regex, body.guided_regex),
        "choices": (structured.choice, body.guided_choice),
    }
    rules = [(name, rule) for name, each in given.items() for rule in each if rule is not None]
    if len(rules) > 1:
        raise ApiError(400, "the request has several formats for its answer; keep one")
    stops = [*(stop or ()), *([body.stop] if isinstance(body.stop, str) else body.stop)]
    if body.thinking_token_budget is not None:
        others["thinking_budget"] = body.thinking_token_budget
    fields: dict[str, Any] = {name: getattr(body, name) for name in _SAME_NAMES} | dict(rules)
    return SamplingParams(stop=[text for text in stops if text], **fields, **others)
