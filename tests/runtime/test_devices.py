"""Starting on the device that was asked for, with the memory that is really there."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from conformance import SMALL_ENGINE, TINY

from flashjax import LLM, FlashjaxError
from flashjax.options import Options
from flashjax.runtime import compile_cache, device, platforms
from flashjax.utils import log
from pallas_kernels.router import route
from pallas_kernels.router.types import Routing
from sharding.mesh import ONE_DEVICE

# As JAX's CUDA plugin does with no driver, and as its client does with no usable GPU.
FAILS_TO_LOAD = "def initialize(): raise RuntimeError('cuInit(0) failed')"
FAILS_TO_START = """
from jax._src import xla_bridge
def start(): raise RuntimeError('cuInit(0) failed')
def initialize(): xla_bridge.register_backend_factory('rocm', start, priority=9, fail_quietly=False)
"""
START = """
import sys
from flashjax import FlashjaxError, LLM
from flashjax.runtime.device import start_jax
from flashjax.options import Options
for device in sys.argv[1:]:
    try:
        print(start_jax(Options(device=device)).platform)
    except FlashjaxError as error:
        print(error)
        try:
            LLM("someone/model", device=device)
        except FlashjaxError as again:
            assert str(again) == str(error) and "huggingface_hub" not in sys.modules
"""


def python(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def with_plugin(folder, source):
    (folder / "jax_plugins").mkdir()
    (folder / "jax_plugins/xla_cuda13.py").write_text(source)
    return {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(autouse=True)
def only_on_a_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("these stand in for a GPU")


@pytest.mark.parametrize("source", [FAILS_TO_LOAD, FAILS_TO_START], ids=["load", "start"])
@pytest.mark.slow
def test_a_broken_plugin_is_an_error_for_gpu_and_a_warning_for_auto(tmp_path, source):
    done = python("-c", START, "gpu", "auto", **with_plugin(tmp_path, source))
    assert done.returncode == 0, done.stderr
    refusal, platform = done.stdout.splitlines()
    assert refusal.startswith("device is gpu, but JAX's GPU plugin did not start")
    assert platform == "cpu"
    (warning,) = (line for line in done.stderr.splitlines() if line.startswith("flashjax:"))
    assert warning.startswith("flashjax: the GPU is not in use")
    for line in refusal, warning:
        assert "cuInit(0) failed" in line
        assert "driver" in line


@pytest.mark.slow
def test_a_broken_plugin_does_not_matter_to_cpu(tmp_path):
    done = python("-c", START, "cpu", **with_plugin(tmp_path, FAILS_TO_LOAD))
    assert done.stdout == "cpu\n"
    assert "flashjax:" not in done.stderr


@pytest.mark.slow
def test_selftest_fails_if_the_gpu_is_not_in_use(tmp_path):
    done = python("-m", "flashjax", "selftest", **with_plugin(tmp_path, FAILS_TO_LOAD))
    assert done.returncode == 2
    assert "FAIL device: the GPU is not in use" in done.stdout


@pytest.mark.parametrize("extra", ["cuda", "rocm"])
@pytest.mark.usefixtures("no_gpu_plugins")
def test_a_gpu_without_its_extra_is_pointed_out(monkeypatch, caplog, extra):
    monkeypatch.setattr(type(jax.config), "jax_platforms", None)
    device.start_jax(Options())
    assert "not in use" not in caplog.text
    with pytest.raises(FlashjaxError, match="device is gpu, but JAX finds none"):
        device.start_jax(Options(device="gpu"))
    with pytest.raises(FlashjaxError, match="device is gpu, but JAX finds none"):
        device.start_jax(Options(device="gpu", nnodes=2, data_parallel_size=2))
    monkeypatch.setattr(platforms, "_has_gpu", lambda name: name == extra)
    device.start_jax(Options())
    assert f"--extra {extra}" in caplog.text


def test_the_image_asks_for_a_gpu_and_for_the_jax_that_is_tested(monkeypatch, capsys):
    pytest.importorskip("cyclopts")
    from flashjax.cli.main import main

    root = Path(__file__).parents[2]
    dockerfile = (root / "Dockerfile").read_text()
    version = re.search("ARG JAX=(.*)", dockerfile)[1]
    assert f'"jax=={version}"' in (root / "pyproject.toml").read_text()
    monkeypatch.setenv(*re.search(r"(FLASHJAX_DEVICE)=(\w+)", dockerfile).groups())
    assert main(["generate", "a"]) == 2
    assert "device is gpu, but" in capsys.readouterr().err
    # A command that runs no engine does not take the variable for an engine's flag.
    monkeypatch.setattr("flashjax.bench.load.client.Client._fetch", lambda *_: {"data": []})
    assert main(["bench", "serve"]) == 2
    assert "cannot list the models" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_cpu_needs_no_triton_back_end():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_ENGINE.items()]
    script = f"""
import sys
sys.modules["jax.experimental.pallas.triton"] = None
from flashjax.cli.main import main
import flashjax.selftest.checks, serving.http.server
sys.exit(main(["generate", "a", "--model={TINY}", "--max-tokens=1", *{flags!r}]))
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_a_gpu_that_another_process_holds_is_refused(monkeypatch):
    taken = []

    def take():
        if len(taken) == 10:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        taken.append(1)

    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    monkeypatch.setattr(device, "_CLAIM_BYTES", 1024)
    device.require_gpu_memory(ONE_DEVICE, 4096)  # Really taken, on the CPU.
    monkeypatch.setattr(device, "_CLAIM_BYTES", 10**9)
    monkeypatch.setattr(device, "_filler", lambda _: take)
    with pytest.raises(FlashjaxError, match=r"10\.0 GB free, but 70\.0 GB.*CUDA_VISIBLE_DEVICES"):
        device.require_gpu_memory(ONE_DEVICE, 70 * 10**9)


def test_a_gpu_with_no_reported_limit_is_not_sized_from_the_host(monkeypatch):
    monkeypatch.setattr(device, "start_jax", lambda _: device.Backend("xla", "gpu"))
    with pytest.raises(FlashjaxError, match=r"does not report.*num_pages"):
        LLM(TINY, **SMALL_ENGINE | {"num_pages": None})


def test_a_large_share_leaves_nccl_room(monkeypatch):
    monkeypatch.setattr(device, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(os, "environ", {})
    for asked, given in (0.97, "0.93"), (0.5, "0.5"):
        device._claim_gpu_share(asked)
        assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == given


@pytest.mark.parametrize(
    ("line", "root", "limit", "stat"),
    [
        ("0::/slurm/job/step", "", "memory.max", "anon"),
        ("7:cpu,memory:/slurm/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_memory_limit_of_a_job_is_seen(monkeypatch, tmp_path, line, root, limit, stat):
    (job := tmp_path / root / "slurm/job").mkdir(parents=True)
    (job / limit).write_text("5000\n")
    (job / "memory.stat").write_text(f"{stat} 1000\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(device, "_CGROUP", tmp_path)
    monkeypatch.setattr(device, "_OWN_CGROUPS", tmp_path / "own")
    assert device.free_host_memory() == 4000


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"job/cpu.max": "1650000 100000", "cpu.max": "max 100000"}, 16),
        ({"job/cpu.max": "max 100000", "cpu.max": "50000 100000"}, 1),
        ({"cpu/job/cpu.cfs_quota_us": "400000", "cpu/job/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_cpu_quota_of_a_job_is_seen(monkeypatch, tmp_path, files, cpus):
    for name, text in (files | {"own": "0::/job\n3:cpu,cpuacct:/job"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(device, "_CGROUP", tmp_path)
    monkeypatch.setattr(device, "_OWN_CGROUPS", tmp_path / "own")
    assert device.cpu_quota() == cpus


@pytest.mark.parametrize(("tensor", "data", "apart"), [(1, 2, True), (2, 1, False)])
def test_hosts_autotune_apart_or_else_keep_no_compiled_code(monkeypatch, tensor, data, apart):
    options = Options(nnodes=2, tensor_parallel_size=tensor, data_parallel_size=data)
    updates = {}
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    monkeypatch.setattr(compile_cache, "compilation_cache", SimpleNamespace(reset_cache=list))
    device._configure_devices(options)
    compile_cache.set_up(options, on_gpu=True)
    assert ("shard_autotuning=false" in os.environ["XLA_FLAGS"]) == apart
    assert updates.get("jax_enable_compilation_cache", True) == apart


def test_a_kernels_compiled_form_does_not_name_the_install():
    compile_cache.set_up(Options(), on_gpu=False)
    gpu = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="cuda")
    routing = Routing(np.ones((1, 8), "f4"), *np.ones((2, 8), "f4"), *np.ones((2, 1), bool))
    choose = jax.jit(lambda routing: route(routing, 2, 1.0, device.Backend("pallas", "gpu")))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=gpu)):
        text = choose.trace(routing).lower(lowering_platforms=("cuda",)).as_text()
    assert "pallas_kernels/router/pallas_triton.py" in text
    assert "/pallas_kernels/" not in text


def test_the_compile_cache_drops_what_was_used_least_recently(tmp_path):
    for age, name in enumerate(["new-cache", "old-cache", "older-cache", "other"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (1000 - age, 0))
    compile_cache.trim(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new-cache", "old-cache", "other"]


def test_with_no_terminal_a_long_stage_logs_its_rate_and_the_time_left(monkeypatch, caplog):
    from servers import wait_until

    monkeypatch.setattr(log, "LOG_SECONDS", 0.01)
    with log.progress("Loading", 8 * 10**9, in_bytes=True) as advance:
        advance(2 * 10**9)
        wait_until(lambda: "left" in caplog.text)
    assert "loading: 2.0 GB of 8.0 GB" in caplog.text
    assert "B/s, about" in caplog.text


def test_a_terminal_gets_a_bar_that_log_lines_do_not_run_into(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(log.logger, "propagate", False)
    filters = list(log.logger.filters)
    with log.progress("Loading", 8 * 10**9, in_bytes=True):
        log.logger.info("a notice")
    assert re.search(r"Loading: .*/8\.00G .*\rflashjax: a notice\n", capsys.readouterr().err)
    assert log.logger.filters == filters
