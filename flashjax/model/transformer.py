"""The whole model, as a Flax module."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float32, Integer, Shaped
from tokenizers import Tokenizer

from flashjax.config import ModelConfig
from flashjax.errors import is_number, require
from flashjax.model import sequence_pass
from flashjax.model.block import Block, stages_of
from flashjax.model.dspark import Drafter
from flashjax.model.engram import HashConstants, HostTable
from flashjax.model.layers import Linear, Matrix, RMSNorm, declare
from flashjax.model.moe import MoE
from flashjax.model.sequence_batch import SequenceBatch, batch_to_score, checked_ids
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
    fingerprint: str = ""  # Names the base model in an adapter's files.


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
        ids = checked_ids(self.config, token_ids)
        rows = ids.reshape(-1, ids.shape[-1])
        logits = sequence_pass.logits(self, SequenceBatch(rows, jnp.ones(rows.shape, bool)))
        return logits.reshape(*ids.shape, -1)

    def logprobs(
        self,
        token_ids: Integer[ArrayLike, "*batch tokens"] | Sequence[Sequence[int]],
        mask: Shaped[ArrayLike, "*batch tokens"] | None = None,
        routed_experts: Integer[ArrayLike, "*batch rows layers top_k"]
        | Sequence[Any]
        | None = None,
        temperature: float | Array = 1.0,
    ) -> Float32[Array, "*batch tokens-1"]:
        """The logprob of each token but the first. It holds only a few rows of logits at a time.

        `mask` is false in padding, on either side, where the result is 0. Sequences of several
        lengths are padded on the right. `routed_experts`, as a `Completion` has them, take the
        place of the routers' own choices.
        """
        if isinstance(temperature, jax.core.Tracer):
            require(not temperature.ndim, "temperature", temperature, "one number")
        else:
            value: Any = temperature.tolist() if hasattr(temperature, "tolist") else temperature
            require(is_number(value) and value > 0, "temperature", value, "a number above 0")
        batch, as_the_input = batch_to_score(self.config, token_ids, mask, routed_experts)
        return as_the_input(sequence_pass.following_logprobs(self, batch, jnp.float32(temperature)))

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
            elif (
                isinstance(node, nnx.Param)
                and getattr(node, "weight_spec", None)
                and node.weight_spec.stored == "BF16"
            ):
                node.set_value(node[...].astype(jnp.bfloat16))
