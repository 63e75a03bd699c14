"""From a launch line in any of vLLM's spellings to one in which each flag is `--name=value`."""

import contextlib
import difflib
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cyclopts import ArgumentCollection

from flashjax.errors import FlashjaxError, require
from serving.flag_values import expand_number, json_object, json_value
from serving.launch import vllm_only
from serving.launch.config_file import Entry, read_config_file
from serving.launch.vllm_only import Arity, Value

IGNORED = "--ignored-flags"
"""Carries the flags that get a notice to the command, which knows the log's format."""

_LOOKS_LIKE_A_FLAG = re.compile(r"--?[A-Za-z]")
_SWITCH_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
# In a file, an empty value is no value. But a template that left one of these empty has failed.
_GUARDS = "--api-key", "--kv-transfer-key", "--ssl-certfile", "--ssl-keyfile"
_PLACEHOLDERS = "", "~", "null", "none", "true", "false"
_UNSET = {"--max-model-len": ("auto", "-1"), "--hf-token": ("true",)}  # They ask for the default.


class _Flag(NamedTuple):
    name: str
    arity: Arity
    is_integer: bool = False
    is_negated: bool = False


class _Setting(NamedTuple):
    flag: _Flag
    value: Value
    keys: Sequence[str] = ()  # What followed the flag's name in the dotted form.


def respell(tokens: Sequence[str], arguments: ArgumentCollection) -> list[str]:
    """The command line overrules the file of `--config`, and a flag's last value holds."""
    for asked in "--help", "-h", "--version":
        if any(token.partition("=")[0] == asked for token in tokens):
            return [asked]
    flags = spellings(arguments)
    typed = list(_from_command_line(tokens, flags))
    files = [each.value for each in typed if each.flag.name == "--config"]
    require(len(files) <= 1, "--config", files, "given once")
    values: dict[_Flag, Value] = {}
    if files and isinstance(files[0], list):
        _apply(_from_file(read_config_file(files[0][0]), flags), values)
    _apply(typed, values)
    return [token for flag, value in values.items() for token in _tokens(flag, value)]


def spellings(arguments: ArgumentCollection) -> dict[str, _Flag]:
    """Every flag, ours and vLLM's, by each of its names."""
    flags = {name: _Flag(name, each.arity) for name, each in vllm_only.FLAGS.items()}
    for argument in arguments:
        names = [name for name in argument.parameter.name or () if name.startswith("-")]
        if names and not argument.children and names[0] != IGNORED:
            several = argument.parameter.consume_multiple
            is_switch = argument.hint in (bool, bool | None)
            arity: Arity = "switch" if is_switch else "several" if several else "one"
            flag = _Flag(names[0], arity, argument.hint in (int, int | None))
            flags |= dict.fromkeys(names, flag)
    for name, flag in list(flags.items()):
        if flag.arity == "switch" and name.startswith("--"):
            flags.setdefault(f"--no-{name[2:]}", negated := flag._replace(is_negated=True))
            for one, other in ("--enable-", "--disable-"), ("--disable-", "--enable-"):
                if name.startswith(one):
                    flags.setdefault(other + name.removeprefix(one), negated)
                    flags.setdefault(f"--no-{other[2:]}{name.removeprefix(one)}", flag)
    return flags | {alias: flags[name] for alias, name in vllm_only.ALIASES.items()}


def _find(spelt: str, flags: dict[str, _Flag]) -> tuple[_Flag, list[str]]:
    name, *keys = spelt.split(".")
    if flag := flags.get(name := name.replace("_", "-")):
        if keys and not (flag.arity == "one" and _takes_json(flag)):
            raise FlashjaxError(f"{name} is not a JSON flag, so it has no key {keys[0]!r}")
        return flag, keys
    longer = [known for known in flags if known.startswith(name) and len(name) > 4]
    close = sorted(longer, key=len) or difflib.get_close_matches(name.lower(), flags, 1, 0.7)
    fix = f"did you mean {close[0]}?" if close else "see --help"
    raise FlashjaxError(f"there is no flag {name[:80]}; {fix}")


def _takes_json(flag: _Flag) -> bool:
    endings = "-config", "-kwargs", "-overrides", "-per-prompt", "-map", "-priority", "-buckets"
    return flag.name.endswith(endings) and flag.name not in ("--config", "--generation-config")


def _from_command_line(tokens: Sequence[str], flags: dict[str, _Flag]) -> Iterator[_Setting]:
    rest, models = deque(tokens), list[str]()
    while rest:
        if (token := rest.popleft()) == "--":
            models += rest
            break
        if not _LOOKS_LIKE_A_FLAG.match(token):
            models.append(token)
            continue
        spelt, equals, first = re.sub(r"^-O(?=\d)", "-O=", token).partition("=")
        flag, keys = _find(spelt, flags)
        texts = [first] if equals else []
        while rest and rest[0] != "--" and not _LOOKS_LIKE_A_FLAG.match(rest[0]):
            # As in vLLM, what follows --flag=value is the model, unless that has been named.
            if flag.arity == "switch" or (texts and flag.arity == "one") or (equals and not models):
                break
            texts.append(rest.popleft())
        if not texts and (flag.arity == "switch" or flag.name == "--hf-token"):
            texts = ["true"]
        if not texts:
            raise FlashjaxError(f"{spelt} needs a value; write one that starts with - after a =")
        if flag.name == "--model":
            models += texts
        else:
            yield _setting(flag, texts, keys)
    if len(models) > 1:
        raise FlashjaxError(
            f"the model is {models[0]!r}, and no flag takes {models[1]!r}; remove it"
        )
    yield from (_Setting(flags["--model"], [model]) for model in models)


def _from_file(entries: Iterable[Entry], flags: dict[str, _Flag]) -> Iterator[_Setting]:
    seen: dict[tuple[str, ...], Value] = {}
    for key, value, place in entries:
        try:
            name = key.strip().lstrip("-")
            flag, keys = _find(f"-{name}" if f"-{name}" in flags else f"--{name}", flags)
            texts = value if isinstance(value, list) and value else [str(value or "")]
            if flag.name in _GUARDS and any(text.lower() in _PLACEHOLDERS for text in texts):
                raise FlashjaxError(f"{flag.name} has no value; give it one, or remove the line")
            if not value:
                continue
            if isinstance(value, list) and flag.arity != "several":
                holds = flag.arity == "one" and (keys or flag.name in vllm_only.FLAGS)
                require(holds, flag.name, value, "one value, and not a list")
                value = json.dumps(value)
            setting = _setting(flag, value if isinstance(value, list) else [value], keys)
            if flag.name == "--config":
                raise FlashjaxError("a config file cannot name another; merge them")
            if seen.setdefault((flag.name, *keys), setting.value) != setting.value:
                raise FlashjaxError(f"{flag.name} already has another value; keep one")
        except FlashjaxError as error:
            raise FlashjaxError(f"{place}: {error}") from None
        yield setting


def _setting(flag: _Flag, texts: list[str], keys: Sequence[str]) -> _Setting:
    if flag.arity != "switch":
        return _Setting(flag, texts, keys)
    require((word := texts[0].lower()) in _SWITCH_WORDS, flag.name, texts[0], "true or false")
    return _Setting(flag._replace(is_negated=False), _SWITCH_WORDS[word] != flag.is_negated)


def _apply(settings: Iterable[_Setting], values: dict[_Flag, Value]) -> None:
    """A list that is given twice grows. Dotted keys come last, and join the rest of their JSON."""
    lists: dict[_Flag, list[str]] = {}
    for flag, value, keys in sorted(settings, key=lambda setting: bool(setting.keys)):
        if isinstance(value, list) and keys:
            before = values.get(flag)
            content = json_object(flag.name, before[0]) if isinstance(before, list) else {}
            value = [json.dumps(_with_key(flag, content, keys, value[0]))]
        elif isinstance(value, list) and flag.arity == "several":
            value = lists[flag] = lists.get(flag, []) + value
        values[flag] = value


def _with_key(flag: _Flag, content: Any, keys: Sequence[str], text: str) -> dict[str, Any]:
    require(isinstance(content, dict), f"what holds {keys[0]} in {flag.name}", content, "an object")
    key, *deeper = keys
    if deeper:
        return content | {key: _with_key(flag, content.get(key, {}), deeper, text)}
    if key.endswith("+"):
        before = content.get(key := key[:-1], [])
        require(isinstance(before, list), f"{key} in {flag.name}", before, "a list")
        return content | {key: before + text.split(",")}
    value: Any = {"true": True, "false": False}.get(text.lower(), None if text == "None" else text)
    with contextlib.suppress(FlashjaxError):  # It is then a word.
        value = json_value(flag.name, text)
    return content | {key: value}


def _tokens(flag: _Flag, value: Value) -> list[str]:
    if value == ["None"] and flag.arity == "one" and flag.name not in (*_GUARDS, "--model"):
        return []  # vLLM's word for a flag that is not set.
    if theirs := vllm_only.FLAGS.get(flag.name):
        shown = f"--no-{flag.name[2:]}" if value is False else flag.name
        return [f"{IGNORED}={shown}"] if theirs.needs_notice(value) else []
    if isinstance(value, bool):
        return [f"{flag.name}={value}"]
    texts = [text for text in value if text.lower() not in _UNSET.get(flag.name, ())]
    texts = [text.lower() for text in texts] if flag.name.endswith("log-level") else texts
    texts = [expand_number(flag.name, text) if flag.is_integer else text for text in texts]
    return [f"{flag.name}={text}" for text in texts]
