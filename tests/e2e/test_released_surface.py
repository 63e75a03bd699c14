"""What was released keeps working. The stored formats have their tests beside their code."""

import dataclasses
import json

from conformance import DATA, DEMO_ENGINE
from servers import serving
from surface import flags, metrics, module_paths, python_names, routes

import flashjax
from flashjax.kernel_check.cases import OPERATIONS
from serving.settings import KVTransferConfig

RELEASED = json.loads((DATA / "released-surface.json").read_text(encoding="utf-8"))


def assert_kept(kind, present):
    assert RELEASED[kind]
    assert not set(RELEASED[kind]) - set(present)


def test_python_names_arguments_and_defaults():
    assert_kept("python", python_names())


def test_commands_and_flags():
    assert_kept("flags", flags())
    assert_kept("kernel_benchmarks", OPERATIONS)


def test_the_loaded_modules_attributes():
    module = flashjax.load("demo")
    assert_kept("module", module_paths(module))
    assert (module.numerics.dtype, module.origin.name) == ("float32", "demo")
    module.numerics = changed = dataclasses.replace(module.numerics, dtype="bfloat16")
    module.origin = None
    assert (module.execution, module.assets) == (changed, None)


def test_routes_fields_and_metrics(tmp_path):
    transfer = KVTransferConfig(role="decode", key=b"key")
    with (
        flashjax.LLM(**DEMO_ENGINE, kv_offloading_size=0.01) as llm,
        serving(llm, profile_dir=tmp_path, kv_transfer=transfer) as client,
    ):
        assert_kept("routes", routes(client))
        assert_kept("metrics", metrics(client))
