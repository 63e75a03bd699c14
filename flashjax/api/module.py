"""The model as a Flax module: loading it, giving it an adapter, and saving either."""

import os
from typing import Any

from flax import nnx

from flashjax.checkpoint.peft_format import SavedAdapter, save_adapter
from flashjax.checkpoint.save import save_module
from flashjax.engine.loader import Loader, assets_of
from flashjax.errors import require, require_known
from flashjax.model.adapters import DEFAULT_TARGETS, Targets, add_adapters, set_adapters
from flashjax.model.transformer import Transformer
from flashjax.options import DEMO, Options

type Model = str | os.PathLike[str]

LAYOUT_OPTIONS = "tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"
_OPTIONS = (
    *("device", "revision", "download_dir", "dtype", "activations", "kv_cache_dtype", "kernels"),
    "engram",
)


def load(model: Model = DEMO, dequantize: bool = False, **options: Any) -> Transformer:
    """The model as a plain Flax module: `module(token_ids)` gives logits, with no engine.

    The weights stay packed, and gradients pass through them. `dequantize` makes each a float32
    parameter, with a gradient of its own. The options are `device`, `revision`, `download_dir`,
    `dtype`, `activations`, `kernels`, `engram`, `kv_cache_dtype`, `tensor_parallel_size`,
    `data_parallel_size` and `enable_expert_parallel`. The module has no KV cache, and quantizes
    keys and values only if `kv_cache_dtype` is "packed".
    """
    require_known("option of load", options, _OPTIONS + LAYOUT_OPTIONS)
    settings = Options.from_keywords({"kv_cache_dtype": "float32", **options})
    return Loader.from_checkpoint(model, settings, dequantize, for_engine=False).read()


def save(module: Transformer, folder: str | os.PathLike[str]) -> None:
    """Write a module from `load` to a new or empty folder, in DeepSeek's format.

    Float weights are quantized again, so a change too small for MXFP4 or FP8 is lost.
    """
    assets_of(module)
    require(isinstance(folder, str | os.PathLike) and folder, "folder", folder, "a path")
    save_module(module, folder)


def add_lora(
    module: Transformer,
    rank: int = 16,
    alpha: float = 32,
    targets: Targets | None = None,
    rngs: nnx.Rngs | None = None,
) -> None:
    """Give a module `nnx.LoRAParam`s, in place. They change nothing until they are trained.

    `targets` lists the ends of layers' names, or is a regex for whole names. By default they are
    the attention projections and the shared expert.
    """
    assets_of(module)
    targets, rngs = (
        DEFAULT_TARGETS if targets is None else targets,
        nnx.Rngs(0) if rngs is None else rngs,
    )
    add_adapters(module, rank, alpha, targets, rngs)


def save_lora(module: Transformer, folder: str | os.PathLike[str]) -> None:
    """Write the module's adapter in PEFT's layout. It replaces one that is in the folder."""
    save_adapter(module, assets_of(module), folder)


def load_lora(module: Transformer, folder: str | os.PathLike[str]) -> None:
    """Give a module a saved adapter, in place of any that it has."""
    assets, saved = assets_of(module), SavedAdapter.read(folder)
    saved.check_shapes(module)
    saved.check_base(assets.name, assets.fingerprint)
    set_adapters(module, saved.adapters)
