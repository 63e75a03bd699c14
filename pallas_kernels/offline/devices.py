"""Compile-only JAX devices, for which XLA's GPU plugins compile as they would for real ones."""

import contextlib
import functools
import importlib
import logging
import mmap
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, use_abstract_mesh

from pallas_kernels.gpus import GPUS
from pallas_kernels.offline.rocm_stubs import stand_in_for_missing

# XLA's description of each GPU, or of a relative,
_DESCRIPTIONS = {
    "h100": "NVIDIA H100 80GB HBM3",
    "b200": "NVIDIA B200",
    "mi300x": "MI300X",
    "mi355x": "MI350X",
    "a100": "NVIDIA A100-SXM4-80GB",
    "rtx3090": "NVIDIA RTX A6000",
    "rtx4090": "NVIDIA RTX A6000",
    "rtx6000": "NVIDIA RTX PRO 6000 Blackwell",
    "gb10": "NVIDIA RTX PRO 6000 Blackwell",
}
# and the name that it is given if Pallas would not infer the right architecture from its own.
_NAMES = {
    "mi300x": "gfx942",
    "mi355x": "gfx950",
    "rtx3090": "NVIDIA A10",
    "rtx4090": "NVIDIA GeForce RTX 4090",
    "gb10": "NVIDIA GB10",
}


def start_on_cpu() -> None:
    """Start JAX, without the traceback that the ROCm plugin logs on finding no GPU."""
    jax.config.update("jax_platforms", "cpu")
    with mock.patch.object(logging.getLogger("jax._src.xla_bridge"), "disabled", True):
        jax.devices()


@functools.cache
def absent_gpus(target: str, count: int = 1, memory_bytes: int | None = None) -> list[Any]:
    """`memory_bytes` replaces the target's own, past which XLA would rematerialise."""
    start_on_cpu()
    if GPUS[target].is_amd:
        _register_rocm()
    description = _description(target)
    if memory_bytes:
        description = re.sub(r"(?<=device_memory_size: )\d+", str(memory_bytes), description)
    options: Any = {"target_config": description, "topology": f"1x1x{count}"}
    platform = "rocm" if GPUS[target].is_amd else "cuda"
    return list(topologies.get_topology_desc("offline", platform, **options).devices)


@contextlib.contextmanager
def lowering_for(target: str, mesh: Mesh | None = None) -> Iterator[None]:
    """Tell Pallas and jax-triton which GPU they lower for, as they would ask a real one."""
    mesh = Mesh(absent_gpus(target), ("gpu",)) if mesh is None else mesh
    questions = "get_arch_details", "get_compute_capability"
    answers: Any = dict.fromkeys(questions, lambda _: GPUS[target].architecture)
    with use_abstract_mesh(mesh.abstract_mesh), mock.patch.multiple("jaxlib.gpu_triton", **answers):
        yield


def _description(target: str) -> str:
    """XLA's plugins have descriptions of many GPUs inside them, but no way to ask for one."""
    library = resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    gpu, last_line = GPUS[target], f'device_description_str: "{_DESCRIPTIONS[target]}"'.encode()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (end := data.find(last_line)) < 0:
            raise ValueError(f"XLA's CUDA plugin has no description of {target}")
        text = data[data.rfind(b"gpu_device_info {", 0, end) : end + len(last_line)].decode()
    text = text.replace(
        f'"{_DESCRIPTIONS[target]}"', f'"{_NAMES.get(target, _DESCRIPTIONS[target])}"'
    )
    if isinstance(gpu.architecture, int):
        text = re.sub(r"\bminor: \d+", f"minor: {gpu.architecture % 10}", text, count=1)
    return re.sub(r"\bcore_count: \d+", f"core_count: {gpu.cores}", text)


@functools.cache
def _register_rocm() -> None:
    plugin = importlib.import_module("jax_plugins.xla_rocm7")
    folder, extensions = (Path(str(resources.files(name))) for name in (plugin, "jax_rocm7_plugin"))
    own = extensions / "rocm_plugin_extension.so", extensions / "_triton.so"
    stand_in_for_missing([folder / "xla_rocm_plugin.so", *own])
    if jax._src.hardware_utils.num_available_amd_gpus(stop_at=1):  # It has registered itself.
        return
    with mock.patch("jax._src.hardware_utils.num_available_amd_gpus", return_value=1):
        importlib.reload(plugin).initialize()
    for name, call in importlib.import_module("jax_rocm7_plugin._triton").registrations().items():
        jax.ffi.register_ffi_target(name, call, "ROCM")
