"""What a full disk or a crash leaves in a cache does not outlast the next start."""

import errno
import shutil
import zlib
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from flashjax.checkpoint.fingerprint import remembered
from flashjax.options import Options
from flashjax.runtime import compile_cache
from pallas_kernels.cpp import build, library

DAMAGES = {
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda _: b"",
    "zeroed": lambda data: bytes(len(data)),
    "no code": lambda _: zlib.compress(b"garbage" * 9),
}


@pytest.fixture(params=["own", "chosen"])
def compiled_code(request, tmp_path, monkeypatch):
    """The folder of an empty compilation cache."""
    folder = tmp_path / "flashjax/xla"
    settings = {
        "jax_compilation_cache_dir": str(folder) if request.param == "chosen" else None,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    configure(settings)
    compile_cache.set_up(Options(), on_gpu=False)
    yield folder
    configure(before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_compiled_code_is_replaced(compiled_code, caplog, damage):
    def start():
        assert int(jax.jit(lambda x: 3 * x)(2)) == 6  # A new function, so only the disk knows it.

    start()
    (entry,) = compiled_code.glob("*-cache")
    entry.write_bytes(damaged := DAMAGES[damage](entry.read_bytes()))
    start()
    assert entry.read_bytes() != damaged
    start()
    assert caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_fingerprint_is_computed_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    digest = remembered("name", lambda: bytes(range(32)))
    (saved := tmp_path / "flashjax/identities/name").write_bytes(DAMAGES[damage](digest))
    assert remembered("name", lambda: digest) == saved.read_bytes() == digest


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_does_not_kill_the_process(tmp_path, monkeypatch, damage):
    if not build.library_path().exists():
        pytest.skip("needs the C++ kernels")
    (path := tmp_path / "library.so").write_bytes(
        DAMAGES[damage](build.library_path().read_bytes())
    )
    monkeypatch.setattr(library, "library_path", lambda: path)
    with pytest.raises(library.Unavailable, match="cannot be loaded"):
        library.instruction_sets.__wrapped__()


def test_a_full_disk_leaves_the_library_as_it_was(tmp_path, monkeypatch):
    def copy_half(_, target, **__):
        Path(target).write_text("ha")
        raise OSError(errno.ENOSPC, "No space left on device")

    (built := tmp_path / "built").write_text("new")
    (path := tmp_path / "libkernels-1.so").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_half)
        with pytest.raises(OSError, match="No space"):
            build._install(built, path)
    assert (path.read_text(), set(tmp_path.iterdir())) == ("old", {built, path})
    build._install(built, newer := tmp_path / "libkernels-2.so")
    assert (newer.read_text(), set(tmp_path.iterdir())) == ("new", {built, newer})
