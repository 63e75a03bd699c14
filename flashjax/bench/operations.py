"""The heavy operations at a model's widths, on random bytes. Add another to `OPERATIONS`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, UInt8

from flashjax.bench.work import Work
from flashjax.config import ModelConfig
from flashjax.model.transformer import Numerics
from pallas_kernels.dense import dense_product
from pallas_kernels.experts import routed_experts
from pallas_kernels.experts.common import ExpertWeights
from pallas_kernels.formats import BLOCK, Packed, Stored
from pallas_kernels.indexer.common import PagedKeys, Queries
from pallas_kernels.indexer.select import Selector, select

_MOST_TURNS = 256
_PAGE_ROWS = 64
_NOISE_BYTES = 2**22 + 1  # Repeated to fill larger arrays; odd, so that their rows differ.


class Case(NamedTuple):
    shape: str
    function: Callable[..., Any]  # Takes a turn's operands, and `backend`.
    turns: list[tuple[Any, ...]]  # Operands to take in turn, each reading other weights.
    work: Work  # Of a turn.
    rotated_bytes: int  # That all the turns read.


class Operands:
    """Makes them for one model and device."""

    def __init__(
        self, config: ModelConfig, numerics: Numerics, context: int, rotation: int, room: int
    ) -> None:
        """Turns should read `rotation` bytes between them. A stack of experts may take `room`."""
        self.config, self.numerics, self.context = config, numerics, context
        self.rotation, self.room, self.rng = rotation, room, np.random.default_rng(0)
        self._noise = self.rng.integers(0, 256, _NOISE_BYTES, np.uint8)

    def turns_for(self, size: float) -> int:
        return min(math.ceil(self.rotation / size), _MOST_TURNS)

    def copies[T](self, make: Callable[[], T]) -> list[T]:
        first = make()
        return [first, *(make() for _ in range(self.turns_for(size_of(first)) - 1))]

    def normal(self, *shape: int, dtype: str | None = None) -> Float[Array, "..."]:
        values = self.rng.standard_normal(shape, np.float32)
        return jax.device_put(values.astype(jnp.dtype(dtype or self.numerics.dtype)))

    def fp8(self, out: int, inner: int) -> Packed:
        data = self._bytes(out, inner)
        data &= 0xB7  # No NaN.
        return _packed(data, (math.ceil(out / BLOCK), math.ceil(inner / BLOCK)))

    def bf16(self, out: int, inner: int) -> Float[Array, "out inner"]:
        bits = self._bytes(out, 2 * inner).view(np.uint16)
        bits &= 0x81FF
        bits |= 0x3C00  # Around 0.03; subnormals and NaNs could change the speed.
        return jax.device_put(bits.view(jnp.bfloat16))

    def mxfp4(self, *shape: int) -> Packed:
        *rows, inner = shape
        return _packed(self._bytes(*rows, inner // 2).view(np.uint32), (*rows, inner // BLOCK))

    def _bytes(self, *shape: int) -> UInt8[np.ndarray, "..."]:
        return np.resize(self._noise[: math.prod(shape)], shape)  # Always a copy.


def size_of(arrays: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(arrays))


def _packed(data: np.ndarray, scales: tuple[int, ...]) -> Packed:
    return Packed(*jax.device_put((data, np.full(scales, 120, np.uint8))))


def _dense(
    make: Operands, tokens: int, weight: Callable[[int, int], Stored], *shape: int, groups: int = 1
) -> Case:
    out, inner = shape
    x, weights = make.normal(tokens, groups, inner), make.copies(lambda: weight(out, inner))
    work = Work(size_of(weights[0]), 2 * tokens * out * inner)
    name = f"{out} x {inner}" + (f" in {groups} groups" if groups > 1 else "")
    return Case(name, dense_product, [(x, each) for each in weights], work, size_of(weights))


def _queries(make: Operands, tokens: int) -> Case:
    config = make.config
    heads = config.num_attention_heads * config.head_dim
    return _dense(make, tokens, make.fp8, heads, config.q_lora_rank)


def _grouped_output(make: Operands, tokens: int) -> Case:
    config, groups = make.config, make.config.o_groups
    inner = config.num_attention_heads * config.head_dim // groups
    return _dense(make, tokens, make.fp8, groups * config.o_lora_rank, inner, groups=groups)


def _shared_expert(make: Operands, tokens: int) -> Case:
    width = make.config.moe_intermediate_size * make.config.n_shared_experts
    return _dense(make, tokens, make.fp8, width, make.config.hidden_size)


def _head(make: Operands, tokens: int) -> Case:
    return _dense(make, tokens, make.bf16, make.config.vocab_size, make.config.hidden_size)


def _experts(make: Operands, tokens: int) -> Case:
    """If a layer's stack is too large, part of it is held, with the rows that it would get."""
    config = make.config
    hidden, width = config.hidden_size, config.moe_intermediate_size
    experts, active = config.n_routed_experts, config.num_experts_per_tok
    parameters = 3 * hidden * width
    each = parameters // 2 + parameters // BLOCK
    held = min(experts, max(make.room // each, active))
    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights = ExpertWeights(*(make.mxfp4(held, *shape) for shape in shapes))

    # Numbered from 0 up, the experts in use can be moved through the stack by adding to them.
    drawn = make.rng.random((tokens, experts)).argsort(1)[:, :active]
    ids = np.unique(drawn, return_inverse=True)[1].reshape(drawn.shape)
    used, pairs = min(int(ids.max()) + 1, held), int((ids < held).sum())

    def chosen(turn: int) -> Int32[Array, "tokens active"]:
        return jax.device_put(np.where(ids < held, (ids + turn * used) % held, -1).astype(np.int32))

    x, gates = make.normal(tokens, hidden), make.normal(tokens, active, dtype="float32")
    return Case(
        f"{used} of {experts}, {pairs} rows",
        functools.partial(routed_experts, limit=config.swiglu_limit),
        [(x, chosen(turn), gates, weights) for turn in range(math.ceil(held / used))],
        Work(used * each, 2 * pairs * parameters),
        size_of(weights),
    )


def _indexer(make: Operands, tokens: int) -> Case | None:
    """The last tokens of one sequence scan all its keys."""
    config, keys, numerics = make.config, make.context, make.numerics
    if not config.index_source_layer_ids:
        return None
    heads, width, pages = config.index_n_heads, config.index_head_dim, math.ceil(keys / _PAGE_ROWS)
    pools = make.copies(
        lambda: (
            make.mxfp4(pages, _PAGE_ROWS, width)
            if numerics.packed_cache
            else make.normal(pages, _PAGE_ROWS, width, dtype="float32")
        )
    )
    narrow = numerics.packed_cache and not numerics.backend.on_cpu
    visible = np.maximum(keys - np.arange(tokens, dtype=np.int32)[::-1], 1)
    queries = Queries(
        make.normal(tokens, heads, width, dtype="bfloat16" if narrow else "float32"),
        make.normal(tokens, heads, dtype="float32"),
        *jax.device_put((np.zeros(tokens, np.int32), visible)),
    )
    table = jax.device_put(make.rng.permutation(pages).astype(np.int32)[None])
    selector = Selector(config.index_topk, max(config.candidate_block_size, 1))
    return Case(
        f"{config.index_topk} of {keys} keys",
        functools.partial(select, selector=selector),
        [(queries, PagedKeys(pool, table)) for pool in pools],
        Work(size_of(pools[0]), 2 * int(visible.sum()) * heads * width),
        size_of(pools),
    )


OPERATIONS: dict[str, Callable[[Operands, int], Case | None]] = {
    "fp8-queries": _queries,
    "fp8-output": _grouped_output,
    "fp8-shared-expert": _shared_expert,
    "bf16-head": _head,
    "experts": _experts,
    "indexer": _indexer,
}
"""Each makes a case for some tokens, or None if the model does not have the operation."""
