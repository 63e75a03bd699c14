"""The whole model, and its plain forward pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float32, Integer
from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError
from flashjax.model import stages
from flashjax.model.block import Block, stages_of
from flashjax.model.context import Carry
from flashjax.model.dense_context import DenseContext
from flashjax.model.dspark import Drafter
from flashjax.model.engram import EngramInput, HashConstants, HostTable, traced_row_ids
from flashjax.model.layers import Linear, Matrix, RMSNorm, declare
from flashjax.model.moe import MoE
from flashjax.model.stages import Stage
from flashjax.model.vision import Aligner, VisionTower
from pallas_kernels.backend import Backend
from pallas_kernels.moe.host import HostExperts
from sharding.mesh import ONE_DEVICE, DeviceMesh


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    """How the model computes: its activation type, KV cache format, kernels and devices."""

    dtype: str = "float32"
    packed_cache: bool = False
    backend: Backend = dataclasses.field(default=Backend("xla", "cpu"))
    mesh: DeviceMesh = ONE_DEVICE
    host_backend: Backend | None = None  # The routed experts' kernels, if the host has them.


@dataclasses.dataclass(frozen=True, eq=False)
class EngramHost:
    """Engram's part on the host: the hash, and by layer any tables kept off the device."""

    hasher: HashConstants
    tables: dict[int, HostTable]


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertHost:
    """The routed experts, if they are left on the host."""

    experts: HostExperts
    cached_share: float  # Of them, that memory can hold. The others are read from disk.
    router_fingerprint: str | None  # Names the file of their counts, if one is kept.


@dataclasses.dataclass(frozen=True, eq=False)
class CheckpointAssets:
    """What else came with the weights, and is needed to serve or save them."""

    name: str
    tokenizer: Tokenizer
    files: dict[str, bytes]  # The checkpoint's small files, by name.


class Transformer(nnx.Module):
    """DeepSeek-V4.1-Flash. Call it on the token ids of a text to get logits.

    It owns the weights, and no KV cache or other state, so any thread may call it. The engine does
    not call it, but compiles its `stages()` with a `PagedContext`.
    """

    def __init__(
        self,
        config: ModelConfig,
        execution: ExecutionConfig | None = None,
        drafter: bool = True,
        vision: bool = True,
    ) -> None:
        """The drafter and the vision tower are None if they are not wanted, or not in `config`."""
        self.config, self.execution = config, execution or ExecutionConfig()
        self.engram_host: EngramHost | None = None  # Set by loading, as it needs the tokenizer.
        self.expert_host: ExpertHost | None = None
        self.assets: CheckpointAssets | None = None
        hidden, vocab = config.hidden_size, config.vocab_size
        self.embed = Matrix((vocab, hidden), ("vocab", "hidden"), "bfloat16")
        self.layers = nnx.List(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        self.head = Linear(hidden, vocab, ("vocab", "hidden"), "bfloat16")
        self.drafter = nnx.data(Drafter(config) if drafter and config.draft_layers else None)
        self._set_vision(None)
        if vision and config.vision:
            marks = (declare("BF16", (hidden,)) for _ in range(3))
            self._set_vision((VisionTower(config.vision), Aligner(config.vision, hidden), *marks))

    def share_weights(
        self, execution: ExecutionConfig, drafter: bool = True, vision: bool = True
    ) -> "Transformer":
        """A model with the same arrays but its own variables, so that training cannot reach it."""
        twin = nnx.clone(self)
        twin.execution, twin.drafter = execution, twin.drafter if drafter else None
        if not vision:
            twin._set_vision(None)
        return twin

    def _set_vision(self, parts: Any) -> None:
        parts = map(nnx.data, parts or [None] * 5)
        self.vision, self.aligner, self.image_start, self.image_newline, self.image_end = parts

    # Programs may use these two under their released names.
    numerics = property(lambda m: m.execution, lambda m, value: setattr(m, "execution", value))
    origin = property(lambda m: m.assets, lambda m, value: setattr(m, "assets", value))

    def stages(self) -> list[Stage]:
        return stages_of(self.layers, self.norm)

    def moe_layers(self) -> dict[int, MoE]:
        """By layer, with the drafter's."""
        blocks = [*self.layers, *(self.drafter.blocks if self.drafter else ())]
        return {block.layer: block.ffn for block in blocks}

    def __call__(
        self, token_ids: Integer[ArrayLike, "*batch tokens"]
    ) -> Float32[Array, "*batch tokens vocab"]:
        """Every position's logits. Under a transformation, an id out of range gives NaN."""
        ids = self._checked(token_ids)
        if ids.ndim > 1:
            return jax.vmap(self)(ids)
        execution, lookups = self.execution, self._engram_lookups(ids)
        context = DenseContext(execution.backend, execution.packed_cache, len(ids))
        carry = _embed(self.embed.stored, ids, self.config, execution.dtype)
        for kind, modules, layer, _ in stages.by_executable(self.stages()):
            lookup = lookups[layer] if kind.takes_lookup else None
            carry, context = _run_stage(kind.run, modules, carry, context, lookup)
        in_range = ((ids >= 0) & (ids < self.config.vocab_size)).all()
        return jnp.where(in_range, _logits(self.head, carry, execution.backend), jnp.nan)

    def dequantize(self) -> None:
        """Hold every weight as a float32 parameter, which `grad` can reach through XLA."""
        self.execution = dataclasses.replace(self.execution, backend=self.execution.backend.xla)
        for _, node in list(nnx.iter_graph(self)):
            if isinstance(node, Matrix):
                node.dequantize()
            elif isinstance(node, nnx.Param):
                node.set_value(node[...].astype(jnp.float32))

    def quantize(self) -> None:
        """Round every weight to the type that a checkpoint stores it in."""
        for _, node in list(nnx.iter_graph(self)):
            if isinstance(node, Matrix):
                node.quantize()
            elif isinstance(node, nnx.Param) and node.weight_spec.stored == "BF16":
                node.set_value(node[...].astype(jnp.bfloat16))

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
            ids = lookups[layer]
            like = table(np.zeros(ids.shape, np.int32))
            lookups[layer] = jax.pure_callback(table, like, ids, vmap_method="expand_dims")
        return lookups


_embed = jax.jit(stages.embed, static_argnums=(2, 3))
_row_ids = jax.jit(traced_row_ids, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _run_stage(
    run: stages.StageFunction, modules: Any, carry: Carry, context: DenseContext, lookup: Any
) -> tuple[Carry, DenseContext]:
    return run(modules, carry, context, lookup), context


@functools.partial(jax.jit, static_argnums=2)
def _logits(head: Linear, carry: Carry, backend: Backend) -> Array:
    return head.in_float32(carry.input, backend)
