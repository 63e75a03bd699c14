"""Tool definitions and `tool_choice`, from any of the protocols."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import deepseek_recipe as recipe

from flashjax.errors import require
from flashjax.inputs.conversation.types import (
    Object,
    Protocol,
    ToolDefinition,
    check_size,
    list_field,
    located,
    object_field,
    text_field,
    type_of,
)
from flashjax.inputs.json_text import load_json
from flashjax.inputs.schemas import without_nulls
from flashjax.utils.log import warn_once

MODEL_NAME = "DeepSeek-V4.1-Flash"
_NAME = re.compile(r'[^"<>｜\x00-\x1f]{1,256}')  # The others would end a call's markup.
MAX_TOOL_DEFINITIONS = 20_000  # A history's searches list the same ones again and again.
# A namespace's description goes with each of its tools, and a tool with each reference to it.
MAX_REPEATED_CHARACTERS = 4_000_000
_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
_EDITS = {"type": "string", "enum": ["view", "create", "str_replace", "insert"]}
# Anthropic's clients name these by a dated type, and send no schema: what each does, and takes.
_PREDEFINED: dict[str, tuple[str, Object]] = {
    "bash": (
        "Run a command in a bash shell, or restart the shell.",
        {"command": _TEXT, "restart": {"type": "boolean"}},
    ),
    "text_editor": (
        "View a file or a folder, create a file, replace a text in it, or insert after a line.",
        {"command": _EDITS, "view_range": {"type": "array", "items": _COUNT}, "insert_line": _COUNT}
        | dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), _TEXT),
    ),
}


class ToolChoice(NamedTuple):
    none: bool = False
    required: bool = False
    names: Collection[str] | None = None  # The only tools that may be called.
    is_named: bool = False  # The client named one tool, and not a list of them.
    single: bool = False

    def allows(self, name: str) -> bool:
        return self.names is None or name in self.names


def read_tool_choice(choice: Any) -> ToolChoice:
    choice = {"type": choice or "auto"} if isinstance(choice, str | None) else choice
    wanted = "auto, none, required, a named tool or allowed_tools"
    require(isinstance(choice, Mapping), "tool_choice", choice, wanted)
    with located("tool_choice"):
        kind, single = type_of(choice), choice.get("disable_parallel_tool_use") is True
        if kind == "allowed_tools":
            allowed = object_field(choice, kind)
            mode = allowed.get("mode") or "auto"
            require(mode in ("auto", "required"), "mode", mode, "auto or required")
            names = dict.fromkeys(map(_chosen_name, list_field(allowed, "tools"))).keys()
            return ToolChoice(not names and mode == "auto", mode == "required", names)
        kind = kind or ("tool" if _chosen_name(choice) else "auto")
        if kind in ("auto", "none", "required", "any"):
            return ToolChoice(kind == "none", kind in ("required", "any"), single=single)
        name = _chosen_name(choice)
    require(name not in ("", "function", "tool", "custom"), "tool_choice", choice, wanted)
    return ToolChoice(False, True, [name], is_named=True, single=single)


def qualified_name(entry: Object, name: str) -> str:
    return f"{space}::{name}" if (space := text_field(entry, "namespace")) else name


def _chosen_name(entry: Object) -> str:
    name = text_field(object_field(entry, "function", "custom"), "name")
    return qualified_name(entry, name or type_of(entry))


class ToolSet:
    """A request's tools, in order: those that it lists, and those that its messages add."""

    def __init__(self, listed: Sequence[Object], protocol: Protocol) -> None:
        self.tools: list[ToolDefinition] = []
        self._protocol, self._by_name = protocol, dict[str, list[ToolDefinition]]()
        self._by_content: dict[tuple[Any, ...], ToolDefinition] = {}
        self._num_read = self._num_repeated = 0
        read: list[ToolDefinition] = []
        for index, entry in enumerate(listed):
            with located(f"tools[{index}]"):
                read += self._read(entry)
        # With the search hosted, or with no tool to search with, nothing could load a deferred one.
        searches = any(type_of(entry).startswith("tool_search_tool") for entry in listed)
        shows_all = searches or all(tool.deferred for tool in read)
        for tool in read:
            self._add(dataclasses.replace(tool, deferred=False) if shows_all else tool)

    def add(self, entries: Sequence[Object], deferred: bool) -> list[ToolDefinition]:
        read = (tool for entry in entries for tool in self._read(entry))
        return [self._add(dataclasses.replace(tool, deferred=deferred)) for tool in read]

    def named(self, name: str) -> list[ToolDefinition]:
        """For a message that loads it, and so shows it once more."""
        for tool in (found := self._by_name.get(name, [])[-1:]):
            self._repeat(len(tool.description) + len(repr(tool.parameters)))
        return found

    def _repeat(self, length: int) -> None:
        self._num_repeated += length
        check_size(self._num_repeated, MAX_REPEATED_CHARACTERS, "characters that tools repeat")

    def _add(self, tool: ToolDefinition) -> ToolDefinition:
        """A repeated tool counts once. Two that differ are both kept, under their one name."""
        key = tool.name, tool.description, repr(tool.parameters), tool.strict, tool.kind
        if (kept := self._by_content.setdefault(key, tool)) is tool:
            self.tools.append(tool)
            self._by_name.setdefault(tool.name, []).append(tool)
        return kept

    def _read(self, entry: Object) -> Iterator[ToolDefinition]:
        kind, given = type_of(entry), object_field(entry, "function", "custom")
        family, self._num_read = re.sub(r"_\d{8}$", "", kind), self._num_read + 1
        check_size(self._num_read, MAX_TOOL_DEFINITIONS, "tool definitions")
        if not kind and len(entry) == 1 and given is entry and "name" not in entry:
            family = kind = next(iter(entry))  # As Gemini names its hosted tools.
        if kind == "namespace":
            yield from self._namespace(entry)
        elif kind == "custom" and "input_schema" not in given:
            yield _custom(given)
        elif kind in ("function", "custom", ""):
            deferred = self._protocol == "messages" and entry.get("defer_loading") is True
            strict = given.get("strict", entry.get("strict")) is True
            yield ToolDefinition(_name(given), *_described(given), strict, deferred)
        elif kind == "tool_search" and entry.get("execution") == "client":
            yield ToolDefinition("tool_search", *_described(given), kind="tool_search")
        elif family != kind and family in _PREDEFINED:
            description, properties = _PREDEFINED[family]
            yield ToolDefinition(
                _name(given), description, {"type": "object", "properties": properties}
            )
        else:
            warn_once("a tool of type %s is left out, since only its provider can offer it", kind)

    def _namespace(self, entry: Object) -> Iterator[ToolDefinition]:
        space, about = _name(entry), text_field(entry, "description")
        for inner in list_field(entry, "tools"):
            self._repeat(len(space) + len(about))
            for tool in self._read(inner):
                self._repeat(len(space) + len(about))
                name, description = f"{space}::{tool.name}", f"{about}\n" * bool(about)
                description += tool.description
                yield dataclasses.replace(tool, name=name, description=description, namespace=space)


def _name(given: Object) -> str:
    name = text_field(given, "name", required=True)
    wanted = "1 to 256 characters, with no quote, angle bracket or control character"
    require(_NAME.fullmatch(name), "a tool's name", name, wanted)
    return name


def _described(given: Object) -> tuple[str, Any]:
    names = "parameters", "input_schema", "inputSchema"
    schema = next((given[name] for name in names if given.get(name) is not None), None)
    if isinstance(schema, str):
        with contextlib.suppress(ValueError):
            schema = load_json(schema or "{}")
    if schema is None:
        return text_field(given, "description"), {}
    schema = {} if schema in (True, []) else schema  # PHP and Lua write an empty object as a list.
    require(isinstance(schema, Mapping), "a tool's schema", schema, "a JSON Schema object")
    schema, kind = without_nulls(schema) or {"properties": {}}, schema.get("type")
    if kind is None or (isinstance(kind, list) and "object" in kind):
        schema = {"type": "object"} | {key: schema[key] for key in schema if key != "type"}
    return text_field(given, "description"), schema


def _custom(given: Object) -> ToolDefinition:
    """A tool that takes free text, as a function of one string."""
    if (name := _name(given)) == "apply_patch":
        return _apply_patch()
    about, rule = "The tool's input, as plain text.", object_field(given, "format")
    if grammar := text_field(rule := object_field(rule, "grammar"), "definition"):
        warn_once("a custom tool's grammar is shown to the model, but is not enforced")
        about += f" It must match this {text_field(rule, 'syntax')} grammar:\n{grammar}"
    schema = {
        "type": "object",
        "properties": {"input": _TEXT | {"description": about}},
        "required": ["input"],
        "additionalProperties": False,
    }
    return ToolDefinition(name, text_field(given, "description"), schema, True, kind="custom")


@functools.cache
def _apply_patch() -> ToolDefinition:
    """Codex's tool, as DeepSeek's API describes it to the model."""
    body = {"model": MODEL_NAME, "input": "-", "tools": [{"type": "custom", "name": "apply_patch"}]}
    request = recipe.ResponsesRequest(json.dumps(body)).convert(recipe.ConversionOptions())
    (tool,) = request.conversation.tools
    return ToolDefinition(tool.name, tool.description or "", tool.parameters, True, kind="custom")
