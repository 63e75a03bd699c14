"""Engram: rows looked up by hashed n-grams, and added to the residual through a gate."""

import itertools
import operator
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32, Int32, Int64, Integer, UInt32

from flashjax.config import ModelConfig
from flashjax.model.context import Context
from flashjax.model.layers import Linear, Matrix, declare
from pallas_kernels.formats import FP8_ROWS, MaybeQuantized, QuantizedArray
from pallas_kernels.norm_rope_store.types import inverse_rms
from pallas_kernels.shapes import CopyWeights, Residual
from sharding.collectives import sharded_gather
from sharding.context_parallel import own_tokens

type EngramInput = Int32[Array, "tokens rows"] | QuantizedArray
"""Row ids for a table on the device. For one kept elsewhere, the rows themselves.

It covers all of a step's tokens, even if they are split.
"""


class Engram(nnx.Module):
    def __init__(self, config: ModelConfig, table_rows: int) -> None:
        self.eps = config.rms_norm_eps
        copies, hidden, width = config.hc_mult, config.hidden_size, config.engram_head_dim
        self.embed = Matrix((table_rows, width), ("engram_rows", None), "fp8_rows")
        self.wkv = Linear(config.engram_rows_per_token * width, (copies + 1) * hidden, (None, None))
        self.q_weight = declare("BF16", (copies, hidden))
        self.k_weight = declare("BF16", (copies, hidden))

    @jax.named_scope("engram")
    def __call__(self, residual: Residual, lookup: EngramInput, context: Context) -> Residual:
        gate, value = self.gated_value(residual, lookup, context)
        return (residual.astype(jnp.float32) + gate[..., None] * value).astype(residual.dtype)

    def gated_value(
        self, residual: Residual, lookup: EngramInput, context: Context
    ) -> tuple[CopyWeights, Float32[Array, "tokens 1 hidden"]]:
        tokens, _, hidden = residual.shape
        parallel = context.parallel
        if isinstance(lookup, QuantizedArray):
            rows: MaybeQuantized = own_tokens(parallel, lookup)
        else:
            axes = parallel.mesh_axes("engram_rows")
            rows = sharded_gather(parallel, self.embed.stored, lookup, axes)
        rows = FP8_ROWS.dequantize(rows, residual.dtype).reshape(tokens, -1)
        rows = jnp.where(context.valid[:, None], rows, 0)  # The CPU's kernels skip zeros.
        projected = self.wkv(rows, context.backend).astype(jnp.float32).reshape(tokens, -1, hidden)
        keys, value, wide = projected[:, :-1], projected[:, -1:], residual.astype(jnp.float32)

        weight = self.q_weight[...].astype(jnp.float32) * self.k_weight[...].astype(jnp.float32)
        match = (wide * weight * keys).sum(-1) * hidden**-0.5
        match *= inverse_rms(wide, self.eps) * inverse_rms(keys, self.eps)
        gate = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        return gate, value


class HostTable(Protocol):
    """A table kept off the device."""

    def __call__(self, ids: Integer[np.ndarray, "*shape"], /) -> QuantizedArray: ...


class HashConstants(Protocol):
    classes: Int64[np.ndarray, " vocab"]
    pad_class: int
    multipliers: Int64[np.ndarray, "layers lookback"]
    primes: Int64[np.ndarray, "layers orders heads"]
    offsets: Int64[np.ndarray, "layers orders heads"]


class HashArrays(NamedTuple):
    """`HashConstants` in 32 bits, which is all that JAX's integers have."""

    classes: UInt32[Array, " vocab+1"]  # The last is the padding's, which the id -1 finds.
    multipliers: UInt32[Array, "2 layers lookback"]  # The high halves, and the low.
    buckets: UInt32[Array, "2 layers orders heads"]  # The primes, and the offsets.

    @classmethod
    def of(cls, constants: HashConstants) -> Self:
        classes = np.append(constants.classes, constants.pad_class)
        arrays = (
            classes,
            divmod(constants.multipliers, 2**32),
            (constants.primes, constants.offsets),
        )
        return cls._make(np.asarray(array).astype(np.uint32) for array in arrays)

    @classmethod
    def abstract(cls, config: ModelConfig) -> Self:
        layers, lookback = len(config.engram_layer_ids), config.engram_max_ngram_size
        buckets = 2, layers, lookback - 1, config.engram_n_heads
        shapes = (config.vocab_size + 1,), (2, layers, lookback), buckets
        return cls._make(jax.ShapeDtypeStruct(shape, jnp.uint32) for shape in shapes)

    def row_ids(
        self, recent: Int32[Array, "tokens lookback"], most_rows: int
    ) -> Int32[Array, "tokens layers rows"]:
        """From each token and those before it, latest first. No prime is above `most_rows`."""
        classes = jnp.asarray(self.classes)[recent][:, None]
        (by_high, by_low), (primes, offsets) = self.multipliers, self.buckets
        halves = classes * by_high + _high_product(classes, by_low), classes * by_low
        high, low = (_running_xor(half)[..., 1:, None] for half in halves)
        remainder, step = high % primes, 32 - most_rows.bit_length()
        for left in range(32, 0, -step):
            bits = min(step, left)
            remainder = (remainder << bits | low >> (left - bits) & (2**bits - 1)) % primes
        return (remainder + offsets).astype(jnp.int32).reshape(len(recent), len(primes), -1)


def _high_product(a: UInt32[Array, "..."], b: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """The upper 32 bits of a 64-bit product."""
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _running_xor(terms: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    return jnp.stack(list(itertools.accumulate(jnp.unstack(terms, axis=-1), operator.xor)), -1)


def traced_row_ids(
    constants: HashConstants, token_ids: Integer[Array, " tokens"]
) -> Int32[Array, "tokens layers rows"]:
    """A whole sequence's row ids, for use under `jit`."""
    back = jnp.arange(len(token_ids))[:, None] - jnp.arange(constants.multipliers.shape[1])
    recent = jnp.where(back >= 0, token_ids[jnp.maximum(back, 0)], -1)
    return HashArrays.of(constants).row_ids(recent, int(constants.primes.max()))
