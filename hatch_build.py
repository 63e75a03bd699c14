"""Adds the C++ kernels to a wheel. If they cannot be built, the package works without them."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        builder = runpy.run_path(f"{self.root}/pallas_kernels/cpp/build.py")
        in_tree = builder["library_path"]()
        self._scratch = tempfile.TemporaryDirectory()
        library = in_tree if version == "editable" else Path(self._scratch.name, in_tree.name)
        try:
            if not library.exists():
                builder["build"](library)
        except (builder["BuildError"], OSError) as error:
            self.app.display_warning(f"flashjax will use XLA on a CPU, because {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = str(in_tree.relative_to(self.root))
            build_data.update(pure_python=False, infer_tag=True)
