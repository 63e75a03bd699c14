"""Writing a module out again in DeepSeek's format."""

import os
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from flashjax.checkpoint.manifest import tensor_specs, weights_of
from flashjax.checkpoint.safetensors_format import TensorSpec
from flashjax.checkpoint.weights import EngramTable
from flashjax.checkpoint.writer import write_checkpoint
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer

_TABLE_ROWS = 2**18  # Written at a time.


def save_module(module: Transformer, folder: str | os.PathLike[str]) -> None:
    assert module.assets is not None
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

    def pieces(name: str, _: TensorSpec) -> Iterator[np.ndarray]:
        if (rows := tables.get(name)) is not None:
            for start in range(0, len(rows), _TABLE_ROWS):
                yield rows[np.arange(start, min(start + _TABLE_ROWS, len(rows)))]
            return
        weight, index = places[name]
        array = weight.variable.get_value()
        yield np.ascontiguousarray(array[index] if weight.is_stack else array).reshape(-1)

    specs = tensor_specs(Transformer(module.config))
    write_checkpoint(Path(folder).expanduser(), specs, pieces, module.assets.files)
