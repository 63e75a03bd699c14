"""What a reply must look like, written in llguidance's Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flashjax.sampling_params import SamplingParams

MARKUP_TOKEN = "｜DSML｜"
_OPEN, _CLOSE = f"<{MARKUP_TOKEN} ", f"</{MARKUP_TOKEN} "
_END_PARAMETER = f"{_CLOSE}parameter>"
# Free whitespace would let a model pad its JSON for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}


class Tool(NamedTuple):
    name: str
    parameters: Any  # A JSON Schema.
    strict: bool


class ToolUse(NamedTuple):
    """The calls that a reply may make."""

    tools: Sequence[Tool]
    required: bool
    opened: bool  # The prompt ends inside the block of calls.


class Grammar(NamedTuple):
    lark: str
    on_markup: bool = False  # The reply is free until the model opens a block of calls.


def grammar_for(params: SamplingParams, use: ToolUse | None) -> Grammar | None:
    answer = _answer(params)
    if use is None:
        return Grammar(f"start: {answer}") if answer else None
    opening = _text(f"\n\n{_OPEN}calls>\n")
    if use.required:
        start = "calls" if use.opened else f"{opening} calls"
    elif answer:
        start = f"answer | {opening} calls\nanswer: {answer}"
    else:
        start = _text(" calls>\n") + " calls"
    invokes = (_invoke(tool, exact=use.required or tool.strict) for tool in use.tools)
    lark = "\n".join(
        [
            f"start: {start}",
            f"calls: invoke+ {_text(f'{_CLOSE}calls>')}",
            f"invoke: {' | '.join(invokes)}",
            f"text[lazy]: /(?s:.*)/ {_text(_END_PARAMETER)}",
        ]
    )
    return Grammar(lark, on_markup=not (use.required or answer))


def _answer(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        return _json(params.json_schema)
    if params.regex is not None:
        import llguidance

        return f"/{llguidance.regex_to_lark(params.regex, 'd')}/"
    return _one_of(params.choices) if params.choices is not None else None


def _invoke(tool: Tool, exact: bool) -> str:
    """An exact call has the schema's parameters, in order. Others need only be well formed."""
    schema = tool.parameters if isinstance(tool.parameters, Mapping) else {}
    properties = schema.get("properties")
    if exact and isinstance(properties, Mapping):
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        parameters = " ".join(
            f"({_parameter(_text(name), _value(part, shared))})"
            + ("" if name in schema.get("required", ()) else "?")
            for name, part in properties.items()
        )
    else:
        either = f"({_value({'type': 'string'}, {})} | {_value({}, {})})"
        parameters = "(" + _parameter('/[^"<>\\n]+/', either) + ")*"
    head, tail = _text(f'{_OPEN}invoke name="{tool.name}">\n'), _text(f"{_CLOSE}invoke>\n")
    # The model writes an empty line in a call that has no parameters.
    return f'{head} {parameters} "\\n"? {tail}'


def _parameter(name: str, value: str) -> str:
    return " ".join([_text(f'{_OPEN}parameter name="'), name, _text('" string="'), value, '"\\n"'])


def _value(schema: Any, shared: Mapping[str, Any]) -> str:
    """Strings are written bare, unless they have a rule that only the JSON form can enforce."""
    bare, quoted, end = _text('true">'), _text('false">'), _text(_END_PARAMETER)
    schema = schema if isinstance(schema, Mapping) else {}
    rules, choices = schema.keys() - _ANNOTATIONS, schema.get("enum")
    if schema.get("type") == "string" and not rules:
        return f"{bare} text"
    if rules == {"enum"} and choices and all(isinstance(choice, str) for choice in choices):
        return f"{bare} {_one_of(choices)} {end}"
    return f"{quoted} {_json({**shared, **schema})} {end}"


def _json(schema: Any) -> str:
    return f"%json {json.dumps({'x-guidance': _LAYOUT, **schema})}"


def _one_of(choices: Sequence[str]) -> str:
    return f"({' | '.join(map(_text, choices))})"


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)
