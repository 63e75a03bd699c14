"""Hyper-connections in XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels.backend import Backend, contract
from pallas_kernels.hyper_connection.types import HyperSettings, HyperWeights, Mixes, Seam
from pallas_kernels.norm_rope_store.types import Norm, inverse_rms


def seam(
    stream: Float[Array, "tokens copies hidden"],
    output: Float32[Array, "tokens hidden"],
    weights: HyperWeights,
    settings: HyperSettings,
    norm: Norm,
    valid: Bool[Array, " tokens"],
    backend: Backend,
) -> Seam:
    stream, pre = connect(stream, output, weights, settings)
    return Seam(stream, pre, sublayer_input(stream, pre, norm, valid))


def mixes(
    stream: Float[Array, "tokens copies hidden"], weights: HyperWeights, settings: HyperSettings
) -> Mixes:
    copies, eps = stream.shape[1], settings.eps
    flat = stream.reshape(len(stream), -1).astype(jnp.float32)
    raw = contract("tv,mv->tm", flat, weights.fn)
    raw *= inverse_rms(flat, settings.norm_eps)[:, None]
    scale = weights.scale[jnp.minimum(jnp.arange(raw.shape[1]) // copies, 2)]
    pre, post, comb = jnp.split(raw * scale + weights.base, [copies, 2 * copies], 1)

    def normalize(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + eps)

    comb = normalize(jax.nn.softmax(comb.reshape(-1, copies, copies)) + eps, 1)
    rounds = settings.sinkhorn_iters - 1
    comb = lax.fori_loop(0, rounds, lambda _, c: normalize(normalize(c, 2), 1), comb)
    return Mixes(jax.nn.sigmoid(pre) + eps, 2 * jax.nn.sigmoid(post), comb)


def connect(
    stream: Float[Array, "tokens copies hidden"],
    output: Float[Array, "tokens hidden"],
    weights: HyperWeights,
    settings: HyperSettings,
) -> tuple[Float[Array, "tokens copies hidden"], Float32[Array, "tokens copies"]]:
    pre, post, comb = mixes(stream, weights, settings)
    written = post[..., None] * output[:, None]
    for source in range(stream.shape[1]):
        written += comb[:, source, :, None] * stream[:, source, None]
    return written.astype(stream.dtype), pre


def collapse(
    stream: Float[Array, "tokens copies hidden"], pre: Float32[Array, "tokens copies"]
) -> Float[Array, "tokens hidden"]:
    terms = (pre[:, i, None] * stream[:, i] for i in range(pre.shape[1]))
    return jnp.asarray(sum(terms), stream.dtype)


def sublayer_input(
    stream: Float[Array, "tokens copies hidden"],
    pre: Float32[Array, "tokens copies"],
    norm: Norm,
    valid: Bool[Array, " tokens"],
) -> Float[Array, "tokens hidden"]:
    """Padding is zeros, which the CPU's kernels skip."""
    return jnp.where(valid[:, None], norm(collapse(stream, pre)), 0)
