"""Compile the C++ kernels, when installing or with `python -m pallas_kernels.cpp.build`.

The package's build runs this file alone, so it imports nothing of the project.
"""

import contextlib
import hashlib
import importlib.util
import os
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
_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"{_AVX2} -mavx512bw -mavx512vl -mavx512bf16"
# For each processor, the flags and sources of its instruction sets. Plainest first: of the standard
# library's functions, the linker keeps the first copy.
_PORTABLE = {"portable": ("", ["kernels.cc", "int8.cc"])}
_X86 = {
    "avx2": (_AVX2, ["kernels.cc", "int8.cc"]),
    "avx_vnni": (f"{_AVX2} -mavxvnni", ["int8.cc"]),
    "avx512": (_AVX512, ["kernels.cc", "int8.cc"]),
    "avx512_vnni": (f"{_AVX512} -mavx512vnni", ["int8.cc"]),
    "amx": (f"{_AVX512} -mamx-tile -mamx-bf16", ["amx.cc"]),
}
_ARM = {"neon": ("-march=armv8.2-a+dotprod", ["int8.cc"])}
_SETS = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}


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
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "library")
        mains = [FOLDER / "bindings.cc", FOLDER / "host_experts.cc"]
        link(compiler, mains, built, "-shared", f"-I{headers}")
        _install(built, library)


def link(compiler: list[str], mains: list[Path], result: Path, *options: str) -> None:
    """Compile `mains`, with the kernels of every instruction set that the compiler knows."""

    def run(*arguments: object) -> str:
        command = [*compiler, *_FLAGS, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"{compiler[0]} failed:\n{done.stderr[-4000:]}")
        return done.stdout

    sets = dict(_PORTABLE)
    for name, (flags, sources) in _SETS.get(run("-dumpmachine").split("-")[0], {}).items():
        with contextlib.suppress(BuildError):  # An older compiler lacks the newer ones.
            run(*flags.split(), "-E", "-xc++", os.devnull)
            sets[name] = flags, sources
    present = [f"-DHAS_{name}" for name in sets]
    units = [["-O2", *options, f"-I{FOLDER}", *present, main] for main in mains] + [
        ["-O3", f"-DINSTRUCTIONS={name}", *flags.split(), FOLDER / source]
        for name, (flags, sources) in sets.items()
        for source in sources
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{scratch}/{index}.o" for index in range(len(units))]
        list(pool.map(lambda unit, target: run("-c", *unit, "-o", target), units, objects))
        run(*options, *objects, "-o", result)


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
