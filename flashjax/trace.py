"""What `LLM.trace` returns: what each layer did with each token of a prompt."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32


class MixTrace(NamedTuple):
    """A hyper-connection's weights."""

    pre: Float32[np.ndarray, "tokens copies"]  # How the next sublayer reads the residual.
    post: Float32[np.ndarray, "tokens copies"]  # How this sublayer's output is written to them.
    comb: Float32[np.ndarray, "tokens source target"]  # How they mix with one another.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LayerTrace:
    experts: Int32[np.ndarray, "tokens top_k"]
    expert_weights: Float32[np.ndarray, "tokens top_k"]
    attention_mixes: MixTrace
    moe_mixes: MixTrace

    ratio: int
    """Tokens in a compressed group; 0 if the layer attends to its window alone."""

    selected: Int32[np.ndarray, "tokens topk"] | None = None
    """The first position of each group that the token attended to, best first, then -1."""

    engram_gates: Float32[np.ndarray, "tokens copies"] | None = None

    stream: Float32[np.ndarray, "tokens copies hidden"] | None = None
    """The residual stream after this layer."""

    def __repr__(self) -> str:
        present = (name for name, value in vars(self).items() if value is not None)
        return f"<LayerTrace with {', '.join(present)}>"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Trace:
    token_ids: Int32[np.ndarray, " tokens"]
    tokens: list[str]
    """Each token's text."""

    layers: list[LayerTrace]

    def __repr__(self) -> str:
        return f"<Trace of {len(self.tokens)} tokens through {len(self.layers)} layers>"
