"""The kernels cross-compiled for Arm, under QEMU, against the portable ones on this processor."""

import collections
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pallas_kernels.cpp import build

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
DRIVER = Path(__file__).with_name("run_kernels.cc")

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["c++", COMPILER, EMULATOR])),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)


def results_of(*command):
    by_set = collections.defaultdict(list)
    for line in subprocess.check_output(command, text=True).splitlines():
        instruction_set, kernel, *values = line.split()
        by_set[instruction_set].append((kernel, np.array(values, float)))
    return by_set


@pytest.mark.slow
def test_neon_and_portable_code_on_arm(tmp_path, monkeypatch):
    build.link([COMPILER], [DRIVER], arm := tmp_path / "arm", "-static")
    monkeypatch.setattr(build, "_SETS", {})
    build.link(["c++"], [DRIVER], native := tmp_path / "native")
    wanted = results_of(native)["portable"]
    assert len(wanted) == 29
    for processor, sets in ("neoverse-n1", ["portable", "neon"]), ("cortex-a72", ["portable"]):
        results = results_of(EMULATOR, "-cpu", processor, arm)
        assert list(results) == sets
        for name in sets:
            for (kernel, actual), (_, values) in zip(results[name], wanted, strict=True):
                errors = abs(actual - values) / (abs(values) + np.median(abs(values)))
                # Arm fuses its multiply-adds, so a value on a tie may round to the other integer.
                assert np.median(errors) < 1e-6, (name, kernel)
                assert errors.max() < (0.1 if "int8" in kernel else 1e-3), (name, kernel)
