import functools
import gc
import os
import shutil
import signal
import threading
from pathlib import Path

# Before JAX is imported. The tests are bound by compile time, which these flags cut.
# Subprocesses and later runs share the compiled code, apart from the user's own.
_COMPILED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flashjax-tests")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_COMPILED))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Level 0 compiles a third sooner and runs a third slower, which pays only for the meshes.
_LEVEL = 0 if "JAX_NUM_CPU_DEVICES" in os.environ else 1
os.environ.setdefault(
    "XLA_FLAGS",
    f"--xla_backend_optimization_level={_LEVEL} --xla_gpu_autotune_level=0 "
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
)
gc.set_threshold(50_000, 20, 20)  # As the command does: tracing makes objects that last.
# A shell's background job ignores Ctrl-C, and so would the commands that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

import jax
import numpy as np
import pytest
from conformance import DEMO_ENGINE, FEATURES, SMALL_ENGINE, TINY
from jax.experimental import pallas as pl

from flashjax import LLM
from flashjax.engine.runner.drafter import DSparkRunner
from flashjax.engine.runner.model_runner import ModelRunner
from flashjax.runtime import compile_cache
from pallas_kernels.backend import Backend
from pallas_kernels.cpp import library
from pallas_kernels.pallas_triton import indexing


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Compiling keeps one core busy, so two processes share the tests, unless they need a GPU."""
    unset = getattr(config.option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if unset and "gpu" not in config.option.markexpr and not config.option.usepdb:
        config.option.numprocesses, config.option.dist = 2, "worksteal"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for tier in "slow", "exhaustive":
            if any(_applies(mark, item) for mark in item.iter_markers(f"{tier}_if")):
                item.add_marker(tier)
        if item.get_closest_marker("exhaustive") and not item.get_closest_marker("mesh"):
            item.add_marker("slow")
    result = yield
    # Each process starts on one half of the list, so this has them compile different engines.
    items.sort(key=lambda item: ("demo" in item.fixturenames) - ("engine" in item.fixturenames))
    return result


def _applies(mark, item):
    """Each keyword names a parameter or a fixture's, and gives its value or a list of them."""
    return all(
        item.callspec.params[name] in (wanted if isinstance(wanted, list) else [wanted])
        for name, wanted in mark.kwargs.items()
    )


@pytest.fixture(scope="session", autouse=True)
def unchecked_kernels():
    """The check at start-up compiles every kernel once more. `test_kernel_check.py` runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "flashjax.engine.loader.with_checked_kernels", lambda _, execution, __: execution
        )
        yield


def pytest_unconfigure():
    compile_cache.trim(_COMPILED, 2**30)


@pytest.fixture(autouse=True)
def room_to_compile(request):
    """Each compiled kernel takes memory mappings, and past Linux's 65,530 a compile aborts."""
    mappings, is_long = Path("/proc/self/maps"), request.node.get_closest_marker("exhaustive")
    if is_long and mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    """A test that takes this is also one of `pytest -m gpu`."""
    if request.param != jax.default_backend():
        pytest.skip(f"JAX is not on a {request.param}")
    return request.param


@pytest.fixture(scope="session", params=["xla", "pallas", "triton", "cpp"])
def backend(request, platform):
    if request.param == "triton":
        pytest.importorskip("triton" if platform == "cpu" else "jax_triton")
    if request.param != "cpp":
        return Backend(request.param, platform)
    if platform != "cpu" or not shutil.which("c++"):
        pytest.skip("needs a CPU and a compiler")
    return library.fastest(full_precision=True)


@pytest.fixture(scope="session")
def kernels(backend):
    """For a whole engine. On a GPU each takes long to compile, so only the default is built."""
    if backend == Backend("xla", "gpu"):
        pytest.skip("the kernel tests cover XLA on a GPU")
    return backend.kernels


@pytest.fixture
def checked_accesses(monkeypatch):
    """Fails the test if an interpreted kernel that it traces reads or writes out of range.

    The interpreter would clamp such an index, and a GPU would follow it.
    """
    faults, locate = [], indexing.locate

    def checked(ref, axes):
        index, mask = locate(ref, axes)
        wrong = False
        for ids, size in zip(index, ref.shape, strict=True):
            wrong |= (ids < 0) | (ids >= size)
        report = functools.partial(jax.debug.callback, lambda: faults.append(ref_shape))
        ref_shape = ref.shape
        pl.when((wrong if mask is None else wrong & mask).any())(report)
        return index, mask

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(indexing, "locate", checked)
    yield faults
    jax.effects_barrier()
    assert not faults, "these are the shapes of the operands"


@pytest.fixture(scope="session")
def engine():
    """Makes engines in `exact` mode, once for each set of options.

    Engines share compiled code if their pools and slots have the same sizes.
    """
    made = {}

    def make(**options):
        options = SMALL_ENGINE | options
        key = frozenset(options.items())
        if key not in made:
            made[key] = LLM(TINY, **options)
        return made[key]

    return make


@pytest.fixture(scope="session")
def llm(engine):
    return engine()


@pytest.fixture(scope="session")
def demo():
    return LLM(**DEMO_ENGINE)


@pytest.fixture
def gate(demo, monkeypatch):
    """While it is clear, the demo's steps hang."""
    opened, run = threading.Event(), demo.engine.runner.execute
    monkeypatch.setattr(demo.engine.runner, "execute", lambda *a: opened.wait(60) and run(*a))
    yield opened
    opened.set()


@pytest.fixture
def featured(engine):
    """Makes engines with every feature on, and nothing cached yet."""

    def make(**options):
        llm = engine(**FEATURES | options)
        llm.engine.reset_prefix_cache()
        return llm

    return make


@pytest.fixture
def drafts_seen(monkeypatch):
    """DSpark's output for each request of each step: (request, tokens known, draft)."""
    seen, owners, draft, execute = [], {}, DSparkRunner.__call__, ModelRunner.execute

    def note_owners(runner, plan):
        owners.update({(new.rank, new.slot): new for new in plan.new_requests})
        owners["state"] = runner.slots.state
        execute(runner, plan)

    def record(*arguments):
        cache, state, drafts = draft(*arguments)
        for rank, slots in enumerate(np.asarray(state).view(owners["state"])[..., 0]):
            first = rank * len(drafts.tokens) // len(state)
            for row, slot in enumerate(np.flatnonzero(slots["num_tokens"]), first):
                own = jax.tree.map(lambda array, row=row: np.asarray(array)[row], drafts)
                seen.append((owners[rank, slot], slots["length"][slot], own))
        return cache, state, drafts

    monkeypatch.setattr(ModelRunner, "execute", note_owners)
    monkeypatch.setattr(DSparkRunner, "__call__", record)
    return seen


@pytest.fixture
def no_gpu_plugins(monkeypatch):
    """The `offline` group has some, which cannot start."""
    monkeypatch.setattr("flashjax.runtime.platforms._plugins", list)
    monkeypatch.setattr("flashjax.runtime.platforms._failures", [])


@pytest.fixture
def notices(caplog, monkeypatch):
    """The log, with every warning that is given once yet to be given."""
    monkeypatch.setattr("flashjax.utils.log._noticed", set())
    return caplog


@pytest.fixture
def own_cache_folder(tmp_path, monkeypatch):
    """For what flashjax keeps from one start to the next, but for compiled code."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def checkpoint(tmp_path):
    """A copy of the tiny checkpoint, to damage."""
    return shutil.copytree(TINY, tmp_path / "tiny")
