"""The full model, abstract, on NVIDIA GPUs that are not there. Run its importers with

uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt python ...
"""

import contextlib
import mmap
from importlib import resources
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import topologies

from checkpoints_convert.plan import GPUS, plan_for
from flashjax.checkpoint.weights import spread_abstract_weights
from flashjax.config import RELEASE
from flashjax.engine.runner.abstract import AbstractRunner
from flashjax.model.transformer import EngramHost, ExecutionConfig, Transformer
from pallas_kernels.backend import Backend
from pallas_kernels.formats import QuantizedArray
from sharding.mesh import DeviceMesh
from sharding.parallel_config import ParallelConfig

jax.config.update("jax_platforms", "cpu")

NAMES = {"h100": "NVIDIA H100 80GB HBM3", "b200": "NVIDIA B200"}


def absent_gpus(gpu: str, count: int) -> list[Any]:
    """XLA needs a description of the GPU. The plugin has one inside it, but no way to ask."""
    library = resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    last_line = f'device_description_str: "{NAMES[gpu]}"'.encode()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (end := data.find(last_line)) < 0:
            raise ValueError(f"the CUDA plugin has no description of {gpu}")
        text = data[data.rfind(b"gpu_device_info {", 0, end) : end + len(last_line)].decode()
    options: Any = {"target_config": text, "topology": f"1x1x{count}"}
    return list(topologies.get_topology_desc("offline", "cuda", **options).devices)


class AbstractFullModel:
    """The full model with no weights, and the KV cache that `flashjax plan` chooses."""

    def __init__(self, gpu: str, layout: ParallelConfig) -> None:
        self.mesh = mesh = DeviceMesh.of(layout, absent_gpus(gpu, layout.size))
        execution = ExecutionConfig("bfloat16", True, Backend("pallas", "gpu", gpu), mesh)
        self.model = model = Transformer(RELEASE, execution)
        plan = plan_for(model, GPUS[gpu], layout)
        assert plan is not None
        tables: Any = {}
        for layer in RELEASE.engram_layer_ids if plan.host_tables else ():
            del model.layers[layer].engram.embed
            tables[layer] = lambda ids: QuantizedArray(
                *(np.empty((*ids.shape, n), np.uint8) for n in (256, 8))  # type: ignore[arg-type]
            )
        spread_abstract_weights(model)
        model.engram_host = EngramHost(cast(Any, None), tables)  # An empty batch hashes nothing.
        self.plan, self.runner = plan, AbstractRunner(model, plan.limits)

    def on_its_gpus(self) -> contextlib.AbstractContextManager[Any]:
        """Pallas reads the GPU's kind from here."""
        assert self.mesh.devices is not None
        return jax.sharding.use_abstract_mesh(self.mesh.devices.abstract_mesh)

    def lower(self, rows: int) -> list[Any]:
        """The executables of a forward pass."""
        with self.on_its_gpus():
            return [lower() for lower in self.runner.forward_lowerings(rows)]
