"""Grammars for structured output and tool calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from flashjax.errors import FlashjaxError, require
from flashjax.inputs import grammar_limits as limits
from flashjax.inputs.grammar_limits import Budget, check_limit
from flashjax.inputs.json_text import well_formed
from flashjax.inputs.sandbox import try_grammar
from flashjax.inputs.schema_reader import read_schema
from flashjax.inputs.schema_support import Support
from flashjax.inputs.schemas import Schema, standalone, target_of
from flashjax.inputs.tokenizer import check_unicode
from flashjax.inputs.tool_parameters import Parameters, parameter_lists
from flashjax.sampling_params import SamplingParams

MARKUP_TOKEN = "｜DSML｜"
_OPEN, _CLOSE = f"<{MARKUP_TOKEN} ", f"</{MARKUP_TOKEN} "
_END_PARAMETER = f"{_CLOSE}parameter>"


class Tool(NamedTuple):
    name: str
    parameters: Any  # A JSON Schema, or whatever the client sent for one.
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
    if use is None and params.json_schema is None and not params.choices and params.regex is None:
        return None
    try:
        grammar = _Writer(repair=False).grammar(params, use)
        if try_grammar(grammar.lark).error:
            grammar = _Writer(repair=True).grammar(params, use)
    except RecursionError:
        raise FlashjaxError("the schema is over the limit on nesting; simplify it") from None
    return grammar


class _Writer:
    """Writes one grammar. A rule that many tools or parameters need is written once."""

    def __init__(self, repair: bool) -> None:
        self._repair = repair  # Whether to try each schema on its own, which takes longer.
        self._budget = Budget()
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, params: SamplingParams, use: ToolUse | None) -> Grammar:
        answer = self._answer(params)
        start = answer if use is None else self._with_calls(answer, use)
        rules = (f"{name}{mode}: {body}" for (body, mode), name in self._names.items())
        on_markup = use is not None and not (use.required or answer)
        return Grammar("\n".join([f"start: {start}", *rules]), on_markup)

    def _rule(self, body: str, mode: str = "", prefix: str = "r") -> str:
        if (body, mode) not in self._names:
            self._names[self._budget.write(body), mode] = f"{prefix}{len(self._names)}"
        return self._names[body, mode]

    def _answer(self, params: SamplingParams) -> str | None:
        if params.json_schema is not None:
            support = Support("the JSON schema", params.strict_schema, self._budget)
            schema = standalone(*read_schema(params.json_schema, support))
            return self._rule(support.rule(schema, self._repair))
        if (regex := params.regex) is not None:
            import llguidance

            check_unicode(regex)
            self._budget.check_regex(regex)
            dangling = (len(regex) - len(regex.rstrip("\\"))) % 2
            require(not dangling, "regex", regex, "complete; it ends in a lone backslash")
            return self._rule(f"/{llguidance.regex_to_lark(regex, 'd')}/")
        if (choices := params.choices) is not None:
            self._budget.read(2 * len(choices))
            check_unicode("".join(choices))
            # As one terminal they are a trie in the lexer, and cost the parser nothing.
            return self._rule(_one_of(choices), prefix="T")
        return None

    def _with_calls(self, answer: str | None, use: ToolUse) -> str:
        if use.required and answer:
            raise FlashjaxError(
                "a required tool call leaves no answer for json_schema, regex or choices; drop one"
            )
        check_limit(len(use.tools), limits.MAX_TOOLS, "tools")
        invokes = dict.fromkeys(self._invoke(tool, use.required) for tool in use.tools)
        # The model writes an empty line in a call that has no parameters.
        invoke = self._rule(f'({" | ".join(invokes)}) "\\n"? ' + _text(f"{_CLOSE}invoke>\n"))
        calls = f"{invoke}{'' if use.single else '+'} {_text(f'{_CLOSE}calls>')}"
        opening = _text(f"\n\n{_OPEN}calls>\n")
        if use.required:
            return calls if use.opened else f"{opening} {calls}"
        return f"{answer} | {opening} {calls}" if answer else _text(" calls>\n") + f" {calls}"

    def _invoke(self, tool: Tool, required: bool) -> str:
        """A required or strict call fits the tool's schema. Any other need only be well formed."""
        head = _text(f'{_OPEN}invoke name="{tool.name}">\n')
        support = Support(f"the tool {tool.name[:60]!r}", tool.strict, self._budget)
        given = tool.parameters if required or tool.strict else True
        schema, definitions = read_schema(given, support)
        values: dict[str, str | None] = {}

        def value(part: Schema) -> str | None:
            if (key := self._measured(part)) not in values:
                values[key] = self._value(part, definitions, support)
            return values[key]

        lists = parameter_lists(schema, definitions, support)
        if not (written := [rule for each in lists if (rule := self._parameters(each, value))]):
            support.skip("top level", "no object of parameters fits it")
            written = [str(self._parameters(Parameters({}), value))]
        return self._rule(f"{head} ({' | '.join(dict.fromkeys(written))})")

    def _measured(self, schema: Schema) -> str:
        self._budget.read(len(text := json.dumps(schema)) // 20)
        return text

    def _parameters(
        self, parameters: Parameters, value: Callable[[Schema], str | None]
    ) -> str | None:
        """None if no value fits a parameter that is required."""
        opening, closing = f'{_OPEN}parameter name="', '" string="'
        if parameters.is_open and (rule := value(parameters.others)):
            name = self._rule(f'{_text(opening)} /[^"<>\\n]+/ {_text(closing)}', prefix="T")
            return self._rule(f'({name} {rule} "\\n")*')
        required, written = dict.fromkeys(parameters.required), []
        optional = len(parameters.declared.keys() - required)
        check_limit(optional, limits.MAX_OPTIONAL_PROPERTIES, "optional properties in an object")
        for name in {**parameters.declared, **required}:
            if rule := value(parameters.schema_of(name)):
                parameter = self._rule(f'{_text(opening + name + closing)} {rule} "\\n"')
                written.append(parameter if name in required else f"{parameter}?")
            elif name in required:
                return None
        return self._rule(" ".join(written) or '""')

    def _value(
        self, schema: Schema, definitions: Mapping[str, Schema], support: Support
    ) -> str | None:
        """Strings are written bare, unless they have a rule that only the JSON form can enforce."""
        if schema is False:
            return None
        if bare := self._bare(schema):
            return bare
        whole = standalone(schema, definitions)
        self._measured(whole)  # Each parameter has its own copy of the definitions that it needs.
        quoted = support.rule(whole, self._repair)
        if self._repair and "Unsatisfiable" in self._budget.error_of(f"start: {quoted}"):
            return None
        schema = _referred(schema, definitions)
        is_union = isinstance(schema, dict) and schema.keys() == {"anyOf"}
        branches = schema["anyOf"] if isinstance(schema, dict) and is_union else [schema]
        strings = (self._bare(_strings_of(_referred(each, definitions))) for each in branches)
        quoted = " ".join([_text('false">'), self._rule(quoted), _text(_END_PARAMETER)])
        return self._rule(" | ".join([quoted, *dict.fromkeys(filter(None, strings))]))

    def _bare(self, schema: Schema) -> str | None:
        if isinstance(schema, bool) or schema.keys() - {"type", "enum"}:
            return None
        choices = schema.get("enum", ())
        is_string = schema.get("type", "string" if choices else None) == "string"
        if not (is_string and all(isinstance(choice, str) for choice in choices)):
            return None
        self._budget.read(len(choices))
        text = f"({_one_of(choices)})" if choices else "/(?s:.*)/"
        # Where lazy and greedy lexemes match the same text, only the lazy ones would go on.
        return _text('true">') + " " + self._rule(f"{text} {_text(_END_PARAMETER)}", "[lazy]")


def _referred(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """One step only, since a reference further on may have rules beside it."""
    if isinstance(schema, dict) and schema.keys() == {"$ref"}:
        return definitions[target_of(schema)]
    return schema


def _strings_of(schema: Schema) -> Schema:
    """The schema of the strings that fit this one."""
    if isinstance(schema, bool):
        return schema and {"type": "string"}
    strings = [value for value in schema.get("enum", ()) if isinstance(value, str)]
    if "string" not in schema.get("type", "string") or ("enum" in schema and not strings):
        return False
    return schema | {"type": "string"} | ({"enum": strings} if strings else {})


def _one_of(choices: Sequence[str]) -> str:
    return "|".join(map(_text, choices))


def _text(literal: str) -> str:
    check_limit(len(literal), limits.MAX_LITERAL_LENGTH, "characters in a constant")
    return json.dumps(well_formed(literal), ensure_ascii=False).replace("\x7f", "\\u007f")
