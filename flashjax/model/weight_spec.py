"""The metadata that each of the model's variables carries."""

import dataclasses

from sharding.parallel_config import Axes


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """`axes` names a weight's dimensions for sharding."""

    stored: str  # The safetensors type.
    axes: Axes
