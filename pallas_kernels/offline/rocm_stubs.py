"""Stand-ins for ROCm's libraries, which XLA's plugin links to but never calls as it compiles."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_HIP_ERROR_NO_DEVICE = 100
# A function that a library leaves for others to define, and the version that it asks for.
_UNDEFINED = re.compile(r"FUNC +GLOBAL +\w+ +UND (\w+)(?:@([\w.]+))?")


def stand_in_for_missing(users: Sequence[Path]) -> None:
    """Load an empty library in place of each one that `users` need and this machine lacks."""
    options = "--wide", "--dynamic", "--dyn-syms"
    listing = subprocess.check_output(["readelf", *options, *users], text=True)
    needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", listing))
    if not (missing := sorted(name for name in needed if not _loads(name))):
        return
    present = [ctypes.CDLL(name) for name in needed.difference(missing)]
    functions = {
        name: version
        for name, version in _UNDEFINED.findall(listing)
        if not any(hasattr(library, name) for library in present)
    }
    source = "".join(f"int {name}() {{ return {_HIP_ERROR_NO_DEVICE}; }}\n" for name in functions)
    script = "".join(
        f"{version} {{ {''.join(f'{f};' for f, own in functions.items() if own == version)} }};\n"
        for version in set(functions.values()) - {""}
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stubs.c").write_text(source)
        Path(folder, "versions").write_text(script)
        subprocess.run(["cc", "-c", "-fPIC", "stubs.c"], cwd=folder, check=True)
        for name in missing:  # The loader takes a library that is loaded already by its soname.
            link = ["cc", "-shared", "stubs.o", f"-Wl,-soname={name},--version-script=versions"]
            subprocess.run([*link, "-o", name], cwd=folder, check=True)
            ctypes.CDLL(str(Path(folder, name)))


def _loads(name: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(name))
    return False
