"""Engram: rows looked up by hashed n-grams, and added to the residual through a gate."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32, Int32, Int64, Integer

from flashjax.config import ModelConfig
from flashjax.model.context import Context
from flashjax.model.layers import Linear, Matrix, declare
from pallas_kernels.formats import FP8_ROWS, MaybeQuantized, QuantizedArray
from pallas_kernels.norm_rope_store.types import inverse_rms
from pallas_kernels.shapes import CopyWeights, Residual
from sharding.collectives import sharded_gather

type EngramInput = Int32[Array, "tokens rows"] | QuantizedArray
"""Row ids for a table on the device. For one kept elsewhere, the rows themselves."""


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
        rows: MaybeQuantized = lookup
        if not isinstance(lookup, QuantizedArray):
            rows = sharded_gather(context.parallel, self.embed.stored, lookup, "engram_rows")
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


def traced_row_ids(
    constants: HashConstants, token_ids: Integer[Array, " tokens"]
) -> Int32[Array, "tokens layers rows"]:
    """A whole sequence's row ids, for use under `jit`; the engine hashes on the host instead.

    A hash has 63 bits and JAX's integers have 32, so each is held as a high and a low half.
    """
    tokens, lookback = len(token_ids), constants.multipliers.shape[1]
    classes = jnp.asarray(constants.classes.astype(np.int32))[token_ids]
    classes = jnp.pad(classes, (lookback - 1, 0), constant_values=constants.pad_class)
    scaled = np.arange(constants.classes.max() + 1)[:, None, None] * constants.multipliers
    halves = jnp.asarray(np.stack([scaled >> 32, scaled & 0xFFFFFFFF]).astype(np.uint32))
    terms = [halves[..., i][:, classes[lookback - 1 - i :][:tokens]] for i in range(lookback)]
    high, low = jnp.bitwise_xor.accumulate(jnp.stack(terms, -1), axis=-1)[..., 1:, None]

    primes = constants.primes.astype(np.uint32)

    def take_bit(i: Array, remainder: Array) -> Array:
        return (remainder << 1 | (low >> (31 - i).astype(jnp.uint32)) & 1) % primes

    remainder: Array = jax.lax.fori_loop(0, 32, take_bit, high % primes)
    ids = remainder.astype(jnp.int32) + constants.offsets.astype(np.int32)
    return ids.reshape(tokens, len(primes), -1)
