"""The hot experts: those that the device also holds. They follow the router's choices."""

import functools
import time
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from flashjax.engine.interrupts import uninterrupted
from flashjax.engine.runner.host_experts.counts import ExpertCounts
from flashjax.engine.runner.host_experts.programs import Slots, flipped
from flashjax.engine.runner.host_experts.uploads import ExpertUploader
from flashjax.planning.experts import hot_slots
from flashjax.utils.log import progress
from sharding.mesh import DeviceMesh

_TOKENS_BETWEEN_LOOKS = 16
_DEVIATIONS = 2  # By which an expert must lead a hot one, or chance alone would keep them moving.
# A step waits for its swaps. These bound their share of the time, and the longest wait.
_PICKS_FOR_A_SWAP, _MOST_SWAPS = 32, 256
_SECONDS_BETWEEN_SAVES = 60


class Swap(NamedTuple):
    gain: float
    layer: int
    slot: int
    expert: int


class HotExperts:
    """Every layer has the same share of its experts, in slots whose shapes never change."""

    def __init__(self, upload: ExpertUploader, counts: ExpertCounts, share: float) -> None:
        self.counts, self._upload = counts, upload
        self.ids: dict[int, Int32[np.ndarray, " slots"]] = {
            layer: counts.ranked(layer)[: hot_slots(config, share)]
            for layer, config in upload.configs.items()
        }
        self.slots: dict[int, Slots] = {layer: [] for layer in self.ids}
        self.num_picks = self.num_hits = self.num_swaps = 0  # A hit is a pick of a hot expert.
        self._uncounted: dict[int, list[np.ndarray]] = {layer: [] for layer in self.ids}
        self._tokens, self._credit, self._saved_at = 0, 0.0, time.monotonic()
        weakref.finalize(self, counts.save)

    def fill(self) -> None:
        """Upload the layers that have not been, or whose slots a failed swap has taken with it."""
        missing = [
            layer
            for layer, ids in self.ids.items()
            if len(ids) and not (self.slots[layer] and not self.slots[layer][0].is_deleted())
        ]
        with progress("Copying hot experts", len(missing)) as advance:
            for layer in missing:
                ids = self.ids[layer].tolist()
                self.slots[layer] = jax.block_until_ready(self._upload(layer, ids, len(ids)))
                advance(1)

    def warm_up(self) -> None:
        """Swap an expert with itself, for each shape of slots."""
        for layer in {len(ids): layer for layer, ids in self.ids.items() if len(ids)}.values():
            self._swap(Swap(0, layer, 0, int(self.ids[layer][0])))

    def record(self, layer: int, ids: Int32[np.ndarray, "tokens top_k"]) -> None:
        """Note a step's picks, as `route` writes them."""
        self._uncounted[layer].append(ids.copy())
        if not layer:
            self._tokens += int(np.count_nonzero(ids[:, 0] != -1))

    def likeliest_cold(self, layer: int) -> list[int]:
        ranked = self.counts.ranked(layer)
        return ranked[~np.isin(ranked, self.ids[layer])].tolist()

    def rebalance(self) -> None:
        """Call it between steps. The device runs the swaps after whatever it has been given."""
        if self._tokens < _TOKENS_BETWEEN_LOOKS:
            return
        self.count()
        swaps = sorted((swap for layer in self.ids for swap in self._swaps(layer)), reverse=True)
        for swap in swaps[: min(int(self._credit), _MOST_SWAPS)]:
            self._swap(swap)
            self._credit, self.num_swaps = self._credit - 1, self.num_swaps + 1
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._saved_at = time.monotonic()
            self.counts.save()

    def count(self) -> None:
        """Bring the counts up to date."""
        for layer, steps in self._uncounted.items():
            if steps:
                ids, self._uncounted[layer] = np.concatenate(steps), []
                ids = ids[ids[:, 0] != -1]
                self.num_picks += ids.size
                self.num_hits += int(np.count_nonzero(ids < 0))
                picks = self.counts.add(layer, np.where(ids < 0, flipped(ids), ids))
                self._credit += picks / _PICKS_FOR_A_SWAP
        self._tokens, self._credit = 0, min(self._credit, sum(map(len, self.ids.values())))

    def _swaps(self, layer: int) -> list[Swap]:
        """The most used cold experts, each for one of the least used hot ones."""
        counts, held = self.counts.by_layer[layer], self.ids[layer]
        coming = np.array(self.likeliest_cold(layer)[: len(held)], np.int64)
        slots = np.argsort(counts[held], kind="stable")[: len(coming)]
        new, old = counts[coming], counts[held[slots]]
        pays = np.flatnonzero(new - old > _DEVIATIONS * np.sqrt(new + old))
        return [Swap(new[i] - old[i], layer, int(slots[i]), int(coming[i])) for i in pays]

    def _swap(self, swap: Swap) -> None:
        _, layer, slot, expert = swap
        new = self._upload(layer, [expert], 1)
        replace = _replacer(self._upload.mesh, tuple(self._upload.specs))
        with uninterrupted():
            self.slots[layer] = replace(self.slots[layer], new, np.int32(slot))
            self.ids[layer][slot] = expert
        self.slots[layer][0].block_until_ready()  # Or the uploads would pile up on the device.


@functools.cache
def _replacer(mesh: DeviceMesh, specs: tuple[Any, ...]) -> Any:
    def swap_expert(slots: Slots, new: Slots, slot: Array) -> Slots:
        pairs = zip(slots, new, strict=True)
        return [lax.dynamic_update_slice_in_dim(stack, one, slot, 0) for stack, one in pairs]

    return jax.jit(swap_expert, donate_argnums=0, out_shardings=mesh.shardings(list(specs)))
