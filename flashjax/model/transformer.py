"""The whole model, and its plain forward pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float32, Integer

from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.model import stages
from flashjax.model.attention import Attention
from flashjax.model.compressor import Compressor
from flashjax.model.context import Carry
from flashjax.model.engram import Engram, EngramInput, HashConstants, HostTable, traced_row_ids
from flashjax.model.hyper import HyperConnection, collapse
from flashjax.model.indexer import Indexer
from flashjax.model.moe import MoE
from flashjax.model.parameters import Linear, Matrix, RMSNorm
from flashjax.model.stages import Stage
from flashjax.model.whole import WholeContext
from pallas_kernels.backend import Backend


@dataclasses.dataclass(frozen=True)
class Numerics:
    """How the model computes."""

    dtype: str = "float32"
    packed_cache: bool = False
    backend: Backend = dataclasses.field(default=Backend("xla", "cpu"))


@dataclasses.dataclass(frozen=True, eq=False)
class EngramHost:
    """Engram's part on the host: the hash, and by layer any tables kept off the device."""

    hasher: HashConstants
    tables: dict[int, HostTable]


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        self.layer, self.role = layer, config.role(layer)
        if layer in config.engram_layer_ids:
            table_rows = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
            self.engram = Engram(config, table_rows)
        self.attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if self.role.writes:
            self.compressor = Compressor(config, self.role.ratio)
        if self.role.selects:
            self.indexer = Indexer(config, self.role)
        self.attn = Attention(config, compressed=self.role.ratio > 0)
        self.hc_attn = HyperConnection(config)
        self.ffn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn = MoE(config)
        self.hc_ffn = HyperConnection(config)

    def stages(self) -> Iterator[Stage]:
        if hasattr(self, "engram"):
            yield Stage(stages.recall, self.engram, self.layer)
        if self.role.writes:
            yield Stage(
                stages.compress, (self.attn_norm, self.compressor, self.indexer), self.layer
            )
        if self.role.selects:
            yield Stage(stages.select, (self.attn_norm, self.attn, self.indexer), self.layer)
        yield Stage(stages.attend, (self.attn_norm, self.attn), self.layer)
        yield Stage(stages.connect, self.hc_attn, self.layer)
        yield Stage(stages.feed_forward, (self.ffn_norm, self.ffn), self.layer)
        yield Stage(stages.connect, self.hc_ffn, self.layer)


class Transformer(nnx.Module):
    """DeepSeek-V4.1's text model. Call it on token ids to get logits."""

    def __init__(self, config: ModelConfig, numerics: Numerics | None = None) -> None:
        self.config, self.numerics = config, numerics or Numerics()
        self.engram_host: EngramHost | None = None  # Set by loading, as it needs the tokenizer.
        self.embed = Matrix(
            (config.vocab_size, config.hidden_size), ("vocab", "hidden"), "bfloat16"
        )
        self.layers = nnx.List(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = Linear(config.hidden_size, config.vocab_size, ("vocab", "hidden"), "bfloat16")

    def stages(self) -> list[Stage]:
        return [stage for block in self.layers for stage in block.stages()]

    def __call__(
        self, token_ids: Integer[ArrayLike, "*batch tokens"]
    ) -> Float32[Array, "*batch tokens vocab"]:
        """Every position's logits. Under a transformation, an id out of range gives NaN."""
        ids = self._checked(token_ids)
        if ids.ndim > 1:
            return jax.vmap(self)(ids)
        numerics, lookups = self.numerics, self._engram_lookups(ids)
        context = WholeContext(numerics.backend, numerics.packed_cache, len(ids))
        carry = _embed(self.embed.stored, ids, self.config, numerics.dtype)
        for run, modules, layer in self.stages():
            lookup = lookups[layer] if run is stages.recall else None
            carry, context = _run_stage(run, modules, carry, context, lookup)
        in_range = ((ids >= 0) & (ids < self.config.vocab_size)).all()
        return jnp.where(in_range, _logits(self.norm, self.head, carry, numerics.backend), jnp.nan)

    def dequantize(self) -> None:
        """Hold every weight as a float32 parameter, which `grad` can reach."""
        for _, node in list(nnx.iter_graph(self)):
            if isinstance(node, Matrix):
                node.dequantize()
            elif isinstance(node, nnx.Param):
                node.set_value(node[...].astype(jnp.float32))

    def _checked(self, token_ids: ArrayLike) -> Array:
        ids = token_ids if isinstance(token_ids, jax.core.Tracer) else np.asarray(token_ids)
        if not (ids.ndim and ids.size and jnp.issubdtype(ids.dtype, jnp.integer)):
            raise FlashjaxError("the model takes a non-empty array of integer token ids")
        if isinstance(ids, np.ndarray):
            self.config.check_token_ids("the input", (ids.min(), ids.max()))
        return jnp.asarray(ids, jnp.int32)

    def _engram_lookups(self, token_ids: Integer[Array, " tokens"]) -> dict[int, EngramInput]:
        if (host := self.engram_host) is None:
            return {}
        row_ids = _row_ids(host.hasher, token_ids).swapaxes(0, 1)
        lookups: dict[int, Any] = dict(zip(self.config.engram_layer_ids, row_ids, strict=True))
        for layer, table in host.tables.items():
            rows = table(np.zeros(lookups[layer].shape, np.int32))
            lookups[layer] = jax.pure_callback(
                table, rows, lookups[layer], vmap_method="expand_dims"
            )
        return lookups


_embed = jax.jit(stages.embed, static_argnums=(2, 3))
_row_ids = jax.jit(traced_row_ids, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _run_stage(
    run: Callable[..., Carry], modules: Any, carry: Carry, context: WholeContext, lookup: Any
) -> tuple[Carry, WholeContext]:
    return run(modules, carry, context, lookup), context


@functools.partial(jax.jit, static_argnums=3)
def _logits(norm: RMSNorm, head: Linear, carry: Carry, backend: Backend) -> Array:
    return head.in_float32(norm(collapse(carry)), backend)
