"""A model runner with shapes in place of arrays, to compile for devices that are not there."""

from collections.abc import Callable
from typing import Any

import jax

from flashjax.engine.runner.drafter import DSparkRunner
from flashjax.engine.runner.forward import ForwardPass
from flashjax.engine.runner.host_experts.runner import HostExpertRunner
from flashjax.engine.runner.input_batch import BatchBuilder
from flashjax.engine.runner.logits_processing import Masks, PenaltyState
from flashjax.engine.runner.padding import step_buckets
from flashjax.engine.runner.prepare import Prepared
from flashjax.engine.runner.sampler import compiled_sampler
from flashjax.engine.runner.slots import SlotLayout
from flashjax.engine.runner.weights import ModelWeights
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.memory import cache_layout
from sharding.mesh import BY_VOCAB, WHOLE, ByVocab


class AbstractRunner:
    def __init__(self, model: Transformer, limits: SchedulerConfig, fused: bool = True) -> None:
        self._execution, config, mesh = model.execution, model.config, model.execution.mesh
        self.weights, self.layout = ModelWeights.of(model, limits), cache_layout(model, limits)
        self.slots = slots = SlotLayout.of(config, limits)
        self.buckets = step_buckets(limits, mesh.parallel.tensor)
        self._builder = BatchBuilder(slots, self.buckets, mesh.data)
        self.host_experts = HostExpertRunner.of(model, limits)
        parts = model, slots, limits, fused, self.host_experts
        self.forward = ForwardPass(*parts)
        self.drafter = DSparkRunner(*parts) if model.drafter else None
        self.cache = mesh.abstract(self.layout.abstract())
        self.state = mesh.abstract(slots.abstract_state(mesh.data), WHOLE)
        self.table = mesh.abstract(slots.abstract_table(mesh.data))
        penalties = PenaltyState.abstract(mesh.data * slots.num_slots, config.vocab_size)
        self.penalties = mesh.abstract(penalties, BY_VOCAB)
        self.masks = mesh.abstract(Masks.abstract(slots, mesh.data, config.vocab_size))
        self._images = self._hidden(self.buckets[-1]) if model.vision else None

    def stage_inputs(self, size: int) -> tuple[Carry, Prepared]:
        return self.forward.stage_inputs(*self._operands(size))

    def forward_lowerings(self, size: int) -> list[Callable[[], Any]]:
        return list(self.forward.lowerings(*self._operands(size)).values())

    def drafter_lowerings(self) -> list[Callable[[], Any]]:
        """The largest bucket's is the last."""
        operands = self.weights, self.cache, self.table, self.state
        return list(self.drafter.lowerings(*operands).values()) if self.drafter else []

    def lower_sampler(self, size: int) -> Any:
        counts, *fixed = self.penalties
        hidden, inputs = self._hidden(self.slots.sampled_rows), self.stage_inputs(1)[1].sampler
        return compiled_sampler(self.slots, self._execution, size).lower(
            ByVocab(counts), ByVocab(fixed), self.masks, self.weights.head, hidden, inputs
        )

    def _operands(self, size: int) -> Any:
        return self.weights, self.cache, self.state, self._builder.blank(size), self._images

    def _hidden(self, rows: int) -> Any:
        mesh, width = self._execution.mesh, self.layout.config.hidden_size
        return mesh.abstract(jax.ShapeDtypeStruct((mesh.data * rows, width), self._execution.dtype))
