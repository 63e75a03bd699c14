"""The bytes and FLOPs that tokens need, from the abstract model alone.

Only the matmuls with weights count. Attention, padding and drafts are overhead, so the time
that follows from these figures is a lower bound.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from flashjax.cache.replay import PrefixHit, Replay
from flashjax.checkpoint.manifest import Weight, weights_of
from flashjax.model.repack import repacked_bytes, to_repack
from flashjax.model.transformer import Transformer


class Work(NamedTuple):
    bytes: float
    flops: float


class Active(NamedTuple):
    """The active parameters of one token. Embedding and Engram lookups do not count."""

    prompt_parameters: int
    output_parameters: int
    output_bytes: int


@dataclasses.dataclass
class _Part:
    """The sizes of the encoder, the decoder or the head."""

    parameters: int = 0  # Active for one token.
    dense_bytes: int = 0
    expert_bytes: int = 0  # One expert's bytes, summed over the layers.


def parameters_in(weight: Weight) -> int:
    """Count the parameters in one of a weight's stored tensors."""
    each_byte = {"I8": 2, "F8_E8M0": 0}.get(weight.spec.dtype, 1)
    return math.prod(weight.spec.shape) * each_byte


def active(model: Transformer) -> Active:
    parts, top_k = _parts(model), model.config.num_experts_per_tok
    return Active(
        parts[0].parameters,
        sum(part.parameters for part in parts),
        sum(part.dense_bytes + top_k * part.expert_bytes for part in parts),
    )


def dense_bytes(model: Transformer) -> int:
    """The bytes that every step reads, whichever experts it takes."""
    return sum(part.dense_bytes for part in _parts(model))


def distinct_experts(experts: int, top_k: int, tokens: float) -> float:
    """The expected number of experts that `tokens` touch, with uniform, independent routing."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


class ModelWork:
    """Counts the bytes read and the FLOPs of a model's decode and prefill steps."""

    def __init__(self, model: Transformer, replay: Literal["exact", "bounded", "off"]) -> None:
        self._config, self._parts = model.config, _parts(model)
        self._replay = Replay(model.config, replay)

    def decode(self, tokens: float, steps: float) -> Work:
        """The work for `tokens` spread evenly over `steps`, each of which reads the weights."""
        if not steps:
            return Work(0, 0)
        step = self._one_pass([tokens / steps] * len(self._parts))
        return Work(step.bytes * steps, step.flops * steps)

    def prefill(self, prompts: Iterable[tuple[int, int]]) -> Work:
        """The work for prompts, each as its length and its cached tokens, in one ideal step."""
        encoder = decoder = head = 0
        for length, cached in prompts:
            plan = self._replay.plan(length, length, PrefixHit(cached, cached))
            encoder += length - plan.start
            decoder += length - plan.decoder_from
            head += 1
        return self._one_pass([encoder, decoder, head])

    def _one_pass(self, rows: Iterable[float]) -> Work:
        config, size, flops = self._config, 0.0, 0.0
        for part, count in zip(self._parts, rows, strict=True):
            experts = distinct_experts(config.n_routed_experts, config.num_experts_per_tok, count)
            size += part.dense_bytes + experts * part.expert_bytes if count else 0
            flops += 2 * count * part.parameters
        return Work(size, flops)


def _parts(model: Transformer) -> tuple[_Part, _Part, _Part]:
    config, encoder, decoder, head = model.config, _Part(), _Part(), _Part()
    repacked = {id(linear.weight): repacked_bytes(linear) for linear in to_repack(model)}
    for weight in weights_of(model):
        name = weight.names[0]
        kind, layer, *_ = f"{name}.".split(".")
        if kind not in ("layers", "norm", "head") or ".embed." in name:
            continue
        part = head
        if kind == "layers":
            part = encoder if int(layer) < config.first_decoder_layer else decoder
        if ".experts." in name:
            part.parameters += config.num_experts_per_tok * parameters_in(weight)
            part.expert_bytes += weight.spec.size
        else:
            part.parameters += parameters_in(weight)
            part.dense_bytes += repacked.get(id(weight.variable), weight.spec.size)
    return encoder, decoder, head
