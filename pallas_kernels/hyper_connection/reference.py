"""Hyper-connections in XLA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32

from pallas_kernels.backend import Backend, einsum_f32
from pallas_kernels.hyper_connection.types import (
    HyperConnectionInput,
    HyperConnectionOutput,
    HyperSettings,
    HyperWeights,
)
from pallas_kernels.norm_rope_store.types import Norm, inverse_rms
from pallas_kernels.shapes import CopyWeights, Hidden, Residual


class Mixes(NamedTuple):
    pre: CopyWeights  # For the next sublayer, not this one.
    post: CopyWeights
    comb: Float32[Array, "tokens source target"]


def hyper_connection(inputs: HyperConnectionInput, backend: Backend) -> HyperConnectionOutput:
    residual, pre = mix_residual(inputs)
    x = sublayer_input(residual, pre, inputs.norm, inputs.valid)
    return HyperConnectionOutput(residual, pre, x)


def mixes(residual: Residual, weights: HyperWeights, settings: HyperSettings) -> Mixes:
    copies, eps = residual.shape[1], settings.eps
    flat = residual.reshape(len(residual), -1).astype(jnp.float32)
    raw = einsum_f32("tv,mv->tm", flat, weights.fn)
    raw *= inverse_rms(flat, settings.norm_eps)[:, None]
    scale = weights.scale[jnp.minimum(jnp.arange(raw.shape[1]) // copies, 2)]
    pre, post, comb = jnp.split(raw * scale + weights.base, [copies, 2 * copies], 1)

    def normalize(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + eps)

    comb = normalize(jax.nn.softmax(comb.reshape(-1, copies, copies)) + eps, 1)
    rounds = settings.sinkhorn_iters - 1
    comb = lax.fori_loop(0, rounds, lambda _, c: normalize(normalize(c, 2), 1), comb)
    return Mixes(jax.nn.sigmoid(pre) + eps, 2 * jax.nn.sigmoid(post), comb)


def mix_residual(inputs: HyperConnectionInput) -> tuple[Residual, CopyWeights]:
    residual, output, weights, settings, _, _ = inputs
    pre, post, comb = mixes(residual, weights, settings)
    written = post[..., None] * output[:, None]
    for source in range(residual.shape[1]):
        written += comb[:, source, :, None] * residual[:, source, None]
    return written.astype(residual.dtype), pre


def collapse(residual: Residual, pre: CopyWeights) -> Hidden:
    terms = (pre[:, i, None] * residual[:, i] for i in range(pre.shape[1]))
    return jnp.asarray(sum(terms), residual.dtype)


def sublayer_input(
    residual: Residual, pre: CopyWeights, norm: Norm, valid: Bool[Array, " tokens"]
) -> Hidden:
    """Collapse the residual's copies and normalise. Padding gets zeros, which CPU kernels skip."""
    return jnp.where(valid[:, None], norm(collapse(residual, pre)), 0)
