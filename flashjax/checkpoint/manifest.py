"""The tensors that a model's weights are stored as, and checking a checkpoint against them."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from flashjax.checkpoint.shards import ITEM_SIZES, Tensor, TensorSpec
from flashjax.errors import FlashjaxError

# The vision tower, its routing bias and the drafter, which text generation does not read.
_NOT_TEXT = re.compile(r"(vision|aligner|mtp)\..+|image_(start|end|newline)|.+\.gate\.bias_vl")
_CURE = "use the config.json and the shards of one and the same checkpoint"


class Weight(NamedTuple):
    """A variable of the model. Its bytes are those of the named tensors, end to end."""

    variable: nnx.Variable[Any]
    names: list[str]  # One, or one for each expert of a stack.
    spec: TensorSpec  # Of each of them.

    @property
    def size(self) -> int:
        return len(self.names) * self.spec.size


def weights_of(model: nnx.Module) -> Iterator[Weight]:
    for path, variable in nnx.iter_graph(model):
        if not isinstance(variable, nnx.Variable):
            continue
        name = re.sub(r"(hc_attn|hc_ffn)\.", r"\1_", ".".join(map(str, path)))
        name = re.sub(r"\.(?=compressor|indexer)", ".attn.", name)
        array, declaration = variable.get_value(), variable.declaration
        *shape, last = array.shape
        shape.append(last * array.dtype.itemsize // ITEM_SIZES[declaration.stored])
        names = [name]
        if declaration.axes[0] == "experts":
            names = [name.replace(".experts.", f".experts.{e}.") for e in range(shape.pop(0))]
        yield Weight(variable, names, TensorSpec(declaration.stored, tuple(shape)))


def tensor_specs(model: nnx.Module) -> dict[str, TensorSpec]:
    return {name: weight.spec for weight in weights_of(model) for name in weight.names}


def check_names(expected: Collection[str], tensors: Collection[str]) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise FlashjaxError(f"the checkpoint is missing the tensor {_some(missing)}; {_CURE}")
    if extra := [
        name for name in tensors if name not in expected and not _NOT_TEXT.fullmatch(name)
    ]:
        raise FlashjaxError(f"the checkpoint has the unexpected tensor {_some(extra)}; {_CURE}")


def check_tensors(expected: Mapping[str, TensorSpec], tensors: Mapping[str, Tensor]) -> None:
    check_names(expected, tensors)
    for name, spec in expected.items():
        if (found := tensors[name].spec) != spec:
            what = "shape" if found.dtype == spec.dtype else "type"
            raise FlashjaxError(
                f"the tensor {name} has the wrong {what}: it is {found}, "
                f"but config.json calls for {spec}; {_CURE}"
            )


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
