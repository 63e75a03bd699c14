"""Engines to compare. They share one copy of the weights, since two copies can differ in speed."""

import time
from pathlib import Path
from typing import Any

from flashjax import SamplingParams
from flashjax.engine.core import Engine
from flashjax.engine.loader import Loader
from flashjax.engine.output_processor import RequestState
from flashjax.engine.request import Request
from flashjax.options import Options


class Engines:
    def __init__(self, folder: Path) -> None:
        self._loader = Loader.from_checkpoint(folder, Options())

    def make(self, **options: Any) -> Engine:
        """Engines take turns, so none may go on with its next step during another's."""
        return Engine.from_options(self._loader, Options(async_scheduling=False, **options))


def submit(engine: Engine, prompt: list[int], max_tokens: int, **fields: Any) -> RequestState:
    request = Request(prompt, SamplingParams(), len(prompt) + max_tokens, seed=0, **fields)
    return engine.add_requests([request])[0]


def step_seconds(engine: Engine) -> float:
    """Time one step, with the sampler and the host's work included."""
    start = time.perf_counter()
    engine.step()
    return time.perf_counter() - start
