"""Grammars for structured output and tool calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flashjax.errors import FlashjaxError, require
from flashjax.inputs.schemas import patterns_in, resolve, standalone
from flashjax.inputs.tokenizer import check_unicode
from flashjax.sampling_params import SamplingParams

MARKUP_TOKEN = "｜DSML｜"
MAX_GRAMMAR_LENGTH = 500_000
# One step through a run of optional parts takes memory by the square of their number, and that
# step may come in the middle of a reply.
MAX_REGEX_PARTS = 8192
_OPEN, _CLOSE = f"<{MARKUP_TOKEN} ", f"</{MARKUP_TOKEN} "
_END_PARAMETER = f"{_CLOSE}parameter>"
# Free whitespace would let a model pad its JSON for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
# These tie one parameter to another.
_JOINT_RULES = {
    *("anyOf", "oneOf", "allOf", "not", "if", "$ref", "enum", "const", "minProperties"),
    *("maxProperties", "dependentRequired", "dependentSchemas", "patternProperties"),
}


class Tool(NamedTuple):
    name: str
    parameters: Any  # A JSON Schema.
    strict: bool


class ToolUse(NamedTuple):
    """The calls that a reply may make."""

    tools: Sequence[Tool]
    required: bool
    opened: bool  # The prompt ends inside the block of calls.
    single: bool = False


class Grammar(NamedTuple):
    lark: str
    on_markup: bool = False  # The reply is free until the model opens a block of calls.


def grammar_for(params: SamplingParams, use: ToolUse | None) -> Grammar | None:
    try:
        grammar = _grammar(params, use)
    except RecursionError:
        raise FlashjaxError("the schema's $refs nest too deeply; simplify it") from None
    _check_length(len(grammar.lark) if grammar else 0)
    return grammar


def _grammar(params: SamplingParams, use: ToolUse | None) -> Grammar | None:
    answer = _answer(params)
    if use is None:
        return Grammar(f"start: {answer}") if answer else None
    opening = _text(f"\n\n{_OPEN}calls>\n")
    if use.required and answer:
        raise FlashjaxError(
            "a required tool call leaves no answer for json_schema, regex or choices; drop one"
        )
    if use.required:
        start = "calls" if use.opened else f"{opening} calls"
    elif answer:
        start = f"answer | {opening} calls\nanswer: {answer}"
    else:
        start = _text(" calls>\n") + " calls"
    invokes = (_invoke(tool, exact=use.required or tool.strict) for tool in use.tools)
    rules = [
        f"start: {start}",
        f"calls: invoke{'' if use.single else '+'} {_text(f'{_CLOSE}calls>')}",
        f"invoke: {_joined(' | ', invokes)}",
        f"text[lazy]: /(?s:.*)/ {_text(_END_PARAMETER)}",
    ]
    return Grammar("\n".join(rules), on_markup=not (use.required or answer))


def _answer(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        return _json(params.json_schema)
    if params.regex is not None:
        import llguidance

        check_unicode(params.regex)
        _check_regex(params.regex)
        dangling = (len(params.regex) - len(params.regex.rstrip("\\"))) % 2
        require(not dangling, "regex", params.regex, "complete; it ends in a lone backslash")
        return f"/{llguidance.regex_to_lark(params.regex, 'd')}/"
    return _one_of(params.choices) if params.choices is not None else None


def _invoke(tool: Tool, exact: bool) -> str:
    """An exact call fits the tool's schema. Any other need only be well formed."""
    parameters = _exact_parameters(tool) if exact else _any_parameters({}, None)
    head, tail = _text(f'{_OPEN}invoke name="{tool.name}">\n'), _text(f"{_CLOSE}invoke>\n")
    # The model writes an empty line in a call that has no parameters.
    return f'{head} {parameters} "\\n"? {tail}'


def _exact_parameters(tool: Tool) -> str:
    root = tool.parameters
    schema = resolve(root, root)
    schema = schema if isinstance(schema, Mapping) else {}
    if joint := sorted(schema.keys() & _JOINT_RULES):
        raise FlashjaxError(
            f"the tool {tool.name} has {joint[0]} at the top of its schema, which cannot be "
            "enforced; move it into a parameter, or make the call neither required nor strict"
        )
    required, declared = schema.get("required") or [], schema.get("properties") or {}
    names = isinstance(required, list) and all(isinstance(name, str) for name in required)
    require(names, f"`required` of the tool {tool.name}", required, "a list of names")
    require(isinstance(declared, Mapping), f"`properties` of {tool.name}", declared, "an object")
    others = schema.get("additionalProperties", "properties" not in schema)
    properties = {**declared, **{name: others or {} for name in required if name not in declared}}
    if not properties:
        return "" if others is False else _any_parameters(others, root)
    parameters = (
        f"({_parameter(_text(name), _value(part, root))})" + ("" if name in required else "?")
        for name, part in properties.items()
        if part is not False
    )
    return _joined(" ", parameters)


def _any_parameters(schema: Any, root: Any) -> str:
    value = _value(schema, root)
    if not isinstance(schema, Mapping) or not schema:
        value = f"({_value({'type': 'string'}, None)} | {value})"
    return "(" + _parameter('/[^"<>\\n]+/', value) + ")*"


def _parameter(name: str, value: str) -> str:
    return " ".join([_text(f'{_OPEN}parameter name="'), name, _text('" string="'), value, '"\\n"'])


def _value(schema: Any, root: Any) -> str:
    """Strings are written bare, unless they have a rule that only the JSON form can enforce."""
    bare, quoted, end = _text('true">'), _text('false">'), _text(_END_PARAMETER)
    schema = schema if isinstance(schema, Mapping) else {}
    rules, choices = schema.keys() - _ANNOTATIONS, schema.get("enum")
    if schema.get("type") == "string" and not rules:
        return f"{bare} text"
    texts = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
    if rules == {"enum"} and choices and texts:
        return f"{bare} {_one_of(choices)} {end}"
    return f"{quoted} {_json(standalone(schema, root))} {end}"


def _joined(separator: str, parts: Iterable[str]) -> str:
    """Join the parts, failing early at the length limit: each may copy a large schema's $defs."""
    kept, length = [], 0
    for part in parts:
        kept.append(part)
        _check_length(length := length + len(part))
    return separator.join(kept)


def _check_length(length: int) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        raise FlashjaxError(
            f"the schema or grammar is over the limit of {MAX_GRAMMAR_LENGTH:,} characters; "
            "simplify it"
        )


def _check_regex(regex: str) -> None:
    _check_length(len(regex))
    if sum(map(regex.count, "(?*{")) > MAX_REGEX_PARTS:
        raise FlashjaxError(
            f"a regex is over the limit of {MAX_REGEX_PARTS:,} groups and quantifiers; simplify it"
        )


def _json(schema: Any) -> str:
    for pattern in patterns_in(schema):
        _check_regex(pattern)
    return f"%json {json.dumps({'x-guidance': _LAYOUT, **schema})}"


def _one_of(choices: Sequence[str]) -> str:
    return f"({' | '.join(map(_text, choices))})"


def _text(literal: str) -> str:
    check_unicode(literal)
    return json.dumps(literal, ensure_ascii=False)
