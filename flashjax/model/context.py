"""A stage's inputs: the activations from the stage before it, and its view of the KV cache."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.indexer import Selection, Selector
from pallas_kernels.norm_rope_store.types import NormRopeInput
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.shapes import CopyWeights, Heads, Hidden, Residual, TopK, TopKIds
from pallas_kernels.split_k import SplitKPartials
from sharding.parallel_config import ParallelConfig

type Record = Int32[Array, "tokens layers top_k"] | None
"""What the routers have chosen so far. Only an engine's own layers keep it."""


class Carry(NamedTuple):
    """The activations that one stage passes to the next, for this device's tokens."""

    residual: Residual
    pre: CopyWeights  # How the next sublayer mixes the copies.
    input: Hidden  # The next sublayer's input: that mix, normalised.
    output: Hidden  # The latest sublayer's output.
    topk_indices: Int32[Array, "tokens topk"]  # The groups that the latest indexer selected.
    candidates: Int32[Array, "tokens blocks"]  # The blocks that later selections keep to.
    aux_hidden: Float[Array, "tokens targets hidden"]  # The hidden states that DSpark reads.
    routing: TopK | None = None  # The router's choice, kept until the experts run.
    routed_experts: Record = None


def recorded(record: Record, topk_ids: TopKIds) -> Record:
    """A stage does not know its layer, so the oldest entry makes way for the new one."""
    return None if record is None else jnp.concatenate([record[:, 1:], topk_ids[:, None]], 1)


class IndexQueries(NamedTuple):
    """The indexer's queries, and the candidate blocks that limit them, if any do."""

    heads: Float[Array, "tokens heads key"]
    weights: Float32[Array, "tokens heads"]
    candidates: Int32[Array, "tokens blocks"] | None


class Context(Protocol):
    """The attention back end: the tokens being run, and the keys and values that they can see.

    `PagedContext` serves the engine, and `SequenceContext` the module. `DenseContext` is the plain
    form.
    """

    @property
    def backend(self) -> Backend: ...

    @property
    def parallel(self) -> ParallelConfig: ...

    @property
    def positions(self) -> Int32[Array, " tokens"]: ...

    @property
    def valid(self) -> Bool[Array, " tokens"]:
        """False in padding."""

    @property
    def in_image(self) -> Bool[Array, " tokens"]: ...

    def gather_groups(
        self, rows: Float32[Array, "tokens width"], ratio: int
    ) -> Float32[Array, "tokens ratio width"]:
        """Each token's row and those just before it: its group, if it closes one."""

    def write_groups(self, kv: NormRopeInput, keys: NormRopeInput, ratio: int) -> None:
        """Keep the compressed row and index key of each token that closes a group."""

    def select(self, queries: IndexQueries, selector: Selector, ratio: int) -> Selection:
        """The best groups for these index queries, inside the candidate blocks if any are given."""

    def attend(
        self,
        queries: SplitKPartials,
        rope: RopeCosSin,
        kv: NormRopeInput,
        groups: Int32[Array, "tokens topk"] | None,
        sink: Float32[Array, " heads"],
        window: int,
    ) -> Heads:
        """Add the tokens' own rows to the window, and attend over it and the selected groups.

        It applies RoPE to the queries. The rows have RoPE as keys and serve as values too, so it
        applies inverse RoPE to the result.
        """
