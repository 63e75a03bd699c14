"""XLA's compiler options for the executables of a GPU's step."""

import jax
import pytest

from flashjax.runtime.xla_options import step_options
from pallas_kernels.backend import Backend

COMMANDS, TUNER = "xla_gpu_enable_command_buffer", "xla_gpu_experimental_enable_fusion_autotuner"
SIZE = "xla_gpu_graph_min_graph_size"


@pytest.mark.parametrize(
    ("kernels", "flags", "given"),
    [
        ("pallas", "", {SIZE, COMMANDS, TUNER}),
        ("xla", "", {SIZE, COMMANDS}),
        ("pallas", f"--{COMMANDS}=", {SIZE, TUNER}),
        ("pallas", f"--{COMMANDS}_telemetry=true", {SIZE, COMMANDS, TUNER}),
        ("pallas", f"--{TUNER}=true", {SIZE, COMMANDS}),
    ],
)
def test_this_xla_takes_the_options_and_the_users_flags_come_first(
    monkeypatch, kernels, flags, given
):
    jax.devices()  # XLA has read its real flags.
    monkeypatch.setenv("XLA_FLAGS", flags)
    options = step_options(Backend(kernels, "gpu"))
    assert set(options) == given
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2


def test_nccl_stays_outside_command_buffers_and_amd_keeps_xlas_own_list():
    assert "COLLECTIVES" not in step_options(Backend("pallas", "gpu"))[COMMANDS].split(",")
    for kernels in "pallas", "xla":
        assert COMMANDS not in step_options(Backend(kernels, "gpu", "mi300x"))
