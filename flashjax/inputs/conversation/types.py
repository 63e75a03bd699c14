"""A conversation in the one form that the chat template takes."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from flashjax.errors import FlashjaxError, require
from flashjax.inputs.images import ChatImage

type Object = Mapping[str, Any]
type Part = str | ChatImage
type Role = Literal["system", "user", "assistant", "tool", "latest_reminder"]

type Protocol = Literal["chat", "messages", "responses"]
"""Each takes the forms of all three. They differ where DeepSeek's API renders them differently."""


@dataclasses.dataclass(frozen=True, eq=False)
class ToolDefinition:
    name: str  # As the model sees it: "namespace::name" for a tool in a namespace.
    description: str
    parameters: Any  # A JSON Schema.
    strict: bool = False
    deferred: bool = False  # The prompt shows it only where a message loads it.
    kind: Literal["function", "custom", "tool_search"] = "function"
    namespace: str | None = None


class JsonText(NamedTuple):
    """A value as the prompt spells it, which is far smaller than its Python objects."""

    text: str


@dataclasses.dataclass(eq=False)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, str | JsonText]


@dataclasses.dataclass(eq=False)
class Message:
    role: Role
    parts: list[Part] = dataclasses.field(default_factory=list)
    thoughts: list[str] = dataclasses.field(default_factory=list)  # With their separators.
    calls: list[ToolCall] = dataclasses.field(default_factory=list)
    call_id: str = ""  # The call that a tool's message answers.
    # The tools that a system message loads, or that a tool's message has found.
    tools: list[ToolDefinition] = dataclasses.field(default_factory=list)
    notice: "Message | None" = None  # A system message that stays next to this result.

    @property
    def text(self) -> str:
        return "\n\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_empty(self) -> bool:
        return self.parts in ([], [""])

    @property
    def reasoning(self) -> str:
        return "".join(self.thoughts)

    def add_thought(self, text: str, separator: str) -> None:
        self.thoughts.append(separator + text if self.thoughts else text)

    def absorb(self, other: "Message") -> None:
        """Make one turn of two of the assistant's. An empty text leaves no empty paragraph."""
        if text := other.text:
            self.parts = [] if self.is_empty else self.parts
            self.parts.append(text)
        if other.reasoning:
            self.add_thought(other.reasoning, "\n")
        self.calls += other.calls


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Each call is followed by its result, and no message of the assistant's has an image."""

    messages: list[Message]
    tools: list[ToolDefinition]
    asks_to_continue: bool = False  # Its last message is marked as the start of the reply.


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Name the place in the request, such as `messages[3]`, in any error."""
    try:
        yield
    except FlashjaxError as error:
        raise FlashjaxError(f"{where}: {error}") from None


def check_size(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FlashjaxError(f"the conversation is over the limit of {limit:,} {what}; shorten it")


def text_field(entry: Object, *names: str, required: bool = False) -> str:
    """The first of these fields that is set."""
    for name in names:
        if (value := entry.get(name)) is not None:
            require(isinstance(value, str), name, value, "text")
            return value
    require(not required, names[0], None, "text")
    return ""


def object_field(entry: Object, *names: str) -> Object:
    """The object under one of these names; or the entry itself, as other protocols have it flat."""
    return next((entry[name] for name in names if isinstance(entry.get(name), Mapping)), entry)


def list_field(entry: Object, name: str) -> list[Object]:
    entries = entry.get(name) or []
    holds = isinstance(entries, list | tuple) and all(isinstance(e, Mapping) for e in entries)
    require(holds, name, entries, "a list of objects")
    return list(entries)


def type_of(entry: Object) -> str:
    return text_field(entry, "type").replace("-", "_")
