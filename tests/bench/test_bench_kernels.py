"""Checking, timing and tuning the kernels, and the script for a GPU."""

import dataclasses
import functools
import importlib
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import TINY

from flashjax import FlashjaxError
from flashjax.bench import peak_rates
from flashjax.bench.kernels import autotune, timing
from flashjax.bench.report.tables import as_text
from flashjax.bench.roofline import config_of
from flashjax.config import RELEASE
from flashjax.kernel_check.cases import OPERATIONS
from flashjax.kernel_check.compare import jit_case
from flashjax.kernel_check.distances import relative_error
from flashjax.kernel_check.operands import AbstractOperands, Case, Operands
from flashjax.model.transformer import ExecutionConfig
from flashjax.options import Options
from flashjax.planning.flops import Work
from flashjax.runtime import device
from flashjax.runtime.tile_cache import load_tiles, save_tiles, tiles_file
from pallas_kernels import tile_configs
from pallas_kernels.backend import Backend
from pallas_kernels.defaults import backend_for
from pallas_kernels.gpus import GPUS
from pallas_kernels.router import pallas_triton as gpu_router
from pallas_kernels.tuning import Tile, TuningKey
from sharding.parallel_config import ParallelConfig

pytest.importorskip("cyclopts")  # `pytest -m gpu` runs without it.
from flashjax.cli.main import main

ROOT = Path(__file__).parents[2]
FORMAT_1, H100 = ROOT / "tests/data/tiles-format-1.json", "NVIDIA H100 80GB HBM3"
KEY, TILE = TuningKey("fp8", 1, (4096, 1280), "bfloat16"), Tile(8, 32, 256, 2, 3)
XLA, PALLAS = Backend("xla", "cpu"), Backend("pallas", "cpu")
NOT_THE_MODELS = (
    "cyclopts aiohttp fastapi matplotlib orbax grain deepseek_recipe llguidance huggingface_hub"
)


def operands(backend=XLA, dtype="float32", **more):
    return Operands(
        config_of(str(TINY)), ExecutionConfig(dtype, True, backend), 100, 1, 2**30, **more
    )


def result_of(case, backend=XLA):
    return jax.tree.map(np.array, jit_case(case, backend)(*case.operand_sets[0]))


@pytest.fixture
def saved(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiles_file().parent.mkdir()
    return shutil.copy(FORMAT_1, tiles_file())


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu")


# Cases and their checks.


def test_cases_rotate_through_distinct_weights_and_count_what_they_read():
    config = dataclasses.replace(config_of(str(TINY)), n_routed_experts=64, num_experts_per_tok=2)
    expert = 3 * config.hidden_size * config.moe_intermediate_size * 17 // 32
    make = Operands(config, ExecutionConfig(), context=100, rotation=2**20, room=8 * expert)
    head = OPERATIONS["bf16-head"](make, 3)
    assert head.work == tuple(n * config.vocab_size * config.hidden_size for n in (2, 6))
    addresses = {weight.unsafe_buffer_pointer() for _, weight in head.operand_sets}
    assert len(addresses) * head.work.bytes >= 2**20

    one = OPERATIONS["experts"](make, 1)
    assert one.work.bytes == 2 * expert
    assert sorted(np.ravel([topk_ids for _, topk_ids, *_ in one.operand_sets])) == list(range(8))
    many = OPERATIONS["experts"](make, 200)
    ((_, topk_ids, *_),) = many.operand_sets
    assert many.work == (8 * expert, (np.asarray(topk_ids) >= 0).sum() * one.work.flops / 2)


def test_a_shard_has_its_share_of_the_work():
    whole, half = operands(), operands(layout=ParallelConfig(tensor=2))
    for name, parts in ("fp8-latents", 1), ("fp8-output", 2), ("experts", 2), ("attention", 2):
        flops = [OPERATIONS[name](make, 1).work.flops for make in (whole, half)]
        assert flops[0] == parts * flops[1]


def test_floats_may_be_near_but_integers_must_be_equal():
    floats, integers = np.array([1.0, -4.0]), np.array([1000, 1])
    assert relative_error((floats + 1, integers), (floats, integers)) == 0.25
    assert relative_error((floats, integers + 1), (floats, integers)) == math.inf
    assert relative_error((floats, floats * np.nan), (floats, floats)) == math.inf


@pytest.mark.slow
def test_the_checks_of_kv_rows_and_top_k_notice_one_fault():
    case = OPERATIONS["rows-compressed"](operands(), 3)
    wanted, (own, table) = result_of(case), result_of(case)
    assert case.error((own, table), wanted) < 1e-6
    own.data[1, 0] ^= 0x11111111
    assert case.error((own, table), wanted) == math.inf
    table.data.reshape(-1, own.data.shape[1])[np.asarray(case.operand_sets[0][2])] = own.data
    assert 0.03 < case.error((own, table), wanted) < 1

    case = OPERATIONS["indexer-blocks"](operands(), 3)
    wanted = result_of(case)
    assert case.error(wanted, wanted) == 0
    for field, count in ("groups", 98), ("candidates", 24):
        ids = getattr(wanted, field)[0]
        for wrong in ids[1], -1, np.setdiff1d(range(count), ids)[0]:
            actual = jax.tree.map(np.copy, wanted)
            getattr(actual, field)[0, 0] = wrong
            assert case.error(actual, wanted) > 1e-4


def test_one_executable_makes_every_call_that_it_counts():
    def count(table, step):
        return (table + step,)

    case = Case("", count, [(np.int32(0), np.int32(1))], Work(0, 0), 0, in_place=True)
    run, calls = timing.many_calls(case, jax.jit(count))
    assert np.sum(jax.device_get(run()[1])) == calls >= 256


@pytest.mark.slow
def test_calls_with_equal_operands_are_neither_merged_nor_lifted_out_of_the_loop():
    calls_seen, x = [], jnp.ones(2)

    def function(x):
        return jax.pure_callback(lambda x: calls_seen.append(1) or x, jax.typeof(x), x)

    run, calls = timing.many_calls(Case("", function, [(x,)], Work(0, 0), 0), jax.jit(function))
    jax.block_until_ready(run())
    assert len(calls_seen) == calls


@pytest.mark.slow
def test_the_cases_reach_every_kernel():
    reached, native = (
        set(),
        ["fp8-output-b", "fp8-queries", "experts", "indexer", "indexer-candidates"],
    )
    for target, kernels in ("h100", "pallas"), ("h100", "triton"), ("b200", "triton"):
        backend = backend_for(target, kernels)
        execution = ExecutionConfig("bfloat16", True, backend)
        for tensor, tokens in (1, 256), (8, 1):
            make = AbstractOperands(
                RELEASE, execution, 2**16, 1, 2**40, ParallelConfig(tensor=tensor)
            )
            for name in OPERATIONS if kernels == "pallas" else native:
                keys = autotune.tuning_keys(OPERATIONS[name](make, tokens), backend)
                reached |= {key.kernel for key in keys}
    assert reached == set(tile_configs._TABLE["h100"])
    assert {*map(id, map(autotune.bounds_of, reached))} == {*map(id, autotune.BOUNDS.values())}


@pytest.mark.slow
def test_kernels_stand_beside_xla_and_a_wrong_one_fails(capsys, monkeypatch, tmp_path):
    route = gpu_router.route
    monkeypatch.setattr(gpu_router, "route", lambda *given: [a[:, ::-1] for a in route(*given)])
    monkeypatch.setattr(peak_rates, "measure_peak_rates", lambda _: peak_rates.PeakRates(1e9, 1e12))
    flags = [f"--model={TINY}", "--batch-size=2", "--kernels=pallas", f"--plot={tmp_path}/plot.png"]
    assert main(["bench", "kernels", "fp8-queries", "router", "-tp=2", "--json", *flags]) == 2
    out, err = capsys.readouterr()
    rows = json.loads(out)["results"]
    checked = [(row["operation"], row["correct"]) for row in rows[::2]]
    assert checked == [("fp8-queries", True), ("router", False)]
    assert {(row["kernels"], row["speedup_over_xla"]) for row in rows[1::2]} == {("xla", 1)}
    assert "(router) do not agree" in err


# Tiles.


@pytest.mark.slow
def test_the_search_takes_the_fastest_tile_that_works(monkeypatch, saved):
    """The more warps the faster; but 8 do not compile, or else give a wrong result."""
    launch, warps = gpu_router.launch, []

    def launch_badly(*given, tile, **named):
        warps.append(tile.warps)
        if tile.warps == 8 and warps.count(8) == 1:
            raise RuntimeError("out of shared memory")
        return jax.tree.map(lambda a: a + (tile.warps == 8), launch(*given, tile=tile, **named))

    monkeypatch.setattr(gpu_router, "launch", launch_badly)
    monkeypatch.setattr(autotune, "seconds_of", lambda *_: [1 / warps[-1]])
    monkeypatch.setattr(autotune, "OPERATIONS", {"router": OPERATIONS["router"]})
    key = TuningKey("router", 2, (16,), "float32")
    for first in 2, 4:
        make = operands(dataclasses.replace(PALLAS, tuned=((key, Tile(warps=first)),)))
        (row,) = autotune.search_tiles(
            make, ["router"], [2], lambda key, tile: save_tiles(H100, {key: tile})
        )
        assert (row["tile"], row["skipped"]) == ({"warps": 4}, 1)
        assert (row["ms_before"], row["ms"]) == (1000 / first, 250)
    assert "warps=4" in as_text({"benchmark": "tiles", "setup": {}, "results": [row]})
    assert load_tiles(H100) == {KEY: TILE, key: Tile(warps=4)}


def test_tuning_needs_a_gpu(capsys):
    if jax.default_backend() != "cpu":
        pytest.skip("there is one")
    assert main(["bench", "kernels", "--tune", "--kernels=pallas"]) == 2
    assert "has only a CPU" in capsys.readouterr().err


def test_a_tile_serves_the_buckets_down_to_half_its_tokens():
    backend = Backend("pallas", "gpu", tuned=((KEY._replace(tokens=256), TILE),))
    served = [
        n
        for n in (128, 168, 256, 288)
        if tile_configs.tile_for(backend, *KEY._replace(tokens=n)) == TILE
    ]
    assert served == [168, 256]


def test_saved_tiles_reach_one_host_with_that_gpu(monkeypatch, saved, caplog):
    gpu = SimpleNamespace(device_kind=H100, client=SimpleNamespace(platform_version="cuda 13"))
    gpu.compute_capability = "9.0"
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    save_tiles("another", {KEY: Tile()})
    assert tile_configs.tile_for(device._gpu_backend(Options()), *KEY) == TILE
    assert "using 1 tuned tiles" in caplog.text
    assert not device._gpu_backend(Options(nnodes=2, tensor_parallel_size=2)).tuned
    assert (load_tiles("another"), load_tiles("a third")) == ({KEY: Tile()}, {})


@pytest.mark.parametrize(
    ("old", "new"), [("]\n }", ""), ('"rows": 32', '"rows": 33'), ("32", '"32"'), ("shape", "s")]
)
def test_a_damaged_file_gives_a_warning_and_is_replaced(saved, caplog, old, new):
    saved.write_text(saved.read_text().replace(old, new))
    assert load_tiles(H100) == {}
    assert "is damaged" in caplog.text
    save_tiles(H100, {KEY: Tile()})
    assert load_tiles(H100) == {KEY: Tile()}


def test_a_newer_file_gives_a_warning_and_is_kept(saved, caplog):
    saved.write_text(text := saved.read_text().replace('"format": 1', '"format": 2'))
    assert load_tiles(H100) == {}
    assert "newer format 2" in caplog.text
    with pytest.raises(FlashjaxError, match="upgrade flashjax"):
        save_tiles(H100, {KEY: Tile()})
    assert saved.read_text() == text


# Compiling for absent GPUs.


def test_offline_covers_everything_unless_narrowed_and_fails_after_printing(capsys, monkeypatch):
    row = {"op": "seam", "target": "h100", "spill_bytes": 0, "fits": True, "default": True}
    asked = []
    module = SimpleNamespace(
        Job=lambda *given: given, compile_kernels=lambda *given: asked.append(given) or [row]
    )
    monkeypatch.setitem(sys.modules, "flashjax.bench.kernels.aot", module)
    monkeypatch.setattr("flashjax.cli.bench.kernels._OFFLINE_PACKAGES", ["jax"])
    monkeypatch.setattr("pallas_kernels.offline.devices.start_on_cpu", lambda: None)
    command = ["bench", "kernels", "--offline", "--json"]
    monkeypatch.setattr(
        "flashjax.planning.placement.workable_layouts", lambda *_: [ParallelConfig(tensor=8)]
    )
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out) == [row]
    assert asked.pop() == ((RELEASE, (), 2**20, "auto", True), list(GPUS), [1, 8], [1, 4096])
    narrowed = [*command, "seam", "-tp=1", "--target=b200", "--batch-size=2", "--input-len=9"]
    for fault in {"spill_bytes": 8}, {"spill_bytes": 0, "fits": False}:
        row |= fault
        assert main(narrowed) == 2
        assert json.loads(capsys.readouterr().out) == [row]
        assert asked.pop() == ((RELEASE, ("seam",), 9, "auto", True), ["b200"], [1], [2])
    row["default"] = False
    assert (main(command), main([*command, "--kernels=triton"])) == (0, 2)
    assert main([*command, "--activations=full", "-tp=1"]) == 0
    assert [(job[3:], tensors) for job, _, tensors, _ in asked[1:]] == [
        (("triton", True), [1, 8]),
        (("auto", False), [1]),
    ]

    assert main([*command, "expert"]) == 2
    assert "experts" in capsys.readouterr().err
    monkeypatch.setattr("flashjax.cli.bench.kernels._OFFLINE_PACKAGES", ["not_installed"])
    assert main(command) == 2
    assert "--group offline" in capsys.readouterr().err


# The script for a GPU.


def test_each_kind_of_kernel_has_its_targets(script):
    row = {"ms": 2, "xla_ms": 1, "bandwidth_share": 0.6, "peak_share": 0.6}
    slower = {"no slower than XLA": False}
    assert script.targets_of(row | {"tokens": 1}, True) == slower | {"70% of bandwidth": False}
    assert script.targets_of(row | {"tokens": 4096}, True) == slower | {"50% of peak": True}
    assert script.targets_of(row | {"tokens": 1, "ms": 1}, False) == {"no slower than XLA": True}


@pytest.mark.parametrize("peer", [{"ms": 1.5}, {"failure": "RuntimeError: no nvcc"}])
def test_the_peer_is_timed_beside_the_experts_in_another_process(script, monkeypatch, capsys, peer):
    def run(job, *_):
        if not hasattr(job, "func"):
            return setup | {"operations": {"experts": ["pallas", "triton"]}, "has_triton": True}
        events.append(job.func.__name__)
        ms = 1 + ("triton" in job.args)
        return peer if job.func.__name__ == "measure" else own | {"ms": ms, "targets": {}}

    events, setup = [], dict.fromkeys(["device", "jax", "kernels", "dtype"])
    setup["ceilings"] = {"bytes_per_s": 1, "flops_per_s": 1}
    own = dict.fromkeys(["relative_error", "correct", "xla_ms", "bandwidth_share", "peak_share"], 1)
    monkeypatch.setitem(sys.modules, "humming", SimpleNamespace(__spec__=True))
    worker = SimpleNamespace(run=run, close=lambda: events.append("close"))
    assert script.measure(worker, script.Jobs(False, 8, 1, 1), ["experts"], 60, None) == 0
    assert events == ["close", "measure", "measure", "close", *["kernel"] * 4]
    out = capsys.readouterr().out
    assert ("2 of 4 targets met" if "ms" in peer else "no nvcc") in out


@pytest.mark.slow
def test_the_script_outlives_a_crash_and_a_hang(script):
    worker, later = script.Worker(), time.monotonic() + 600
    try:
        assert "status 7" in worker.run(functools.partial(os._exit, 7), later)["failure"]
        assert "ValueError" in worker.run(functools.partial(int, "x"), later)["failure"]
        assert "skipped" in worker.run(functools.partial(time.sleep, 600), time.monotonic() + 0.1)
        assert "no answer" in worker.run(functools.partial(time.sleep, 600), later, 0.1)["failure"]
        assert "skipped" in worker.run(dict, time.monotonic())
        assert worker.run(functools.partial(dict, ms=1), later) == {"ms": 1}
    finally:
        worker.close()


@pytest.mark.slow
def test_the_script_needs_only_the_models_imports(tmp_path):
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({NOT_THE_MODELS.split()}))"
    (tmp_path / "sitecustomize.py").write_text(blocker)  # It reaches the second process too.
    flags = ["--demo", f"--json={tmp_path}/out.json", "fp8-queries", "prefill", "decode"]
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/gpu.py", *flags],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    *kernels, prefill, decode = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(row["tokens"], row["kernels"], row["default"], row["correct"]) for row in kernels] == [
        (tokens, name, name == "pallas", True) for tokens in (1, 2) for name in ("pallas", "triton")
    ]
    assert min(prefill["tokens_per_s"], decode["tokens_per_s"]) > 0
    assert "0 failed, 0 skipped" in done.stdout
