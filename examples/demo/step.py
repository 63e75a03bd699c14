"""One step of the optimiser."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grain
import jax
import optax
from flax import nnx

from examples.demo.objective import Losses, losses
from examples.demo.rows import TARGETS, Row

PEAK_RATE = 4e-3
DRAFT_WEIGHT = 0.3
# The optimiser rescales the indexer's own gradient, and the rest of the model hardly feels it.
INDEXER_WEIGHT = 1e-4


class Stepper:
    """Works on flat lists of weights, which are quicker to pass to a compiled function."""

    def __init__(self, model: nnx.Module, steps: int) -> None:
        named, self._structure = jax.tree.flatten_with_path(model)
        shapes = [_muon_shape(jax.tree_util.keystr(path), weight) for path, weight in named]
        warm_up = max(steps // 50, 1)
        rate = optax.join_schedules(
            [
                optax.linear_schedule(0, PEAK_RATE, warm_up),
                optax.linear_schedule(PEAK_RATE, 0, steps - warm_up),
            ],
            [warm_up],
        )
        muon = optax.contrib.muon(
            rate,
            weight_decay=0.05,
            adam_b2=0.98,
            eps=1e-10,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda _: shapes,
        )
        self.optimizer = optax.chain(optax.clip_by_global_norm(1.0), muon)
        self._threads = ThreadPoolExecutor(os.cpu_count())
        self._as_saved, self._update = jax.jit(self._round), jax.jit(self._apply)
        self._gradient = jax.jit(jax.grad(self._objective, has_aux=True))

    def __call__(self, state: Any, rows: grain.MapDataset[Row], dense: bool) -> tuple[Any, Losses]:
        # The gradient is taken at the weights that `save` would write, so packing loses nothing.
        saved = self._as_saved(state[0])

        def learn_from(index: int) -> tuple[list[jax.Array], Losses]:
            return jax.block_until_ready(self._gradient(saved, rows[index], dense))

        return self._update(state, list(self._threads.map(learn_from, range(len(rows)))))

    def module(self, weights: list[jax.Array]) -> Any:
        return jax.tree.unflatten(self._structure, weights)

    def _round(self, weights: list[jax.Array]) -> list[jax.Array]:
        model = self.module(weights)
        model.quantize()
        model.dequantize()
        return jax.tree.leaves(model)

    def _objective(self, weights: list[jax.Array], row: Row, dense: Any) -> tuple[Any, Losses]:
        mean = Losses._make(total / TARGETS for total in losses(self.module(weights), row, dense))
        return mean.reply + INDEXER_WEIGHT * mean.indexer + DRAFT_WEIGHT * mean.draft, mean

    def _apply(self, state: Any, results: list[Any]) -> tuple[Any, Losses]:
        gradient, mean = jax.tree.map(lambda *each: sum(each) / len(each), *results)
        updates, moments = self.optimizer.update(gradient, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), mean


def _muon_shape(name: str, weight: jax.Array) -> Any:
    """Muon takes the hidden matrices, and Adam the tables, heads and vectors."""
    if weight.ndim < 2 or min(weight.shape[-2:]) < 32 or "embed" in name or "head" in name:
        return None
    return optax.contrib.MuonDimensionNumbers(weight.ndim - 1, weight.ndim - 2)
