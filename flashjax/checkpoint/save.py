"""Writing a module out again in DeepSeek's format."""

import os
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from flashjax.checkpoint.manifest import is_stored, tensor_specs, weights_of
from flashjax.checkpoint.safetensors_format import TensorSpec
from flashjax.checkpoint.weights import EngramTable
from flashjax.checkpoint.writer import write_checkpoint
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer

_TABLE_ROWS = 2**18  # Written at a time.
_UNDO = "change a weight by setting its value, and save what you add with Orbax"


def save_module(module: Transformer, folder: str | os.PathLike[str]) -> None:
    assert module.assets is not None
    _require_nothing_added(module)
    for path, weight in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        # Quantizing would turn it into an ordinary number.
        if not jnp.isfinite(weight[...]).all():
            raise FlashjaxError(
                f"the weight {'.'.join(map(str, path))} holds NaN or infinity; "
                "save the module as it was before training diverged"
            )
    packed = nnx.clone(module)
    packed.quantize()
    places = {name: (w, i) for w in weights_of(packed) for i, name in enumerate(w.names)}
    tables: dict[str, np.ndarray] = {}
    for layer, table in module.engram_host.tables.items() if module.engram_host else ():
        assert isinstance(table, EngramTable)
        name = f"layers.{layer}.engram.embed"
        tables |= {f"{name}.weight": table.data, f"{name}.scale": table.scale}

    def pieces(name: str, spec: TensorSpec) -> Iterator[np.ndarray]:
        if (rows := tables.get(name)) is not None:
            for start in range(0, len(rows), _TABLE_ROWS):
                yield rows[np.arange(start, min(start + _TABLE_ROWS, len(rows)))]
            return
        weight, index = places[name]
        array = weight.variable.get_value()
        own = np.asarray(array[index] if weight.is_stack else array)
        yield np.ascontiguousarray(own[: spec.shape[0]]).reshape(-1)  # A mesh pads a table.

    specs = tensor_specs(Transformer(module.config))
    if odd := min(specs.keys() ^ {*places, *tables}, default=None):
        has = "lacks" if odd in specs else "has"
        raise FlashjaxError(f"the module {has} {odd}, unlike its config; {_UNDO}")
    write_checkpoint(Path(folder).expanduser(), specs, pieces, module.assets.files)


def _require_nothing_added(module: Transformer) -> None:
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and not is_stored(path, node):
            fix = "write an adapter with save_lora" if "lora" in path else _UNDO
            name = ".".join(map(str, path))
            raise FlashjaxError(f"DeepSeek's format has no place for the module's {name}; {fix}")
