"""The device's part of a layer's MoE, as functions that the host works between.

`route` gives one array of rows, which is all that the host fetches. A row has a token's input, its
experts' ids and their weights. The id `i` of an expert that the device holds is written `-2 - i`,
so the host and the device cannot disagree on which of them runs it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from flashjax.config import ModelConfig
from flashjax.model.context import Record, recorded
from flashjax.model.moe import ExpertSlots
from flashjax.model.paged_context import LayerCache, PagedContext, TokenMetadata
from flashjax.model.transformer import ExecutionConfig
from flashjax.runtime.xla_options import step_options
from pallas_kernels.shapes import Hidden, HiddenF32, TopKIds, TopKWeights
from sharding.collectives import sum_for_own_tokens
from sharding.context_parallel import all_parts
from sharding.mesh import BY_DEVICE, BY_RANK, BY_TOKEN, ByDevice, ByToken, DeviceMesh, Replicated
from sharding.parallel_config import TENSOR

type Rows = Int32[Array, "tokens hidden+2*top_k"]
type Partial = Float32[Array, "tokens hidden"]  # Each device of a rank has its own.
type Slots = list[Array]  # The arrays of an `ExpertSlots`, with its ids first.


class Programs(NamedTuple):
    """Each is jitted. `route` and `finish` can also be traced, by their `__wrapped__`."""

    route: Any  # The router. It also adds its choice to `Carry.routed_experts`.
    chosen: Any  # The ids alone, for a step that is streamed.
    resident: Any  # The shared expert and the hot experts.
    streamed: Any  # Adds a group of experts.
    finish: Any  # Adds the host's result, if there is one, and sums over the devices.


def flipped(ids: Any) -> Any:
    """Swaps which ids are the host's and which the device's. Padding's -1 stays."""
    return -2 - ids


@functools.cache
def compiled(
    execution: ExecutionConfig, mesh: DeviceMesh, config: ModelConfig, structure: Any
) -> Programs:
    """`structure` is that of the stage's modules, whose arrays `weights` are."""
    backend, parallel = execution.backend, mesh.parallel
    own_slots = jax.tree.structure(ExpertSlots(config, 1))

    def unpack(rows: Rows) -> tuple[Hidden, TopKIds, TopKWeights]:
        x, ids, weights = jnp.split(rows, [config.hidden_size, -config.num_experts_per_tok], 1)
        x, weights = (lax.bitcast_convert_type(each, jnp.float32) for each in (x, weights))
        return x.astype(execution.dtype), ids, weights

    def jit(out: Any, **options: Any) -> Any:
        options |= {"out_shardings": mesh.shardings(out), "compiler_options": step_options(backend)}
        return functools.partial(jax.jit, **options)

    @jit(routed := (BY_RANK, BY_TOKEN))
    def moe_route(
        weights: list[Array], hot: Array | None, x: Hidden, record: Record, tokens: Array
    ) -> tuple[Rows, Record]:
        def run(router: Any, hot: Replicated, own: ByToken, tokens: Array) -> tuple[Rows, Record]:
            (x, record), metadata = own.value, TokenMetadata(*tokens[0])
            context = PagedContext(backend, metadata, LayerCache(), parallel=parallel)
            chosen = router.route(x, context)
            x, (ids, gates) = all_parts(parallel, (x, chosen))
            if hot.value is not None:
                ids = jnp.where((ids[..., None] == hot.value).any(-1), flipped(ids), ids)
            rows = jnp.hstack([_bits(x), ids.astype(jnp.int32), _bits(gates)])
            return rows, recorded(record, chosen[0])

        router, _, _ = jax.tree.unflatten(structure, weights)
        return mesh.map(run, router, Replicated(hot), ByToken((x, record)), tokens, out=routed)

    @jit(BY_RANK)
    def moe_chosen(rows: Rows) -> TopKIds:
        return mesh.map(lambda own: unpack(own)[1], rows)

    @jit(BY_DEVICE)
    def moe_resident(weights: list[Array], slots: Slots, rows: Rows) -> Partial:
        def run(shared: Any, hot: ExpertSlots | None, rows: Rows) -> Partial:
            x, ids, gates = unpack(rows)
            return shared(x, backend) + (0 if hot is None else hot(x, flipped(ids), gates, backend))

        _, _, shared = jax.tree.unflatten(structure, weights)
        hot = jax.tree.unflatten(own_slots, slots) if slots else None
        return mesh.map(run, shared, hot, rows, out=BY_DEVICE)

    @jit(BY_DEVICE, donate_argnums=2)
    def moe_streamed(slots: Slots, rows: Rows, partial: Partial) -> Partial:
        def run(group: ExpertSlots, rows: Rows, partial: ByDevice) -> Partial:
            return partial.value + group(*unpack(rows), backend)

        group = jax.tree.unflatten(own_slots, slots)
        return mesh.map(run, group, rows, ByDevice(partial), out=BY_DEVICE)

    @jit(BY_TOKEN)
    def moe_finish(partial: Partial, from_host: HiddenF32 | None) -> Hidden:
        def run(partial: ByDevice, from_host: HiddenF32 | None) -> Hidden:
            total = partial.value
            if from_host is not None:
                is_first = parallel.tensor == 1 or lax.axis_index(TENSOR) == 0
                total += jnp.where(is_first, from_host, 0)
            return sum_for_own_tokens(parallel, total.astype(execution.dtype))

        return mesh.map(run, ByDevice(partial), from_host, out=BY_TOKEN)

    return Programs(moe_route, moe_chosen, moe_resident, moe_streamed, moe_finish)


def _bits(values: Float[Array, "tokens width"]) -> Int32[Array, "tokens width"]:
    return lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
