"""Taking the decoder's rows from the encoder's, when it skips some of a prompt.

Rows pass through a buffer of one size, which avoids a compile for each pair of batch buckets.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from flashjax.engine.runner.prepare import Batch
from flashjax.model.context import Carry
from flashjax.model.paged_context import TokenMetadata
from sharding.collectives import sharded_gather
from sharding.context_parallel import places
from sharding.mesh import BY_RANK, BY_TOKEN, ByToken, DeviceMesh, PerRank, per_rank
from sharding.parallel_config import ParallelConfig


def take_decoder_rows(
    encoder: DeviceMesh, decoder: DeviceMesh, carry: Carry, batch: Batch, rows: Any, most: int
) -> tuple[Carry, Batch]:
    """Each half has its own mesh, as its size says whether its tokens are split."""
    carry, inputs = _pad(encoder, ByToken(carry), batch, size=most, parallel=encoder.parallel)
    source, target = encoder.parallel, decoder.parallel
    take = _TAKES[target.large_step]
    return take(encoder, ByToken(carry), inputs, rows, source=source, target=target)


@per_rank(out=(BY_TOKEN, BY_RANK))
def _pad(carry: ByToken, batch: Batch, size: int, parallel: ParallelConfig) -> tuple[Carry, Any]:
    def padded(arrays: Any, rows: int) -> Any:
        return jax.tree.map(
            lambda a: jnp.pad(a, [(0, rows - len(a))] + [(0, 0)] * (a.ndim - 1)), arrays
        )

    tokens, lookups = jax.tree.map(lambda by_rank: by_rank[0], batch)
    room = size // parallel.parts("tokens")
    inputs = places(parallel, tokens.shape[1], room), tokens.T, lookups
    return padded(carry.value, room), padded(inputs, size)


def _take(
    carry: ByToken,
    inputs: Any,
    rows: Int32[Array, " size"],
    source: ParallelConfig,
    target: ParallelConfig,
) -> tuple[Carry, Batch]:
    """A row of -1 is padding."""
    place, fields, lookups = jax.tree.map(lambda a: a[jnp.maximum(rows, 0)], inputs)
    own = sharded_gather(target, carry.value, place, source.mesh_axes("tokens"))
    tokens = TokenMetadata(*jnp.where(rows >= 0, fields.T, 0))
    fields = jnp.stack(tokens._replace(position=jnp.where(rows >= 0, tokens.position, -1)))
    return own, jax.tree.map(lambda array: array[None], Batch(fields, lookups))


# Both run on the encoder's mesh, by whether the decoder's tokens are split too.
_TAKES = {False: PerRank(_take), True: PerRank(_take, out=(BY_TOKEN, BY_RANK))}
