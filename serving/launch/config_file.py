"""The YAML file of `--config`, which has a flag's name and its value on each line."""

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from flashjax.errors import FlashjaxError, explaining

_MOST_BYTES = 2**20
_MOST_JSON_PIECES = 100_000  # Aliases can make a small file stand for an enormous value.
_NULL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("null", "merge"))


class Entry(NamedTuple):
    key: str
    value: str | list[str] | None  # As on a command line, so a mapping is JSON.
    place: str


def read_config_file(name: str) -> list[Entry]:
    """Scalars keep their spelling: YAML's types would turn an API key 0123 into 83."""
    with (
        explaining(f"cannot read --config {name}", "name a YAML file", OSError, ValueError),
        open(os.path.expanduser(name), "rb") as file,
    ):
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise FlashjaxError(f"{name} is over the limit of 1 MiB for --config; name a YAML file")
    try:
        return list(_entries(name, yaml.SafeLoader(data)))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FlashjaxError(f"{name}{line} is not valid YAML ({error.problem}); fix it") from None
    except yaml.YAMLError:
        raise FlashjaxError(f"{name} is not plain text in UTF-8; save it as that") from None
    except RecursionError:
        raise FlashjaxError(f"{name} is nested too deeply; flatten it") from None


def _entries(name: str, loader: yaml.SafeLoader) -> Iterator[Entry]:
    if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
        raise FlashjaxError(f"{name} must have a flag on each line, as in `max-model-len: 8K`")
    for key, node in root.value:
        place = f"{name}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or key.tag == _MERGE:
            raise FlashjaxError(f"{place}: a key must be a flag's name; write the flags out")
        if node.tag == _NULL:
            yield Entry(key.value, None, place)
        elif isinstance(node, yaml.ScalarNode):
            yield Entry(key.value, node.value.strip(), place)
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value) and node.id != "mapping":
            yield Entry(key.value, [item.value for item in node.value], place)
        else:
            yield Entry(key.value, _as_json(loader, node, place), place)


def _as_json(loader: yaml.SafeLoader, node: Any, place: str) -> str:
    with explaining(f"{place}: the value is not JSON", "simplify it", TypeError, ValueError):
        pieces = json.JSONEncoder().iterencode(loader.construct_object(node, deep=True))
        text = "".join(itertools.islice(pieces, _MOST_JSON_PIECES))
        if next(pieces, None) is not None:
            raise ValueError("it is too large")
    return text
