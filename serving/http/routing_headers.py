"""The headers by which a router or a gateway steers a request."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flashjax.engine.request import Request
from serving.errors import ApiError
from serving.protocols.schemas import PRIORITIES
from serving.protocols.served_model import ServedModel

_RANK, _PRIORITY = "X-data-parallel-rank", "X-Vllm-Priority"


def steered(
    requests: list[Request], headers: Mapping[str, str], served: ServedModel
) -> list[Request]:
    """The priority here overrules the body's."""
    rank = _integer(headers, _RANK, range(served.engine.limits.ranks))
    has_priorities = served.settings.scheduling_policy == "priority"
    priority = _integer(headers, _PRIORITY, PRIORITIES) if has_priorities else None
    given = {"data_parallel_rank": rank, "priority": priority}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    return [dataclasses.replace(each, **changes) for each in requests] if changes else requests


def _integer(headers: Mapping[str, str], name: str, allowed: range) -> int | None:
    if not (text := headers.get(name)):
        return None
    try:
        if (value := int(text)) in allowed:
            return value
    except ValueError:
        pass
    raise ApiError(400, f"{name} must be an integer from {allowed[0]} to {allowed[-1]}")
