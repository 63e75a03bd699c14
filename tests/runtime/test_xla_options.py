"""XLA's compiler options for a GPU's fused layers."""

import jax
import pytest

from flashjax.runtime.xla_options import options_for_layers
from pallas_kernels.backend import Backend

COMMANDS, TUNER = "xla_gpu_enable_command_buffer", "xla_gpu_experimental_enable_fusion_autotuner"


@pytest.mark.parametrize(
    ("kernels", "flags", "given"),
    [
        ("pallas", "", {COMMANDS, TUNER}),
        ("xla", "", {COMMANDS}),
        ("pallas", f"--{COMMANDS}=", {TUNER}),
        ("pallas", f"--{COMMANDS}_telemetry=true", {COMMANDS, TUNER}),
        ("pallas", f"--{TUNER}=true", {COMMANDS}),
    ],
)
def test_this_xla_takes_the_options_and_the_users_flags_come_first(
    monkeypatch, kernels, flags, given
):
    jax.devices()  # XLA has read its real flags.
    monkeypatch.setenv("XLA_FLAGS", flags)
    options = options_for_layers(Backend(kernels, "gpu"))
    assert set(options) == given
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2


def test_nccl_stays_outside_command_buffers_and_amd_keeps_xlas_own_list():
    assert "COLLECTIVES" not in options_for_layers(Backend("pallas", "gpu"))[COMMANDS].split(",")
    for kernels in "pallas", "xla":
        assert COMMANDS not in options_for_layers(Backend(kernels, "gpu", "mi300x"))
