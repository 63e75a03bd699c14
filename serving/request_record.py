"""What became of one HTTP request, and its line in the log."""

import dataclasses
import json
import logging
import re
import string
import time
import urllib.parse
import uuid
from collections.abc import Iterable
from typing import Any

from flashjax.utils.log import logger
from serving.errors import ApiError
from serving.fair_share import RequestGroup
from serving.redaction import without_quotations

_LONGEST_ID, _LONGEST_TEXT, _LONGEST_CAUSE = 512, 200, 400
_PLAIN = re.compile(r"[\w./:,@+%-]+", re.ASCII)


def request_id(given: bytes) -> str:
    """The client's id, or a new one. Only printable ASCII is kept as it is."""
    safe = string.punctuation + " "
    return urllib.parse.quote_from_bytes(given[:_LONGEST_ID], safe).strip() or uuid.uuid4().hex


def cause_of(error: ApiError) -> str:
    return without_quotations(error.message)[:_LONGEST_CAUSE]


@dataclasses.dataclass(eq=False)
class RequestRecord:
    """The middleware makes one for each request, and whoever learns something adds it."""

    id: str
    method: str
    path: str
    has_clients_id: bool = False
    arrived: float = dataclasses.field(default_factory=time.monotonic)
    status: int = 500  # Until a response begins.
    cause: str | None = None  # Why it was refused, or why its stream broke off.
    reply_id: str | None = None
    model: str | None = None
    group: RequestGroup | None = None

    def fields(self) -> dict[str, Any]:
        """Times are in seconds. Those that it never reached are left out."""
        fields = {
            "request_id": self.id,
            "method": self.method[:_LONGEST_TEXT],
            "path": self.path[:_LONGEST_TEXT],
            "status": self.status,
            **(_generation_fields(self.group) if self.group and self.group.states else {}),
            "duration": time.monotonic() - self.arrived,
            "reply_id": self.reply_id,
            "cause": self.cause,
        }
        known = ((name, value) for name, value in fields.items() if value is not None)
        return {name: round(v, 4) if isinstance(v, float) else v for name, v in known}

    @property
    def has_failed(self) -> bool:
        return self.status >= 400 or self.cause is not None


def log_request(record: RequestRecord, fields: dict[str, Any]) -> None:
    def shown(value: Any) -> str:
        return text if _PLAIN.fullmatch(text := str(value)) else json.dumps(text)

    line = " ".join(f"{name}={shown(value)}" for name, value in fields.items())
    level = logging.WARNING if record.has_failed else logging.INFO
    logger.log(level, "%s", line, extra={"fields": fields})


def _generation_fields(group: RequestGroup) -> dict[str, Any]:
    """With several sequences, tokens are summed and times are those of the first to get there."""

    def since_arrival(times: Iterable[float | None]) -> float | None:
        first = min(filter(None, times), default=None)
        return first and max(first - group.arrived, 0)

    prompts, stats = group.states[:: group.n], group.stats
    queue_time = since_arrival(each.admitted for each in stats)
    first_token = since_arrival(each.first_token for each in stats)
    decoding = max(each.last_token for each in stats) - group.arrived - (first_token or 0)
    later_tokens = sum(each.tokens - each.first_tokens for each in stats)
    return {
        "finish_reason": ",".join(sorted({s.finish_reason or "abort" for s in group.states})),
        "prompt_tokens": sum(state.prompt_length for state in prompts),
        "cached_tokens": sum(state.num_cached_tokens for state in prompts),
        "completion_tokens": sum(len(state.token_ids) for state in group.states),
        "queue_time": queue_time,
        "time_to_first_token": first_token,
        "tokens_per_second": later_tokens / decoding if later_tokens and decoding > 0 else None,
    }
