"""Giving a running engine a module's weights, in the shapes that it has compiled for."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from flashjax.checkpoint.weights import EngramTable, placed
from flashjax.engine.loader import assets_of
from flashjax.engine.served_adapter import fitted, warn_of_other_settings
from flashjax.errors import FlashjaxError
from flashjax.model import adapters
from flashjax.model.layers import Linear, Quantized
from flashjax.model.moe import ExpertsInFiles
from flashjax.model.repack import Repacked, repack
from flashjax.model.transformer import Transformer
from pallas_kernels.aligned import aligned
from pallas_kernels.moe.types import MappedExperts

type Path = tuple[Any, ...]

_PARTS = "weight", "scale"
_FIX = "make the LLM from this module"


class WeightUpdater:
    """Makes the engine's next model, and changes nothing that the engine is using.

    Packed weights are shared with the module. Floats are copied, so a trainer may donate its own.
    """

    def __init__(self, model: Transformer) -> None:
        self.model = model
        # What the engine holds at each path, and then the module's arrays that it was made from.
        self._origins: dict[Path, list[weakref.ref[Any]]] = {}

    def updated(self, module: Transformer) -> Transformer:
        self._check(module)
        model, nodes = self.model.share_weights(self.model.execution), dict(nnx.iter_graph(module))
        ranks = {name: len(own.a) for name, own in adapters.adapters_of(model).items()}
        new_adapters = fitted(model, adapters.adapters_of(module), ranks)
        left = {path: array for path, array in _arrays_of(module).items() if _has(model, path)}

        def take(*path: Any) -> Any:
            if path not in left:
                raise FlashjaxError(f"the module lacks {_name(path)}, which this LLM has; {_FIX}")
            return left.pop(path)

        for path, node in list(nnx.iter_graph(model)):
            if isinstance(node, Linear) and type(node) is not type(nodes.get(path)):
                raise FlashjaxError(f"the module's {_name(path)} is of another class; {_FIX}")
            if isinstance(node, Linear) and isinstance(node.weight, Repacked):
                given = [take(*path, part) for part in _PARTS if (*path, part) in left]
                self._repack(path, node, nodes[path], given)
            elif isinstance(node, ExpertsInFiles):
                stacks = [take(*path, w, part) for w in ("w1", "w3", "w2") for part in _PARTS]
                make = functools.partial(_with_stacks, node.weights, stacks)
                node.weights = self._made(path, node.weights, stacks, make)
            elif _is_weight(path, node) and not isinstance(node, Repacked):
                self._replace(path, node, take(*path))
        if host := model.engram_host:
            tables = {}
            for layer, table in host.tables.items():
                parts = [take(*_table_path(layer), part) for part in _PARTS]
                on_host = functools.partial(_host_table, parts)
                tables[layer] = self._made(_table_path(layer), table, parts, on_host)
            model.engram_host = dataclasses.replace(host, tables=tables)
        if left:
            raise FlashjaxError(
                f"this LLM has no {_name(min(left, key=str))}, as the module does; {_FIX}"
            )
        adapters.set_adapters(model, new_adapters)
        return model

    def _check(self, module: Transformer) -> None:
        assets_of(module)
        if module.config != self.model.config:
            raise FlashjaxError(f"the module's config is not that of this LLM's model; {_FIX}")
        if self.model.expert_host:
            raise FlashjaxError(
                "this LLM's experts are on the host, where they cannot be updated; save the "
                "adapter, and make an LLM with lora set to its folder"
            )
        warn_of_other_settings(module.execution, self.model.execution)

    def _made(self, path: Path, held: Any, sources: Sequence[Any], make: Callable[[], Any]) -> Any:
        """`held`, if it was made from these very arrays."""
        known, now = [each() for each in self._origins.get(path, ())], [held, *sources]
        if list(map(id, known)) != list(map(id, now)):
            held = make()
            self._origins[path] = [weakref.ref(each) for each in (held, *sources)]
        return held

    def _replace(self, path: Path, variable: nnx.Variable[Any], array: Any) -> None:
        held, mesh = variable.get_value(), self.model.execution.mesh

        def make() -> Any:
            rows = _in_memory(array)
            is_table = path[2:4] == ("engram", "embed")  # Each mesh pads it in its own way.
            _require_like(path, rows, held.dtype, held.shape, from_axis=is_table)
            copy = not isinstance(variable, Quantized)
            return placed(mesh, rows, mesh.spec_of(variable), held.shape, copy)

        if array is not held:
            variable.set_value(self._made(path, held, [array], make))

    def _repack(self, path: Path, linear: Linear, given: Linear, arrays: Sequence[Any]) -> None:
        def make() -> Any:
            dtype = np.dtype("bfloat16" if linear.format == "bfloat16" else "uint8")
            _require_like((*path, "weight"), arrays[0], dtype, linear.weight.get_value().shape)
            own, mesh = nnx.clone(given), self.model.execution.mesh
            for variable in (getattr(own, part) for part in _PARTS[: len(arrays)]):
                variable.set_value(mesh.place(variable.get_value(), mesh.spec_of(variable)))
            repack(own, self.model.execution)
            linear.weight, linear.scale = own.weight, own.scale
            return linear.weight.get_value()

        self._made(path, linear.weight.get_value(), arrays, make)


def _is_weight(path: Path, node: Any) -> bool:
    return isinstance(node, nnx.Variable) and "lora" not in path


def _arrays_of(module: Transformer) -> dict[Path, Any]:
    """With the Engram tables, wherever they are."""
    arrays = {p: node.get_value() for p, node in nnx.iter_graph(module) if _is_weight(p, node)}
    for layer, table in module.engram_host.tables.items() if module.engram_host else ():
        assert isinstance(table, EngramTable)
        path = _table_path(layer)
        arrays |= {(*path, "weight"): table.data, (*path, "scale"): table.scale}
    return arrays


def _has(model: Transformer, path: Path) -> bool:
    """An engine may leave out the drafter and the vision tower."""
    return getattr(model, path[0], True) is not None


def _table_path(layer: int) -> Path:
    return "layers", layer, "engram", "embed"


def _name(path: Path) -> str:
    return ".".join(map(str, path))


def _require_like(
    path: Path, array: Any, dtype: Any, shape: tuple[int, ...], from_axis: int = 0
) -> None:
    if (array.dtype, array.shape[from_axis:]) != (dtype, shape[from_axis:]):
        or_pack = ", or call its quantize() first" if array.dtype == np.float32 != dtype else ""
        raise FlashjaxError(
            f"the module's {_name(path)} is {array.dtype} {list(array.shape)}, but this LLM was "
            f"compiled for {dtype} {list(shape)}; {_FIX}{or_pack}"
        )


def _in_memory(rows: Any) -> Any:
    return rows if hasattr(rows, "dtype") else rows[np.arange(len(rows))]


def _host_table(parts: Sequence[Any]) -> EngramTable:
    return EngramTable(*(np.asarray(own) if isinstance(own, jax.Array) else own for own in parts))


def _with_stacks(mapped: MappedExperts, stacks: Sequence[Any]) -> MappedExperts:
    """Experts that are read from files stay there if they are equal, and are otherwise copied."""
    files, places = np.asarray(mapped.files), np.asarray(mapped.places, np.int64)
    starts = (places[..., 0] * files.shape[1] + places[..., 1]).reshape(len(places), -1).T
    by_expert = (np.asarray(stack).reshape(len(places), -1).view(np.uint8) for stack in stacks)
    pieces = [
        (slice(start, start + len(own)), own)
        for first, stack in zip(starts, by_expert, strict=True)
        for start, own in zip(first, stack, strict=True)
    ]
    if all(np.array_equal(files.reshape(-1)[place], own) for place, own in pieces):
        return mapped
    files = aligned(np.zeros, files.shape)  # Only the pages that are written take memory.
    for place, own in pieces:
        files.reshape(-1)[place] = own
    return dataclasses.replace(mapped, files=jax.device_put(files, may_alias=True))
