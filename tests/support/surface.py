"""Everything that programs may rely on, as sets of strings that a later release may only add to."""

import dataclasses
import inspect
from unittest import mock

import cyclopts
from flax import nnx
from prometheus_client.parser import text_string_to_metric_families

import flashjax
from flashjax import trace
from flashjax.cli.main import main
from flashjax.options import Options
from serving.launch.line import spellings


def python_names():
    owners = [getattr(flashjax, name) for name in flashjax.__all__]
    owners += [Options, trace.Trace, trace.LayerTrace, trace.MixTrace]
    for owner in owners:
        yield (name := owner.__name__)
        if dataclasses.is_dataclass(owner):
            for field in dataclasses.fields(owner):
                default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
                yield f"{name}.{field.name}{default}"
        elif hasattr(owner, "_fields"):
            yield f"{name}({', '.join(owner._fields)})"
        elif not (inspect.isclass(owner) and issubclass(owner, Exception)):
            yield from _parameters(name, owner)
    for name, method in inspect.getmembers(flashjax.LLM, inspect.isfunction):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            yield from _parameters(f"LLM.{name}", method)


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        place = place if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({place}: {each.name}{default})"


def flags():
    def walk(app, command):
        if app.default_command:
            arguments = app.assemble_argument_collection()
            if hasattr(app.default_command, "respell"):
                yield from (f"{command} {name}" for name in spellings(arguments))
            for argument in arguments:
                names = () if argument.children else argument.names
                yield from (f"{command} {name}" for name in names)
                yield from (f"{command} ${name}" for name in argument.parameter.env_var or ())
        for name in app:
            if not name.startswith("-"):
                yield from walk(app[name], f"{command} {name}")

    with mock.patch.object(cyclopts.App, "parse_args", autospec=True) as parse:
        parse.side_effect = KeyboardInterrupt
        main([])
    return walk(parse.call_args.args[0], "flashjax")


def routes(client):
    document = client.get("/openapi.json").json()
    schemas = document["components"]["schemas"]

    def fields(schema, path):
        if isinstance(schema, list):
            for each in schema:
                yield from fields(each, path)
        elif isinstance(schema, dict):
            if "$ref" in schema:
                schema = schemas[schema["$ref"].rpartition("/")[2]]
            for name, inner in schema.get("properties", {}).items():
                yield f"{path} {name}"
                yield from fields(inner, f"{path} {name}")
            yield from fields([v for k, v in schema.items() if k != "properties"], path)

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (name := f"{method.upper()} {path}")
            yield from fields(operation.get("requestBody"), name)


def metrics(client):
    for family in text_string_to_metric_families(client.get("/metrics").text):
        if family.name.startswith(("vllm", "flashjax")):
            yield f"{family.type} {family.name}"
            yield from (f"{family.name} {label}" for s in family.samples for label in s.labels)


def module_paths(module):
    """With every layer's and block's number left out."""
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable):
            yield ".".join("N" if isinstance(key, int) else key for key in path)
