"""What the server's own settings add to a request, or refuse in it."""

import dataclasses
from typing import Any

from flashjax.engine.request import Request
from flashjax.utils.log import warn_once
from serving.errors import ApiError
from serving.protocols.schemas import PRIORITIES, Generation, OpenAIGeneration, StreamOptions
from serving.protocols.served_model import ServedModel


def with_defaults(body: Generation, served: ServedModel) -> Generation:
    settings, most = served.settings, served.settings.max_logprobs
    for name in "logprobs", "top_logprobs", "prompt_logprobs":
        count = getattr(body, name) if name in type(body).model_fields else None
        if type(count) is int and (count < 0 or count > most >= 0):
            wanted = f"from 0 to the limit of {most} (--max-logprobs)" if most >= 0 else "0 or more"
            raise ApiError(400, f"{name} is {count}, but it must be {wanted}", name)
    defaults: dict[str, Any] = dict(served.generation_config.fields)
    is_openai = isinstance(body, OpenAIGeneration)
    if is_openai and settings.return_tokens_as_token_ids:
        defaults["return_tokens_as_token_ids"] = True
    update = {name: value for name, value in defaults.items() if name not in body.model_fields_set}
    if is_openai and settings.force_include_usage:
        update["stream_options"] = StreamOptions(include_usage=True, continuous_usage_stats=True)
    return body.model_copy(update=update) if update else body


def with_priority_and_seeds(
    requests: list[Request], body: Generation, served: ServedModel
) -> list[Request]:
    """They get seeds if the server has one and they have none."""
    priority = body.priority
    if served.settings.scheduling_policy != "priority":
        if priority:
            warn_once("a request's priority has no effect without --scheduling-policy priority")
        priority = 0
    if type(priority) is not int or priority not in PRIORITIES:
        raise ApiError(400, "priority must be an integer of 32 bits; lower goes first", "priority")
    if body.seed is None and (seeds := served.seeds):
        requests = [dataclasses.replace(each, seed=seeds.getrandbits(64)) for each in requests]
    return [dataclasses.replace(r, priority=priority) for r in requests] if priority else requests
