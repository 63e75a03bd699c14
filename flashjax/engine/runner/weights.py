"""The one tree of weights that the model runner holds, and passes to each executable."""

from typing import Any, NamedTuple, Self

import jax
from jaxtyping import Array

from flashjax.model.engram import HashArrays
from flashjax.model.stages import Stage, by_executable
from flashjax.model.transformer import Transformer
from flashjax.model.vision import Tower
from flashjax.planning.limits import SchedulerConfig
from flashjax.planning.placement import held_twice
from sharding.mesh import WHOLE, DeviceMesh

type StageWeights = list[list[Array]]
"""Each stage's arrays. Flat lists are far quicker to pass than modules."""


def stages_in(model: Transformer, part: str) -> list[Stage]:
    """The executables of the "encoder", the "decoder" or the "drafter"."""
    if part == "drafter":
        return by_executable(model.drafter.stages()) if model.drafter else []
    stages = model.stages() + (model.drafter.context_stages() if model.drafter else [])
    return by_executable(stage for stage in stages if stage.placement == part)


class ModelWeights(NamedTuple):
    """No executable holds an array, so another tree of the same shapes needs no compile."""

    embedding: Any
    encoder: StageWeights
    decoder: StageWeights
    drafter: StageWeights
    head: Any
    draft_head: list[Array]
    vision: Tower | None
    hashing: HashArrays | None
    # The encoder and the decoder for large steps. They differ only in having all attention's heads.
    large: tuple[StageWeights, StageWeights]

    @classmethod
    def of(cls, model: Transformer, limits: SchedulerConfig, earlier: Self | None = None) -> Self:
        """What has not changed since `earlier` is not copied again."""
        encoder, decoder, drafter = (
            [jax.tree.leaves(stage.modules) for stage in stages_in(model, part)]
            for part in ("encoder", "decoder", "drafter")
        )
        heads = jax.tree.leaves((model.drafter.head, model.head)) if model.drafter else []
        vision = Tower.of(model) if model.vision else None
        text = model.embed.weight, encoder, decoder, drafter, model.head.variables, heads
        large = encoder, decoder
        if limits.context_parallel_from:
            copies = _copies_for_large_steps(model, earlier)
            large = jax.tree.map(lambda array: copies.get(id(array), array), large)
        return cls(*text, vision, earlier.hashing if earlier else _hashing(model), large)

    def for_mesh(self, mesh: DeviceMesh) -> Self:
        encoder, decoder = self.large
        return self._replace(encoder=encoder, decoder=decoder) if mesh.parallel.large_step else self


def _copies_for_large_steps(model: Transformer, earlier: ModelWeights | None) -> dict[int, Array]:
    """By the id of each one's array in the model."""
    mesh, copies = model.execution.mesh.for_large_steps, {}
    if earlier:
        originals, large = map(jax.tree.leaves, ((earlier.encoder, earlier.decoder), earlier.large))
        copies = dict(zip(map(id, originals), large, strict=True))
    for each in held_twice(model, model.execution.mesh.parallel):
        if id(array := each.get_value()) not in copies:
            copies[id(array)] = mesh.copy(array, mesh.spec_of(each))
    return copies


def _hashing(model: Transformer) -> HashArrays | None:
    """A model that has not been loaded gets shapes alone, as for its weights."""
    if not model.config.engram_layer_ids:
        return None
    if model.engram_host is None or model.engram_host.hasher is None:
        return HashArrays.abstract(model.config)
    return model.execution.mesh.put(HashArrays.of(model.engram_host.hasher), WHOLE)
