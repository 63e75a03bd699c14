"""The sizes of routed experts that are left on the host, and of their copies on a device."""

import math

from flashjax.config import ModelConfig
from flashjax.model.transformer import Transformer
from pallas_kernels.formats import BLOCK

FEWEST_STREAMED = 64  # Tokens. A smaller step reads few experts, and cannot hide an upload.
GROUPS_AHEAD = 3  # Of streamed experts: uploaded, or on their way, while one more runs.
_GROUP_BYTES, _FEWEST_GROUPS = 2**28, 4  # A whole layer would not fit on a small GPU.


def weights_per_expert(config: ModelConfig) -> int:
    return 3 * config.hidden_size * config.moe_intermediate_size


def bytes_per_expert(config: ModelConfig) -> int:
    weights = weights_per_expert(config)
    return weights // 2 + weights // BLOCK


def expert_bytes(model: Transformer, share: float = 1) -> int:
    """The bytes of this share of every layer's routed experts."""
    configs = (moe.gate.config for moe in model.moe_layers().values())
    return sum(hot_slots(config, share) * bytes_per_expert(config) for config in configs)


def hot_slots(config: ModelConfig, share: float) -> int:
    """How many of a layer's experts the device holds."""
    return math.floor(round(share * config.n_routed_experts, 6))


def share_that_fits(model: Transformer, room: float) -> float:
    count = model.config.n_routed_experts
    shares = (slots / count for slots in range(count, 0, -1))
    return next((share for share in shares if expert_bytes(model, share) <= room), 0.0)


def group_slots(config: ModelConfig) -> int:
    """How many experts are streamed through the device together."""
    most = _GROUP_BYTES // bytes_per_expert(config)
    return max(min(most, config.n_routed_experts // _FEWEST_GROUPS), 1)
