"""Compile the C++ kernels, when installing or with `python -m pallas_kernels.cpp.build`.

The package's build runs this file alone, so it imports nothing of the project.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-w", "-pthread"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# Plainest first: of the standard library's functions, the linker keeps the first copy.
_X86_SETS = {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512bw", "-mavx512vl", "-mavx512bf16"]}


class BuildError(Exception):
    pass


def library_path() -> Path:
    """Named after its sources, so that a library from older ones is never loaded."""
    digest = hashlib.sha256()
    for source in sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cc")]):
        digest.update(source.read_bytes())
    return FOLDER / f"libkernels-{digest.hexdigest()[:12]}.so"


def build(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler named {compiler[0]}")
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, which has XLA's headers, is not installed")
    headers = Path(jaxlib.origin).parent / "include"
    sets = {"portable": [], **(_X86_SETS if platform.machine() in ("x86_64", "amd64") else {})}
    units = [["-O2", f"-I{headers}", str(FOLDER / "bindings.cc")]] + [
        ["-O3", f"-DINSTRUCTIONS={name}", *flags, str(FOLDER / "kernels.cc")]
        for name, flags in sets.items()
    ]

    def run(*arguments: str) -> None:
        done = subprocess.run([*compiler, *_FLAGS, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"{compiler[0]} failed:\n{done.stderr[-4000:]}")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{scratch}/{index}.o" for index in range(len(units))]
        list(pool.map(lambda unit, target: run("-c", *unit, "-o", target), units, objects))
        run("-shared", *objects, "-o", f"{scratch}/library")
        _install(Path(scratch, "library"), library)


def is_cut_off(library: Path) -> bool:
    """Loading such a file would kill the process. An ELF file ends with its section headers."""
    with library.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02"):
        return False  # The loader judges these safely.
    start, size, count = struct.unpack_from("=Q10xHH", header, 40)
    return library.stat().st_size < start + size * count


def _install(built: Path, library: Path) -> None:
    """By renaming: a full disk may cut a copy off, and a process may have the old file mapped."""
    with tempfile.TemporaryDirectory(dir=library.parent) as beside:
        os.replace(shutil.copy(built, beside), library)
    for old in set(library.parent.glob("libkernels-*.so")) - {library}:
        old.unlink()


if __name__ == "__main__":
    try:
        build(library_path())
    except (BuildError, OSError) as error:
        sys.exit(f"cannot build the C++ kernels: {error}")
