"""Opening a checkpoint. Every check comes before the first weight is read."""

import os
from typing import cast

from flax import nnx

from flashjax import device
from flashjax.checkpoint.config_file import read_config
from flashjax.checkpoint.manifest import check_names, check_tensors, tensor_specs, weights_of
from flashjax.checkpoint.shards import read_headers, read_index, shard_names
from flashjax.checkpoint.source import CONFIG, INDEX, TOKENIZER, Source
from flashjax.checkpoint.weights import EngramPlace, read_weights
from flashjax.errors import FlashjaxError, require
from flashjax.inputs.engram import NgramHasher
from flashjax.inputs.tokenizer import read_tokenizer
from flashjax.model.transformer import EngramHost, Numerics, Origin, Transformer
from flashjax.options import Options
from flashjax.report import size_text

_AUTO_SHARE = 0.8  # Of the memory that is left, the most that `auto` gives to the Engram tables.
_FLOAT32_SIZES = {"F32": 1, "BF16": 2, "F8_E4M3": 4, "I8": 8, "F8_E8M0": 0}


def _adapt(model: Transformer, options: Options) -> None:
    """Set how the model computes, and drop the parts that will not be used."""
    backend = device.start_jax(options)
    dtype: str = options.dtype
    if dtype == "auto":
        dtype = "float32" if backend.on_cpu else "bfloat16"
    model.numerics = Numerics(dtype, options.kv_cache_dtype == "packed", backend)
    if model.config.draft_layers and not options.wants_drafter:
        del model.drafter
    if model.config.vision and options.language_model_only:
        for part in "vision", "aligner", "image_start", "image_newline", "image_end":
            delattr(model, part)


def origin_of(module: Transformer) -> Origin:
    is_loaded = isinstance(module, Transformer) and module.origin is not None
    require(is_loaded, "the module", type(module).__name__, "one that flashjax.load returned")
    return cast(Origin, module.origin)


class Adopter:
    """Stands in for a `Loader` when the weights are a module's.

    It shares their arrays but not their variables, so later training does not reach the engine.
    """

    def __init__(self, module: Transformer, options: Options) -> None:
        origin, host = origin_of(module), module.engram_host
        require(options.engram == "auto", "engram", options.engram, "given to load, for a module")
        self.config, self.tokenizer = module.config, origin.tokenizer
        self.name, self.model = f"a module from {origin.name}", nnx.clone(module)
        _adapt(self.model, options)
        self.hasher = cast(NgramHasher, host.hasher) if host else None
        self.engram = "as loaded"
        self.free_after_loading = device.free_device_memory()

    def read(self) -> Transformer:
        return self.model


class Loader:
    """Made from the small files alone. `read` does the long work."""

    def __init__(
        self, model: str | os.PathLike[str], options: Options, dequantize: bool = False
    ) -> None:
        self.source = Source(model)
        self.config = config = read_config(self.source.folder / CONFIG)
        self.name, self.model = self.source.name, Transformer(config)
        _adapt(self.model, options)
        self._dequantize = dequantize
        self.engram, self.free_after_loading = self._place_weights(options)

        self.tokenizer = read_tokenizer(self.source.folder / TOKENIZER)
        if (size := self.tokenizer.get_vocab_size()) > config.vocab_size:
            raise FlashjaxError(
                f"the tokenizer has {size} tokens, but the model and its Engram classes cover "
                f"{config.vocab_size}; use the tokenizer.json that came with these weights"
            )
        self.hasher = NgramHasher.of(config, self.tokenizer) if config.engram_layer_ids else None

    def read(self) -> Transformer:
        names = shard_names(self.source.folder)
        expected = tensor_specs(self.model)
        if self.source.on_hub and (self.source.folder / INDEX).exists():
            check_names(expected, read_index(self.source.folder))
        self.source.fetch(names)
        tensors = read_headers(self.source.folder, names)
        check_tensors(expected, tensors)
        tables = read_weights(self.model, tensors, self.engram)
        if self.hasher:
            self.model.engram_host = EngramHost(self.hasher, dict(tables))
        self.model.origin = Origin(self.source.name, self.tokenizer, self.source.small_files())
        if self._dequantize:
            self.model.dequantize()
        return self.model

    def _place_weights(self, options: Options) -> tuple[EngramPlace, int]:
        """Where the Engram tables go, and how much device memory that leaves."""
        tables = others = 0
        for weight in weights_of(self.model):
            size = weight.size * (_FLOAT32_SIZES[weight.spec.dtype] if self._dequantize else 1)
            if weight.variable.declaration.axes[0] == "engram_rows":
                tables += size
            else:
                others += size
        on_cpu, free = self.model.numerics.backend.on_cpu, device.free_device_memory()
        if others > free:
            cure = "use a machine with more memory" if on_cpu else "use a GPU with more memory"
            raise FlashjaxError(
                f"the weights that must be resident take {size_text(others)}, but "
                f"{size_text(free)} of {'host' if on_cpu else 'GPU'} memory is free; {cure}"
                + (", or load without dequantize" if self._dequantize else "")
            )
        room: dict[EngramPlace, float] = {
            "device": free - others,
            "host": free - others if on_cpu else device.free_host_memory(),
            "disk": float("inf"),
        }
        if options.engram == "auto":
            place = next(place for place in room if tables <= room[place] * _AUTO_SHARE)
        elif tables > room[place := options.engram]:
            raise FlashjaxError(
                f"the Engram tables take {size_text(tables)}, but {size_text(room[place])} of "
                f'{place} memory is left for them; set engram to "disk" or "auto"'
            )
        resident = place == "device" or (place == "host" and on_cpu)
        return place, free - others - (tables if resident else 0)
