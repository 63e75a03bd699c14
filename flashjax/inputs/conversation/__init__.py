"""The normalising step: what real clients send becomes a conversation like those of training.

A conversation that DeepSeek's own API accepts gets the prompt that it gets there.
"""

from collections.abc import Sequence

from flashjax.errors import require
from flashjax.inputs.conversation.history import HistoryReader
from flashjax.inputs.conversation.pairing import pair_calls
from flashjax.inputs.conversation.tools import ToolSet
from flashjax.inputs.conversation.types import Conversation, Object, Protocol, located


def normalize(
    entries: Sequence[Object],
    tools: Sequence[Object] = (),
    protocol: Protocol = "chat",
    system: str | Sequence[Object | str] | None = None,
) -> Conversation:
    """`entries` are messages or items. `system` is a system prompt that comes apart from them."""
    tool_set, field = ToolSet(tools, protocol), "input" if protocol == "responses" else "messages"
    reader = HistoryReader(protocol, tool_set)
    if system is not None:
        with located("system"):
            reader.read({"role": "system", "content": system}, "system")
    reader.count(len(entries))
    for index, entry in enumerate(entries):
        with located(where := f"{field}[{index}]"):
            reader.read(entry, where)
    messages = pair_calls(reader.messages, sorts_by_id=protocol == "responses")
    require(messages, field, entries, "at least one message long")
    last = entries[-1] if entries else {}
    marked = last.get("prefix") is True or last.get("wo_eos") is True
    return Conversation(messages, tool_set.tools, marked and last.get("role") == "assistant")
