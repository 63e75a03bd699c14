"""What the protocols share."""

import abc
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from flashjax.completion import FinishReason
from flashjax.engine.request import Request
from serving.errors import ApiError
from serving.protocols.schemas import Generation, Object
from serving.protocols.served_model import ServedModel

DONE = "data: [DONE]\n\n"


class OutputDelta(NamedTuple):
    """What a sequence has gained since it was last read."""

    text: str
    tokens: range  # Places in the reply.
    finish_reason: FinishReason | None


class Reader:
    """Follows a sequence that another thread is extending.

    It keeps a place and no queue, so a slow client costs no memory and holds nobody up.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.ended = request, False
        self.characters = self.tokens = 0

    def read(self) -> OutputDelta | None:
        request = self.request
        assert request.text is not None
        reason = request.finish_reason  # First: once it is set, everything else is final.
        if reason == "abort":
            raise request.fault or ApiError(503, "the server stopped before the reply ended")
        text, tokens = request.text.text if reason else request.text.stable_text, request.generated
        if self.ended or not (reason or tokens > self.tokens):
            return None
        delta = OutputDelta(text[self.characters :], range(self.tokens, tokens), reason)
        self.characters += len(delta.text)
        self.tokens, self.ended = tokens, bool(reason)
        return delta


class RequestHandler(abc.ABC):
    """One request to a generation route, and its reply. Making one tokenises and decodes images."""

    Body: ClassVar[type[Generation]]
    id_prefix: ClassVar[str]
    keep_alive: ClassVar[str] = ": keep-alive\n\n"

    def __init__(self, served: ServedModel, content: Object) -> None:
        self.served, self.body = served, self.Body.read(content)
        self.model = served.name_for(self.body.model)
        self.id, self.created = self.id_prefix + secrets.token_hex(12), int(time.time())
        self.requests = self.prepare(self.body)
        self.readers = [Reader(request) for request in self.requests]

    @abc.abstractmethod
    def prepare(self, body: Any) -> list[Request]: ...

    @abc.abstractmethod
    def events(self) -> Iterator[str]:
        """The server-sent events for whatever is new, and the closing ones once all has ended."""

    @abc.abstractmethod
    def full_response(self) -> Object:
        """The reply, once every sequence has finished."""

    def error_event(self, error: ApiError) -> str:
        return event(error.body("")) + DONE

    @property
    def ended(self) -> bool:
        return all(reader.ended for reader in self.readers)

    def deltas(self) -> Iterator[tuple[int, OutputDelta]]:
        for index, reader in enumerate(self.readers):
            if delta := reader.read():
                yield index, delta

    def usage(self, n: int) -> Object:
        """In OpenAI's form. A prompt counts once, however many completions it has."""
        prompts = self.requests[::n]
        prompt = sum(request.prompt_length for request in prompts)
        completion = sum(reader.tokens for reader in self.readers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached or 0 for r in prompts)},
        }


def event(data: Object, name: str | None = None) -> str:
    # ASCII only: some clients split lines at U+2028 and its kin.
    line = f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
    return f"event: {name}\n{line}" if name else line


def finite(logprob: float) -> float:
    """JSON has no infinity and no NaN."""
    return logprob if logprob > -9999 else -9999.0
