"""The MoE stage of a model whose routed experts are on the host.

The device routes, and then runs the shared expert and the hot experts. Meanwhile the host fetches
the tokens' rows and runs the other experts, or in a large step streams them through the device.
It is the same on a GPU and on a CPU device.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jaxtyping import Array

from flashjax.engine.runner.host_experts import programs
from flashjax.engine.runner.host_experts.counts import ExpertCounts, counts_file
from flashjax.engine.runner.host_experts.hot import HotExperts
from flashjax.engine.runner.host_experts.programs import Partial, Programs, Rows
from flashjax.engine.runner.host_experts.streaming import ExpertStream
from flashjax.engine.runner.host_experts.uploads import ExpertUploader
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.planning.experts import group_slots
from flashjax.planning.limits import SchedulerConfig
from sharding.mesh import BY_DEVICE, DeviceMesh


class HostExpertRunner:
    """Owns an engine's hot experts and its stream. The model may be abstract, to compile for."""

    def __init__(self, model: Transformer, limits: SchedulerConfig) -> None:
        self.model, self.limits, self.upload = model, limits, ExpertUploader(model)
        host, configs = model.expert_host, self.upload.configs
        sizes = {layer: config.n_routed_experts for layer, config in configs.items()}
        counts = ExpertCounts(sizes, counts_file(host.router_fingerprint) if host else None)
        self.hot = HotExperts(self.upload, counts, limits.device_expert_share)
        self.stream = ExpertStream(self.upload)
        self.hot.fill()
        if host:
            self.hot.warm_up()

    @classmethod
    def of(cls, model: Transformer, limits: SchedulerConfig) -> Self | None:
        return cls(model, limits) if model.execution.host_backend else None

    def stage(self, mesh: DeviceMesh, structure: Any, layer: int, last: int) -> "HostMoE":
        """In place of a layer's "moe" executable. The layers up to `last` run in the same step."""
        config = self.upload.configs[layer]
        own = programs.compiled(self.model.execution, mesh, config, structure)
        return HostMoE(self, own, mesh, layer, layer + 1 if layer < last else None)

    def between_steps(self) -> None:
        self.stream.drop()
        self.hot.rebalance()

    def reset(self) -> None:
        self.stream.drop()
        self.hot.fill()

    def close(self) -> None:
        self.stream.drop()
        self.hot.count()
        self.hot.counts.save()


@dataclasses.dataclass(frozen=True, eq=False)
class HostMoE:
    """It is called as a stage's executable is, and waits until the router has run."""

    runner: HostExpertRunner
    programs: Programs
    mesh: DeviceMesh
    layer: int
    following: int | None

    def __call__(
        self, weights: list[Array], owned: Any, _: None, carry: Carry, inputs: Any
    ) -> tuple[Carry, Any]:
        own, slots = self.programs, self.runner.hot.slots[self.layer]
        rows = own.route(weights, slots[0] if slots else None, carry.input, inputs[0])
        streams = self._streams(rows)
        fetched = own.chosen(rows) if streams else rows
        fetched.copy_to_host_async()  # Before the launch, so that it does not queue behind it.
        partial = own.resident(weights, slots, rows)
        if streams:
            output = own.finish(self._add_streamed(rows, np.asarray(fetched), partial), None)
        else:
            output = self._add_hosts(np.asarray(fetched), partial)
        return carry._replace(output=output), owned

    def launches(
        self, weights: list[Array], owned: Any, _: None, carry: Carry, inputs: Any
    ) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """Each executable that a call would launch, with operands that may be abstract."""
        own, mesh, slots = self.programs, self.mesh, self.runner.hot.slots[self.layer]
        yield (
            own.route,
            (operands := (weights, slots[0] if slots else None, carry.input, inputs[0])),
        )
        rows = mesh.abstract(own.route.eval_shape(*operands))
        yield own.resident, (weights, slots, rows)
        partial = mesh.abstract(own.resident.eval_shape(weights, slots, rows), BY_DEVICE)
        if self._streams(rows):
            upload = self.runner.upload
            group = upload.abstract(self.layer, group_slots(upload.configs[self.layer]))
            yield own.chosen, (rows,)
            yield own.streamed, (group, rows, partial)
            yield own.finish, (partial, None)
        else:
            from_host = jax.ShapeDtypeStruct((len(rows), partial.shape[1]), np.float32)
            yield own.finish, (partial, mesh.abstract(from_host))

    def _streams(self, rows: Rows) -> bool:
        return self.runner.limits.streams_experts(rows.shape[0])

    def _add_hosts(self, rows: np.ndarray, partial: Partial) -> Array:
        host = self.runner.model.expert_host
        assert host is not None
        with TraceAnnotation("host_experts"):
            result = host.experts.run(self.layer, rows)
        output = self.programs.finish(
            partial, self.mesh.put(result) if self.mesh.devices else result
        )
        top_k = host.experts.layers[self.layer].top_k
        self.runner.hot.record(self.layer, rows[:, -2 * top_k : -top_k])
        return output

    def _add_streamed(self, rows: Rows, ids: np.ndarray, partial: Partial) -> Partial:
        hot, needed = self.runner.hot, np.unique(ids[ids >= 0]).tolist()
        following = self.following if needed else None  # Warming up runs only padding.
        likeliest = [] if following is None else hot.likeliest_cold(following)
        hot.record(self.layer, ids)
        with TraceAnnotation("stream_experts"):
            for group in self.runner.stream.groups(self.layer, needed, following, likeliest):
                partial = self.programs.streamed(group, rows, partial).block_until_ready()
                del group
        return partial
