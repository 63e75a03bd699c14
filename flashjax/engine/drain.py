"""Work that must wait until no request is in the engine, such as a change of weights."""

import dataclasses
from collections.abc import Callable

from flashjax.engine.request import Request


@dataclasses.dataclass(eq=False)
class Drain:
    """It takes its turn in the engine's inbox. Requests that come after it are held until it ends.

    The thread that steps runs `work`. Whoever queued it ends it early by setting `is_over`.
    """

    work: Callable[[], None]
    held: dict[int, Request] = dataclasses.field(default_factory=dict)  # By id, oldest first.
    is_over: bool = False
