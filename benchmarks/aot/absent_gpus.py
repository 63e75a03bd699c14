"""The full model, abstract, on GPUs that are not there. Run its importers with

uv run --isolated --no-project --with . --with-requirements benchmarks/aot/full_size.txt python ...

or for an AMD GPU, whose plugin is a version behind, with `uv run --isolated --group offline`.
"""

import contextlib
import dataclasses
from typing import Any, cast

import numpy as np
from jax.sharding import Mesh

from checkpoints_convert.plan_host import host_plan_for
from checkpoints_convert.plan_memory import plan_for
from flashjax.checkpoint.weights import spread_abstract_weights
from flashjax.config import RELEASE
from flashjax.engine.runner.abstract import AbstractRunner
from flashjax.model.moe import ExpertsOnHost
from flashjax.model.transformer import EngramHost, ExecutionConfig, Transformer
from flashjax.planning.machines import ANY_HOST, GPUS
from pallas_kernels.defaults import backend_for
from pallas_kernels.formats import QuantizedArray
from pallas_kernels.offline.devices import absent_gpus, lowering_for, start_on_cpu
from sharding.mesh import DeviceMesh
from sharding.parallel_config import EVERY, ParallelConfig

start_on_cpu()

type Changes = dict[str, Any] | None
"""Values for some fields, in place of the defaults."""


class AbstractFullModel:
    """The full model with no weights, and the KV cache that `flashjax plan` chooses."""

    def __init__(
        self, gpu: str, layout: ParallelConfig, limits: Changes = None, backend: Changes = None
    ) -> None:
        self.gpu = target = GPUS[gpu].target
        # Even one GPU needs a mesh here, as it is not JAX's default device.
        devices = absent_gpus(target, layout.size, int(GPUS[gpu].gibibytes * 2**30))
        grid = np.reshape(devices, (layout.data, layout.tensor))
        self.mesh = mesh = DeviceMesh(layout, Mesh(grid, EVERY))
        kernels = dataclasses.replace(backend_for(target), **backend or {})
        execution = ExecutionConfig("bfloat16", True, kernels, mesh)
        self.model = model = Transformer(RELEASE, execution)
        plan = plan_for(model, GPUS[gpu], layout)
        if plan is None:  # The experts stay on the host.
            offloaded = host_plan_for(RELEASE, GPUS[gpu], layout.size, ANY_HOST)
            assert offloaded is not None
            plan, host = offloaded.device, offloaded.model.execution.host_backend
            model.execution = dataclasses.replace(execution, host_backend=host)
            for moe in model.moe_layers().values():
                moe.experts = ExpertsOnHost()
        tables: Any = {}
        for layer in RELEASE.engram_layer_ids if plan.host_tables else ():
            del model.layers[layer].engram.embed
            tables[layer] = lambda ids: QuantizedArray(
                *(np.empty((*ids.shape, n), np.uint8) for n in (256, 8))  # type: ignore[arg-type]
            )
        spread_abstract_weights(model)
        model.engram_host = EngramHost(cast(Any, None), tables)  # An empty batch hashes nothing.
        self.plan, self.runner = plan, AbstractRunner(model, plan.limits._replace(**limits or {}))

    def on_its_gpus(self) -> contextlib.AbstractContextManager[Any]:
        assert self.mesh.devices is not None
        return lowering_for(self.gpu, self.mesh.devices)

    def lower(self, rows: int) -> list[Any]:
        """The executables of a forward pass."""
        with self.on_its_gpus():
            return [lower() for lower in self.runner.forward_lowerings(rows)]
