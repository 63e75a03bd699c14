"""Hyper-connections: how a sublayer reads from, and writes to, the copies of the stream."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32

from flashjax.config import ModelConfig
from flashjax.model.context import Carry
from flashjax.model.parameters import declare, inverse_rms
from pallas_kernels.backend import contract


class Mixes(NamedTuple):
    pre: Float32[Array, "tokens copies"]  # For the next sublayer, not this one.
    post: Float32[Array, "tokens copies"]
    comb: Float32[Array, "tokens source target"]


class HyperConnection(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        mixes = config.hc_mult * (config.hc_mult + 2)
        self.fn = declare("F32", (mixes, config.hc_mult * config.hidden_size))
        self.base = declare("F32", (mixes,))
        self.scale = declare("F32", (3,))

    @jax.named_scope("hyper_connection")
    def __call__(self, carry: Carry) -> Carry:
        """Write a sublayer's output into the stream that it read."""
        pre, post, comb = self.mixes(carry.stream)
        stream = post[..., None] * carry.output[:, None]
        for source in range(self.config.hc_mult):
            stream += comb[:, source, :, None] * carry.stream[:, source, None]
        return carry._replace(stream=stream.astype(carry.stream.dtype), pre=pre)

    def mixes(self, stream: Float[Array, "tokens copies hidden"]) -> Mixes:
        copies, eps = self.config.hc_mult, self.config.hc_eps
        flat = stream.reshape(len(stream), -1).astype(jnp.float32)
        raw = contract("tv,mv->tm", flat, self.fn[...])
        raw *= inverse_rms(flat, self.config.rms_norm_eps)[:, None]
        scale = self.scale[...][jnp.minimum(jnp.arange(raw.shape[1]) // copies, 2)]
        pre, post, comb = jnp.split(raw * scale + self.base[...], [copies, 2 * copies], 1)

        def normalize(matrix: Array, axis: int) -> Array:
            return matrix / (matrix.sum(axis, keepdims=True) + eps)

        comb = normalize(jax.nn.softmax(comb.reshape(-1, copies, copies)) + eps, 1)
        rounds = self.config.hc_sinkhorn_iters - 1
        comb = lax.fori_loop(0, rounds, lambda _, c: normalize(normalize(c, 2), 1), comb)
        return Mixes(jax.nn.sigmoid(pre) + eps, 2 * jax.nn.sigmoid(post), comb)


def collapse(carry: Carry) -> Float[Array, "tokens hidden"]:
    """The mix of the copies that a sublayer reads."""
    terms = (carry.pre[:, i, None] * carry.stream[:, i] for i in range(carry.pre.shape[1]))
    return jnp.asarray(sum(terms), carry.stream.dtype)
