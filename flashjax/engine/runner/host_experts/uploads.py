"""Copying some of a layer's experts from the host to the devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from flashjax.config import ModelConfig
from flashjax.engine.runner.host_experts.programs import Slots
from flashjax.model.moe import ExpertSlots
from flashjax.model.transformer import Transformer
from sharding.mesh import DeviceMesh


class ExpertUploader:
    """Any thread may call it."""

    def __init__(self, model: Transformer) -> None:
        self.configs = {layer: moe.gate.config for layer, moe in model.moe_layers().items()}
        self.mesh, self._host = model.execution.mesh, model.expert_host
        self.specs = _specs(self.mesh, model.config)

    def __call__(self, layer: int, ids: Sequence[int], slots: int) -> Slots:
        """The slots past these experts are empty. A model that is not loaded gets shapes alone."""
        if self._host is None:
            return self.abstract(layer, slots)
        held = np.full(slots, -1, np.int32)
        held[: len(ids)] = ids
        stacks = self._host.experts.gather(layer, ids, slots)
        # Flax lists a module's arrays in the order of their names.
        arrays = [held, *(part for stack in stacks for part in (stack.scale, stack.data))]
        return list(map(self.mesh.put, arrays, self.specs))

    def abstract(self, layer: int, slots: int) -> Slots:
        shapes = jax.tree.leaves(ExpertSlots(self.configs[layer], slots))
        return list(map(self.mesh.abstract, shapes, self.specs))


@functools.cache
def _specs(mesh: DeviceMesh, config: ModelConfig) -> list[Any]:
    variables = jax.tree.leaves(ExpertSlots(config, 1), lambda node: hasattr(node, "weight_spec"))
    return [mesh.spec(each.weight_spec.axes) for each in variables]
