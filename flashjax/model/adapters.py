"""Which of a model's linear layers have LoRA adapters, and giving them new ones."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float32

from flashjax.errors import FlashjaxError, explaining, is_number, require, require_integer
from flashjax.model.layers import Linear
from flashjax.model.lora import LoRA
from flashjax.model.transformer import Transformer
from sharding.mesh import DeviceMesh

DEFAULT_TARGETS = (
    *(f"attn.{name}" for name in ("wq_a", "wq_b", "wkv", "wo_a", "wo_b")),
    *(f"shared_experts.{name}" for name in ("w1", "w2", "w3")),
)
MAX_RANK, _MAX_ALPHA = 1024, 1e9

type Targets = str | Sequence[str]


class Adapter(NamedTuple):
    """One linear layer's adapter, apart from any model."""

    a: Float32[Any, "rank inner"]
    b: Float32[Any, "out rank"]
    alpha: Float32[Any, ""]

    def padded(self, rank: int) -> "Adapter":
        """In float32, with the same product. It is changed on the host, which needs no compile."""
        if not (extra := rank - len(self.a)) and all(each.dtype == np.float32 for each in self):
            return self
        a, b, alpha = (np.asarray(each, np.float32) for each in jax.device_get(self))
        widths, factor = ((0, 0), (0, extra)), np.float32(rank / len(a))
        return Adapter(np.pad(a, widths[::-1]), np.pad(b, widths), alpha * factor)


def linears_of(model: Transformer) -> dict[str, Linear]:
    """Those that can have an adapter, by their names in the checkpoint."""
    return {
        re.sub(r"\.(?=compressor|indexer)", ".attn.", ".".join(map(str, ("layers", *path)))): node
        for path, node in nnx.iter_graph(model.layers)
        if isinstance(node, Linear)
    }


def adapters_of(model: Transformer) -> dict[str, Adapter]:
    held = ((name, linear.adapter) for name, linear in linears_of(model).items())
    return {
        name: Adapter(own.a.get_value(), own.b.get_value(), own.alpha.get_value())
        for name, own in held
        if own
    }


def shapes_for(linear: Linear, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of A and of B."""
    out, inner = linear.weight.get_value().shape
    return (rank, inner), (out, rank)


def matching(model: Transformer, targets: Targets) -> dict[str, Linear]:
    """As in PEFT, a list has the ends of names, and a string is a regex for whole ones."""
    # A top-k follows the indexers, so theirs would get no gradient.
    linears = {name: own for name, own in linears_of(model).items() if ".indexer." not in name}
    if isinstance(targets, str):
        with explaining(f"targets, {targets!r}, is not a regex", "fix it", re.error):
            patterns = {targets: re.compile(targets)}
    else:
        is_list = isinstance(targets, Iterable) and (targets := list(targets))
        holds = is_list and all(isinstance(each, str) for each in targets)
        require(holds, "targets", targets, "a list of module names, or a regex")
        patterns = {each: re.compile(rf"(.*\.)?{re.escape(each)}") for each in targets}
    for target, pattern in patterns.items():
        if not any(map(pattern.fullmatch, linears)):
            known = dict.fromkeys(name.split(".", 2)[2] for name in linears)
            raise FlashjaxError(
                f"no layer that can have an adapter matches {target!r}; give a list of some of "
                f"{', '.join(known)}"
            )
    every = patterns.values()
    return {name: own for name, own in linears.items() if any(p.fullmatch(name) for p in every)}


def check_rank(name: str, rank: Any) -> None:
    require_integer(name, rank, 1)
    require(rank <= MAX_RANK, name, rank, f"at most {MAX_RANK}")


def check_alpha(name: str, alpha: Any) -> None:
    require(is_number(alpha) and 0 < alpha <= _MAX_ALPHA, name, alpha, "above 0 and at most 1e9")


def add_adapters(
    model: Transformer, rank: int, alpha: float, targets: Targets, rngs: nnx.Rngs
) -> None:
    """As PEFT starts them: A is Kaiming-uniform and B is zero."""
    check_rank("rank", rank)
    check_alpha("alpha", alpha)
    has_key = isinstance(rngs, nnx.Rngs) and ("params" in rngs or "default" in rngs)
    require(has_key, "rngs", type(rngs).__name__, "an nnx.Rngs with a default or a params key")
    if adapters_of(model):
        raise FlashjaxError("the module already has an adapter; load another module for a new one")
    linears = matching(model, targets)
    # On the host, since a draw on the device would compile for each shape.
    generator = np.random.default_rng(np.asarray(jax.random.key_data(rngs.params())))
    adapters = {}
    for name, linear in linears.items():
        a, b, _ = zero_adapter(linear, int(rank))
        bound = 1 / math.sqrt(a.shape[1])
        a = generator.uniform(-bound, bound, a.shape).astype(np.float32)
        adapters[name] = Adapter(a, b, np.float32(alpha))
    set_adapters(model, adapters)


def zero_adapter(linear: Linear, rank: int) -> Adapter:
    a, b = (np.zeros(shape, np.float32) for shape in shapes_for(linear, rank))
    return Adapter(a, b, np.float32(rank))


def set_adapters(model: Transformer, adapters: Mapping[str, Adapter]) -> None:
    """Replace all of a model's adapters with copies of these, on its devices."""
    for name, linear in linears_of(model).items():
        if adapter := adapters.get(name):
            linear.lora = _placed(adapter, linear, model.execution.mesh)
        elif linear.adapter:
            del linear.lora


def _placed(adapter: Adapter, linear: Linear, mesh: DeviceMesh) -> LoRA:
    lora = LoRA(*adapter, linear.weight.weight_spec.axes)
    for variable in lora.a, lora.b, lora.alpha:
        variable.set_value(mesh.place(variable.get_value(), mesh.spec_of(variable), copy=True))
    return lora
