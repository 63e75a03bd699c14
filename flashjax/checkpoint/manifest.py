"""The tensors that a model's weights are stored as, and checking a checkpoint against them."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from flashjax.checkpoint.safetensors_format import ITEM_SIZES, TensorSpec
from flashjax.checkpoint.tensors import AnyTensor
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer

_OPTIONAL_PARTS = [
    re.compile(r"mtp\..+"),
    re.compile(r"(vision|aligner)\..+|image_(start|newline|end)"),
    re.compile(r".+\.gate\.bias_vl"),
]
_FIX = "use the config.json and the shards of one and the same checkpoint"


class Weight(NamedTuple):
    """A variable of the model. Its bytes are those of the named tensors, end to end."""

    variable: nnx.Variable[Any]
    names: list[str]  # One, or one for each expert of a stack.
    spec: TensorSpec  # Of each of those tensors.

    @property
    def size(self) -> int:
        return len(self.names) * self.spec.size

    @property
    def is_stack(self) -> bool:
        return self.variable.weight_spec.axes[0] == "experts"


def weights_of(model: Transformer) -> Iterator[Weight]:
    """Those of a checkpoint, without adapters and whatever else a user has added."""
    renames = {
        r"(hc_attn|hc_ffn)\.": r"\1_",
        r"\.(?=compressor|indexer)": ".attn.",
        r"^drafter\.blocks": "mtp",
        r"^drafter\.head": f"mtp.{len(model.config.draft_layers) - 1}",
        r"^drafter": "mtp.0",
    }
    for path, variable in nnx.iter_graph(model):
        if not (isinstance(variable, nnx.Variable) and is_stored(path, variable)):
            continue
        name = ".".join(map(str, path))
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        array, weight_spec = variable.get_value(), variable.weight_spec
        *shape, last = array.shape
        shape.append(last * array.dtype.itemsize // ITEM_SIZES[weight_spec.stored])
        names = [name]
        if weight_spec.axes[0] == "experts":
            names = [name.replace(".experts.", f".experts.{e}.") for e in range(shape.pop(0))]
        yield Weight(variable, names, TensorSpec(weight_spec.stored, tuple(shape)))


def is_stored(path: tuple[Any, ...], variable: nnx.Variable[Any]) -> bool:
    return "lora" not in path and hasattr(variable, "weight_spec")


def tensor_specs(model: Transformer) -> dict[str, TensorSpec]:
    return {name: weight.spec for weight in weights_of(model) for name in weight.names}


def check_names(expected: Collection[str], tensors: Collection[str]) -> None:
    """The tensors of a part that is not being loaded are neither required nor refused."""
    unloaded = [part for part in _OPTIONAL_PARTS if not any(map(part.fullmatch, expected))]
    if missing := [name for name in expected if name not in tensors]:
        raise FlashjaxError(f"the checkpoint is missing the tensor {_some(missing)}; {_FIX}")
    others = (name for name in tensors if name not in expected)
    if extra := [name for name in others if not any(part.fullmatch(name) for part in unloaded)]:
        raise FlashjaxError(f"the checkpoint has the unexpected tensor {_some(extra)}; {_FIX}")


def check_tensors(expected: Mapping[str, TensorSpec], tensors: Mapping[str, AnyTensor]) -> None:
    check_names(expected, tensors)
    for name, spec in expected.items():
        if (found := tensors[name].spec) != spec:
            what = "shape" if found.dtype == spec.dtype else "type"
            raise FlashjaxError(
                f"the tensor {name} has the wrong {what}: it is {found}, "
                f"but config.json calls for {spec}; {_FIX}"
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
