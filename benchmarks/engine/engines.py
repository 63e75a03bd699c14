"""Engines to compare. They share one copy of the weights, since two copies can differ in speed."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flashjax import SamplingParams
from flashjax.engine.build import assemble
from flashjax.engine.core import Engine
from flashjax.engine.loader import Loader
from flashjax.engine.request import Request
from flashjax.options import Options
from flashjax.planning.memory import choose_limits


class Engines:
    def __init__(self, folder: Path) -> None:
        self._loader = Loader(folder, Options())
        self.model = self._loader.read()

    def make(self, **options: Any) -> Engine:
        settings = Options(**options)
        limits = choose_limits(self.model, settings, self._loader.free_after_loading)
        return assemble(self.model, self._loader.hasher, limits, settings)


def submit(engine: Engine, prompt: Iterable[int], max_tokens: int) -> Request:
    ids = list(prompt)
    engine.add([request := Request(ids, SamplingParams(), len(ids) + max_tokens, seed=0)])
    return request


def step_seconds(engine: Engine) -> float:
    """Sampler and host work included."""
    start = time.perf_counter()
    engine.step()
    return time.perf_counter() - start
