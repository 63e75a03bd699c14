"""Hyper-connections: how a sublayer reads from, and writes to, the copies of the residual."""

import jax
from flax import nnx

from flashjax.config import ModelConfig
from flashjax.model.context import Carry, Context
from flashjax.model.layers import RMSNorm, declare
from pallas_kernels.hyper_connection import hyper_connection, reference
from pallas_kernels.hyper_connection.reference import Mixes
from pallas_kernels.hyper_connection.types import HyperConnectionInput, HyperSettings, HyperWeights
from pallas_kernels.shapes import Hidden, Residual


class HyperConnection(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.settings = HyperSettings(config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters)
        count = config.hc_mult * (config.hc_mult + 2)
        self.fn = declare("F32", (count, config.hc_mult * config.hidden_size))
        self.base = declare("F32", (count,))
        self.scale = declare("F32", (3,))

    @property
    def weights(self) -> HyperWeights:
        return HyperWeights(self.fn[...], self.base[...], self.scale[...])

    @jax.named_scope("hyper_connection")
    def __call__(self, carry: Carry, norm: RMSNorm, context: Context) -> Carry:
        """Mix a sublayer's output into the residual. `norm` is the next sublayer's input norm."""
        inputs = HyperConnectionInput(
            carry.residual, carry.output, self.weights, self.settings, norm.operand, context.valid
        )
        return carry._replace(**hyper_connection(inputs, context.backend)._asdict())

    def mixes(self, residual: Residual) -> Mixes:
        return reference.mixes(residual, self.weights, self.settings)


def collapse(carry: Carry) -> Hidden:
    """The mix of the copies that a sublayer reads."""
    return reference.collapse(carry.residual, carry.pre)
