"""The base class and the helpers that the protocols share."""

import abc
import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from flashjax.engine.output_processor import OutputDelta, RequestState
from flashjax.engine.request import Request
from serving.errors import ApiError
from serving.protocols.json_writer import json_pieces
from serving.protocols.schemas import Generation, Object
from serving.protocols.served_model import ServedModel
from serving.protocols.server_policy import with_defaults, with_priority_and_seeds

DONE = "data: [DONE]\n\n"


class RequestHandler(abc.ABC):
    """One request to a generation route: it owns the engine requests, and writes the response.

    It is made on an input thread, as that tokenizes and decodes images. After that, one thread at a
    time calls it: usually the event loop.
    """

    Body: ClassVar[type[Generation]]
    id_prefix: ClassVar[str]
    keep_alive: ClassVar[str] = ": keep-alive\n\n"

    def __init__(self, served: ServedModel, content: Object) -> None:
        self.served, self.body = served, with_defaults(self.Body.read(content), served)
        self.model = served.name_for(self.body.model)
        self.id, self.created = self.id_prefix + secrets.token_hex(12), int(time.time())
        self.requests = with_priority_and_seeds(self.prepare(self.body), self.body, served)
        self.states: list[RequestState] = []  # Grows as the requests are added to the engine.

    @abc.abstractmethod
    def prepare(self, body: Any) -> list[Request]: ...

    @abc.abstractmethod
    def events(self) -> Iterator[str]:
        """Pieces of the server-sent events for what is new, and of the closing ones at the end."""

    @abc.abstractmethod
    def full_response(self) -> Object:
        """The non-streaming response, for `json_writer`, once every sequence has finished."""

    def error_event(self, error: ApiError) -> str:
        return "".join(event(error.body(""))) + DONE

    @property
    def ended(self) -> bool:
        has_all = len(self.states) == len(self.requests)
        return has_all and all(state.is_read_to_end for state in self.states)

    def deltas(self) -> Iterator[tuple[int, OutputDelta]]:
        for index, state in enumerate(self.states):
            delta = state.take_delta()
            if state.finish_reason == "abort":
                raise state.error or ApiError(503, "the server stopped before the reply ended")
            if delta:
                yield index, delta

    def usage(self, n: int) -> Object:
        """Token usage in OpenAI's form. A prompt counts once, however many completions it has."""
        prompts = self.states[::n]
        prompt = sum(state.prompt_length for state in prompts)
        completion = sum(state.num_read_tokens for state in self.states)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.num_cached_tokens for s in prompts)},
        }


def event(data: Object, name: str | None = None) -> Iterator[str]:
    yield f"event: {name}\ndata: " if name else "data: "
    yield from json_pieces(data)
    yield "\n\n"
