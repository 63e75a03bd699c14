"""Reading a history's messages, blocks and items, from any of the protocols, in their own order."""

import json
import re
from collections.abc import Mapping
from typing import Any

from flashjax.errors import FlashjaxError, is_integer, require
from flashjax.inputs.conversation.arguments import read_arguments
from flashjax.inputs.conversation.parts import (
    IMAGE_NOTICE,
    UnreadablePart,
    as_parts,
    is_part,
    read_part,
    read_result_part,
)
from flashjax.inputs.conversation.tools import ToolSet, qualified_name
from flashjax.inputs.conversation.types import (
    Message,
    Object,
    Protocol,
    Role,
    ToolCall,
    check_size,
    list_field,
    object_field,
    text_field,
    type_of,
)
from flashjax.utils.log import warn_once

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython"), "tool"),
    "latest_reminder": "latest_reminder",
}
_BUILT_IN_CALLS = [
    f"{tool}_call" for tool in ("tool_search", "local_shell", "shell", "apply_patch", "computer")
]
_CLIENT_CALLS = ("function_call", "custom_tool_call", *_BUILT_IN_CALLS)
_CALLS = ("tool_use", "tool_call", *_CLIENT_CALLS)
_RESULTS = ("tool_result", "tool_search_output", *(f"{kind}_output" for kind in _CLIENT_CALLS))
_THOUGHTS = ("thinking", "reasoning", "reasoning_content")
# What a provider's own tools did, and what only the provider can read.
_HOSTED = re.compile(
    r".*_(tool_use|tool_result|call|call_output)|(mcp|redacted|container)_.*|cache_point"
)
_CALL_IDS = "call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId"
_UNTYPED = {
    **dict.fromkeys(("functionCall", "toolUse"), "tool_use"),
    **dict.fromkeys(("functionResponse", "toolResult"), "tool_result"),
    "reasoningContent": "thinking",
    "cachePoint": "cache_point",
}
# It changes with each request, so nothing after it could be cached. The prompt may go on in the
# same line, after the header's `key=value;` pairs.
_BILLING_LINE = re.compile(
    r"\s*+x-anthropic-billing-header:(?:(?:[ \t]*+[\w.-]++=[^;\s]*+;?)++|.*)\s*", re.I
)
_LEFT_OUT = "%s is left out of a history, since its provider alone can read it"
MAX_HISTORY_ITEMS = 60_000


class HistoryReader:
    """Collects `messages`. Calls and their results are put side by side afterwards."""

    def __init__(self, protocol: Protocol, tools: ToolSet) -> None:
        self.messages: list[Message] = []
        self._protocol, self._tools = protocol, tools
        self._current: Message | None = None  # The message that the entry being read adds to.
        self._where, self._has_begun, self._num_items = "", False, 0

    def count(self, more: int) -> None:
        """Each takes a few bytes to send, and about a kilobyte to render."""
        self._num_items += more
        check_size(self._num_items, MAX_HISTORY_ITEMS, "messages, calls, results and parameters")

    def read(self, entry: Object, where: str) -> None:
        self._current, self._where, kind = None, where, _kind_of(entry)
        has_role = "role" in entry and not (self._protocol == "responses" and _is_activity(kind))
        if kind == "additional_tools":
            self._add_tools(entry)
        elif has_role or kind in ("", "message"):
            self._message(entry, text_field(entry, "role", required=True))
        elif kind in ("item_reference", "compaction") and not entry.get("content"):
            fix = "send the items themselves, with store set to false"
            raise FlashjaxError(
                f"an item of type {kind} is not supported, as nothing is stored; {fix}"
            )
        elif not _is_activity(kind):  # Such as a message from another agent.
            if entry.get("content") or is_part(entry) or isinstance(entry.get("text"), str):
                self._message({"content": entry.get("content") or [entry]}, "user")
            else:
                warn_once(_LEFT_OUT, kind)
        else:
            last = self.messages[-1] if self.messages else None
            if last and last.role == "assistant" and (last.is_empty or kind not in _THOUGHTS):
                self._current = last
            self._activity(entry, kind, separator="\n")

    def _message(self, entry: Object, given_role: str) -> None:
        role = _ROLES.get(given_role.lower())
        require(role, "role", given_role, "system, developer, user, assistant or tool")
        assert role is not None
        content, first = entry.get("content"), len(self.messages)
        if content is None and "parts" in entry:
            content = entry["parts"]
        parts = list(map(_in_a_known_form, as_parts(content)))
        if role == "tool" and not any(_kind_of(part) in _RESULTS for part in parts):
            return self._result(entry, content)
        if role == "assistant":
            reasoning = (
                entry.get("reasoning_content") or entry.get("reasoning") or entry.get("thinking")
            )
            self._turn(role).thoughts += filter(None, [_texts_of(reasoning, "\n\n")])
            parts = [*filter(None, parts), *filter(None, [entry.get("refusal")])]
        for part in [*parts, *(_ollama_images(entry) if role == "user" else ())]:
            self._block(part, role)
        if role == "assistant":
            legacy = (
                [entry["function_call"]] if isinstance(entry.get("function_call"), dict) else []
            )
            # LangChain keeps a call both as a block and in the list.
            in_blocks = {call.id for each in self.messages[first:] for call in each.calls} - {""}
            for call in list_field(entry, "tool_calls") or legacy:
                if _id_of(call, "id") not in in_blocks:
                    self._call(call, type_of(call))
        if len(self.messages) == first and role != "tool":
            self._turn(role)
        self._finish(role, first, entry)
        if role == "system":
            self._add_tools(entry)

    def _add_tools(self, entry: Object) -> None:
        """Before anyone has spoken they are ordinary tools. Later ones are shown in place."""
        added = self._tools.add(list_field(entry, "tools"), deferred=self._has_begun)
        if added and self._has_begun:
            self.messages.append(Message("system", tools=added))

    def _block(self, part: Any, role: Role) -> None:
        kind = _kind_of(part)
        if _is_activity(kind):
            return self._activity(part, kind, separator="\n\n")
        if kind in ("tool_addition", "tool_reference"):
            name = text_field(object_field(part, "tool"), "name", "tool_name")
            return self._turn("system").tools.extend(self._tools.named(name))
        role = "user" if role == "tool" else role
        try:
            read = list(read_part(part, self._where))
        except UnreadablePart as unreadable:
            if role != "assistant" and kind != "encrypted_content":
                raise
            warn_once(_LEFT_OUT, kind)
            read = [] if role == "assistant" and not is_part(part) else [unreadable.notice]
        for each in read:
            turn = self._turn(role)
            if not isinstance(each, str) and role in ("assistant", "latest_reminder"):
                warn_once("an image in a past reply is left out, since the model writes none")
                each = IMAGE_NOTICE
            if role == "system" and isinstance(each, str) and (line := _BILLING_LINE.match(each)):
                turn.parts += filter(None, [each[line.end() :]])
            elif each or turn.parts or (role, self._protocol) != ("assistant", "messages"):
                turn.parts.append(each)

    def _finish(self, role: Role, first: int, entry: Object) -> None:
        """What differs by protocol, for the messages that an entry has added from `first` on."""
        added, before = self.messages[first:], self.messages[first - 1] if first else None
        if found := [tool for message in added if message.role == "tool" for tool in message.tools]:
            for message in added:
                message.tools = [] if message.role == "tool" else message.tools
            self.messages.append(Message("system", tools=found))
        if len(added) != 1 or (own := added[0]).role != role:
            return
        if self._protocol == "chat" and role == "system":
            self.messages[first:] = [own] if own.tools or not own.is_empty else []
        elif self._protocol == "responses" and before:
            is_notice = isinstance(entry.get("content"), list) and _is_resize_notice(own)
            if is_notice and before.role == "tool" and not before.notice:
                before.notice = self.messages.pop()
            elif before.role == role == "assistant" and not before.calls:
                before.absorb(self.messages.pop())

    def _activity(self, entry: Object, kind: str, separator: str) -> None:
        """A thought, a call or a result, which may be a block of a message or an item."""
        if kind == "tool_search_output":
            return self._search_result(entry)
        if kind not in (*_THOUGHTS, *_CALLS, *_RESULTS) or entry.get("execution") == "server":
            return warn_once(_LEFT_OUT, kind)
        if kind in _RESULTS:
            outputs = (entry.get(name) for name in ("output", "content", "result", "response"))
            otherwise = "failed" if entry.get("status") == "failed" else None
            self._result(entry, next((each for each in outputs if each is not None), otherwise))
        elif kind in _CALLS:
            self._call(entry, kind)
        elif (thought := _texts_of(entry, "\n")) or kind == "thinking":
            self._turn("assistant").add_thought(thought, separator)

    def _call(self, entry: Object, kind: str) -> None:
        given = object_field(entry, "function", "custom")
        built_in = kind.removesuffix("_call") if kind in _BUILT_IN_CALLS else ""
        name = text_field(given, "name", "toolName") or built_in
        names = "arguments", "input", "args", "action", "operation"
        value = next((given[name] for name in names if given.get(name) is not None), None)
        self.count(2)
        value = {"input": value or ""} if kind.startswith("custom") else value
        arguments = read_arguments(value, self.count)
        call = ToolCall(_id_of(entry, *_CALL_IDS, "id"), qualified_name(entry, name), arguments)
        self._turn("assistant").calls.append(call)

    def _result(self, entry: Object, content: Any) -> None:
        self._start(result := Message("tool", call_id=_id_of(entry, *_CALL_IDS)))
        parts = as_parts(content)
        holds_data = any(not (isinstance(part, str) or is_part(part)) for part in parts)
        if holds_data and not any(is_part(p) or _kind_of(p) == "tool_reference" for p in parts):
            parts = [content]  # Shown whole, as JSON.
        for part in parts:
            if _kind_of(part) == "tool_reference":
                result.parts.append(name := text_field(part, "tool_name"))
                result.tools += self._tools.named(name)
            else:
                result.parts += read_result_part(part, self._where)

    def _search_result(self, entry: Object) -> None:
        listed = list_field(entry, "tools")
        found = self._tools.add(listed, deferred=True)
        if entry.get("execution") == "server":
            self.messages += [Message("system", tools=found)] if found else []
            return
        self._result(entry, _as_search_result(listed))
        self.messages[-1].tools = found

    def _turn(self, role: Role) -> Message:
        if not self._current or self._current.role != role:
            return self._start(Message(role))
        return self._current

    def _start(self, message: Message) -> Message:
        self.count(self._current is not None)  # An entry's first message has been counted.
        self.messages.append(message)
        self._current, self._has_begun = message, self._has_begun or message.role != "system"
        return message


def _is_activity(kind: str) -> bool:
    return kind in (*_THOUGHTS, *_CALLS, *_RESULTS) or bool(_HOSTED.fullmatch(kind[:100]))


def _kind_of(part: Any) -> str:
    return type_of(part) if isinstance(part, Mapping) and isinstance(part.get("type"), str) else ""


def _id_of(entry: Object, *names: str) -> str:
    ids = (entry.get(name) for name in names)
    return str(next((id for id in ids if isinstance(id, str) or is_integer(id)), ""))


def _texts_of(thought: Any, separator: str) -> str:
    """A thought's text, however it is wrapped. A summary is not the model's own reasoning."""
    if isinstance(thought, Mapping):
        inner = map(thought.get, (*_THOUGHTS, "text", "reasoningText", "content"))
        return _texts_of(next(filter(None, inner), None), separator)
    if isinstance(thought, list | tuple):
        return separator.join(_texts_of(each, separator) for each in thought)
    return thought if isinstance(thought, str) else ""


def _in_a_known_form(part: Any) -> Any:
    """Gemini and Bedrock put a block under its name, where the others give it a type."""
    if isinstance(part, Mapping) and "type" not in part:
        for name, kind in _UNTYPED.items():
            if isinstance(inner := part.get(name), Mapping):
                return {**inner, "type": kind}
    return part


def _ollama_images(entry: Object) -> list[Any]:
    def as_part(image: Any) -> Any:
        if not isinstance(image, str):
            return image
        return {"type": "image", "url" if image.startswith("data:") else "data": image}

    return list(map(as_part, as_parts(entry.get("images"))))


def _is_resize_notice(message: Message) -> bool:
    return message.role == "system" and message.text.startswith("<image_resize_notice>")


def _as_search_result(listed: list[Object]) -> str:
    """The tools that a search found, as DeepSeek's API shows them: flat, with their namespaces."""
    flat: list[Object] = []
    for entry in listed:
        if type_of(entry) != "namespace":
            flat.append(entry)
            continue
        space = {"name": entry["name"], "description": text_field(entry, "description")}
        flat += [{**tool, "namespace": space} for tool in list_field(entry, "tools")]
    return json.dumps(flat, ensure_ascii=False, separators=(",", ":"))
