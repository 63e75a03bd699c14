"""The layers of a step whose routed experts are on the host, which works in the middle of each.

The device is idle from the end of the host's work until the next launch. So in the smallest steps,
all from one layer's sum to the next layer's router is one executable, which like layers share.
Larger steps run by stage, which compiles less.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jaxtyping import Array

from flashjax.cache.layout import Cache
from flashjax.engine.runner.executables import (
    StageCall,
    StageProgram,
    operands_of,
    run_calls,
    with_part,
)
from flashjax.engine.runner.host_experts.hand_off import HandOff, Launch, Sums
from flashjax.engine.runner.host_experts.programs import Programs, Rows
from flashjax.engine.runner.host_experts.runner import HostExpertRunner
from flashjax.engine.runner.prepare import Batch
from flashjax.engine.runner.trace_capture import Watcher
from flashjax.engine.runner.weights import StageWeights
from flashjax.model.context import Carry
from flashjax.model.transformer import Transformer
from flashjax.runtime.xla_options import step_options
from pallas_kernels.backend import Backend
from sharding.mesh import BY_RANK, BY_TOKEN, DeviceMesh

_MOST_FUSED_ROWS = 8  # With more, a layer's experts take the host far longer than the launches do.


def stage_program(
    model: Transformer,
    part: str,
    most_fused_rows: float,
    mesh: DeviceMesh,
    host: HostExpertRunner | None,
) -> StageProgram:
    if host is None:
        return StageProgram(model, part, most_fused_rows, mesh)
    return HostStageProgram(model, part, min(most_fused_rows, _MOST_FUSED_ROWS), mesh, host)


class _Span:
    """The stages between two MoEs, with the sum of the one and the router of the other."""

    def __init__(self, program: "HostStageProgram", start: int, end: int) -> None:
        self.calls, self._start, self._end = program.inner_calls[start:end], start, end
        self.before, self.after = (program.hand_offs.get(index) for index in (start - 1, end))
        # Its layers and its parts of the KV cache are numbered anew, so that it is like the others.
        self._parts = [*dict.fromkeys(use[1:] for call in self.calls for use in call.uses)]
        self._lookups = [call.layer for call in self.calls if call.kind.takes_lookup]
        calls = tuple(
            call._replace(
                layer=self._lookups.index(call.layer) if call.kind.takes_lookup else 0,
                uses=tuple((use[0], use[1], self._parts.index(use[1:])) for use in call.uses),
            )
            for call in self.calls
        )
        ends = (each and each.programs for each in (self.before, self.after))
        self.jitted = _compiled_span(calls, *ends, program.backend, program.mesh)

    def operands(
        self, weights: StageWeights, cache: Cache, carry: Carry, batch: Batch
    ) -> tuple[Any, ...]:
        """All but the sums."""
        parts = [getattr(cache, field)[key] for field, key in self._parts]
        batch = Batch(batch.tokens, dict(enumerate(batch.lookups[each] for each in self._lookups)))
        router = self.after and (self.moe_weights(weights), self.after.hot_ids)
        return weights[self._start : self._end], parts, carry, cache.page_table, batch, router

    def moe_weights(self, weights: StageWeights) -> list[Array]:
        return weights[self._end]

    def merged(self, cache: Cache, parts: Sequence[Any]) -> Cache:
        for (field, key), part in zip(self._parts, parts, strict=True):
            cache = with_part(cache, field, key, part)
        return cache


class HostStageProgram(StageProgram):
    def __init__(
        self,
        model: Transformer,
        part: str,
        most_fused_rows: float,
        mesh: DeviceMesh,
        host: HostExpertRunner,
    ) -> None:
        super().__init__(model, part, 0, mesh)
        self._most_span_rows = most_fused_rows * mesh.data
        moes = {index: call for index, call in enumerate(self.calls) if call.kind.name == "moe"}
        last = max((call.layer for call in moes.values()), default=0)
        self.hand_offs = {
            index: HandOff(host, mesh, call.structure, call.layer, last)
            for index, call in moes.items()
        }
        self.calls = tuple(
            call._replace(function=self.hand_offs.get(index, call.function))
            for index, call in enumerate(self.calls)
        )
        bounds = itertools.pairwise([-1, *moes, len(self.calls)])
        self._spans = [_Span(self, before + 1, end) for before, end in bounds]

    def run(
        self,
        weights: StageWeights,
        cache: Cache,
        carry: Carry,
        batch: Batch,
        read_rows: Callable[[int], Any] | None = None,
        watch: Watcher | None = None,
    ) -> Iterator[tuple[Cache, Carry]]:
        if watch or len(carry.pre) > self._most_span_rows:
            yield from super().run(weights, cache, carry, batch, read_rows, watch)
            return
        started: Any = None
        for span in self._spans:  # Whatever can be done before the wait is, as the device is busy.
            for call in span.calls:
                batch = self.with_host_rows(batch, call, read_rows)
            operands, earlier = span.operands(weights, cache, carry, batch), started
            parts, carry, rows = span.jitted(*operands, span.before and span.before.wait(earlier))
            started = span.after and span.after.start(span.moe_weights(weights), rows)
            if span.before:
                span.before.record(earlier)
            yield (cache := span.merged(cache, parts)), carry

    def launches(
        self, weights: StageWeights, cache: Cache, carry: Carry, batch: Batch
    ) -> Iterator[Launch]:
        is_fused, sums = len(carry.pre) <= self._most_span_rows, None
        for span in self._spans:
            if is_fused:
                yield span.jitted, (*span.operands(weights, cache, carry, batch), sums)
            if span.after:
                own, moe = span.after.programs, span.moe_weights(weights)
                routing = moe, span.after.hot_ids, carry.input, carry.routed_experts, batch.tokens
                rows = self.mesh.abstract(own.route.eval_shape(*routing)[0])
                launches, sums = span.after.launches(moe, rows)
                yield from launches
                yield from [] if is_fused else [(own.route, routing), (own.finish, tuple(sums))]
        for index, call in enumerate(self.calls):
            if not is_fused and index not in self.hand_offs:
                yield call.function, operands_of(call, weights[index], cache, carry, batch)


@functools.cache
def _compiled_span(
    calls: tuple[StageCall, ...],
    before: Programs | None,
    after: Programs | None,
    backend: Backend,
    mesh: DeviceMesh,
) -> Any:
    fields = {key: field for call in calls for _, field, key in call.uses}

    def between_experts(
        weights: StageWeights,
        parts: list[Any],
        carry: Carry,
        page_table: Array,
        batch: Batch,
        router: Any,
        sums: Sums | None,
    ) -> tuple[list[Any], Carry, Rows | None]:
        if before and sums:
            carry = carry._replace(output=before.finish.__wrapped__(*sums))
        # Every part has a number of its own, so one dict serves for all the fields.
        cache = Cache(page_table, *[dict(enumerate(parts))] * (len(Cache._fields) - 1))
        cache, carry = run_calls(calls, weights, cache, carry, batch)
        rows = None
        if after:
            own = carry.input, carry.routed_experts
            rows, record = after.route.__wrapped__(*router, *own, batch.tokens)
            carry = carry._replace(routed_experts=record)
        return [getattr(cache, fields[key])[key] for key in range(len(parts))], carry, rows

    return jax.jit(
        between_experts,
        donate_argnums=(1, 2),
        out_shardings=mesh.shardings((BY_RANK, BY_TOKEN, BY_RANK)),
        compiler_options=step_options(backend),
        keep_unused=True,
    )
