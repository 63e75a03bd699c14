"""One layer's hand-off, which is the same on a GPU and on a CPU device.

Once the device has routed, it runs the shared expert and the hot experts. Meanwhile the host
fetches the tokens' rows and runs the others, or in a large step streams them through the device.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.profiler import TraceAnnotation
from jaxtyping import Array

from flashjax.engine.runner.host_experts import programs
from flashjax.engine.runner.host_experts.programs import Partial, Rows
from flashjax.engine.runner.host_experts.runner import HostExpertRunner
from flashjax.model.context import Carry
from flashjax.planning.experts import group_slots
from sharding.mesh import BY_DEVICE, DeviceMesh

type Launch = tuple[Any, tuple[Any, ...]]
"""A jitted function and its operands."""


class Started(NamedTuple):
    rows: Rows
    fetching: Array  # The rows; or if the step is streamed, their ids.
    partial: Partial


class Sums(NamedTuple):
    """The operands of `Programs.finish`."""

    partial: Partial
    from_host: Any


class HandOff:
    def __init__(
        self, runner: HostExpertRunner, mesh: DeviceMesh, structure: Any, layer: int, last: int
    ) -> None:
        """`structure` is the MoE stage's. The layers up to `last` run in the same step."""
        self._runner, self._mesh, self._layer = runner, mesh, layer
        self._config, self._is_last = runner.upload.configs[layer], layer == last
        self.programs = programs.compiled(runner.model.execution, mesh, self._config, structure)

    @property
    def hot_ids(self) -> Array | None:
        slots = self._runner.hot.slots[self._layer]
        return slots[0] if slots else None

    def __call__(
        self, weights: list[Array], owned: Any, _: None, carry: Carry, inputs: Any
    ) -> tuple[Carry, Any]:
        """All of it, in the place of the stage's executable."""
        own = carry.input, carry.routed_experts
        rows, record = self.programs.route(weights, self.hot_ids, *own, inputs[0])
        output = self.programs.finish(*self.wait(started := self.start(weights, rows)))
        self.record(started)
        return carry._replace(output=output, routed_experts=record), owned

    def start(self, weights: list[Array], rows: Rows) -> Started:
        """Start the fetch, and the device's part. It does not wait."""
        streams = self._runner.limits.streams_experts(rows.shape[0])
        fetching = self.programs.chosen(rows) if streams else rows
        fetching.copy_to_host_async()  # Before the launch, so that it does not queue behind it.
        slots = self._runner.hot.slots[self._layer]
        return Started(rows, fetching, self.programs.resident(weights, slots, rows))

    def wait(self, started: Started) -> Sums:
        """Wait for the router, and do the host's part."""
        rows, fetching, partial = started
        fetched, host = np.asarray(fetching), self._runner.model.expert_host
        if fetching is not rows:
            return Sums(self._add_streamed(rows, fetched, partial), None)
        assert host is not None
        with TraceAnnotation("host_experts"):
            result = host.experts.run(self._layer, fetched)
        # For one device, the next launch uploads it sooner than a call of its own would.
        return Sums(partial, self._mesh.put(result) if self._mesh.devices else result)

    def record(self, started: Started) -> None:
        """Count the router's choices. Call it once the device has more to do."""
        ids, top_k = np.asarray(started.fetching), self._config.num_experts_per_tok
        if started.fetching is started.rows:
            ids = ids[:, -2 * top_k : -top_k]
        self._runner.hot.record(self._layer, ids)

    def launches(self, weights: list[Array], rows: Any) -> tuple[list[Launch], Sums]:
        """What `start` and `wait` would launch and give, for abstract rows."""
        own, mesh, slots = self.programs, self._mesh, self._runner.hot.slots[self._layer]
        partial = mesh.abstract(own.resident.eval_shape(weights, slots, rows), BY_DEVICE)
        launches: list[Launch] = [(own.resident, (weights, slots, rows))]
        if self._runner.limits.streams_experts(len(rows)):
            group = self._runner.upload.abstract(self._layer, group_slots(self._config))
            launches += [(own.chosen, (rows,)), (own.streamed, (group, rows, partial))]
            return launches, Sums(partial, None)
        from_host = jax.ShapeDtypeStruct((len(rows), self._config.hidden_size), np.float32)
        return launches, Sums(partial, mesh.abstract(from_host))

    def _add_streamed(self, rows: Rows, ids: np.ndarray, partial: Partial) -> Partial:
        runner, needed = self._runner, np.unique(ids[ids >= 0]).tolist()
        if (ids == -1).all():  # A warm-up, which must launch a group and need read none.
            empty = runner.upload(self._layer, (), group_slots(self._config))
            return self.programs.streamed(empty, rows, partial).block_until_ready()
        likeliest = [] if self._is_last else runner.hot.likeliest_cold(self._layer + 1)
        with TraceAnnotation("stream_experts"):
            for group in runner.stream.groups(self._layer, needed, likeliest):
                partial = self.programs.streamed(group, rows, partial).block_until_ready()
                del group  # Or it would stay on the device while one more is uploaded.
        return partial
