"""Opening a checkpoint. Every check comes before the first weight is read."""

import functools
import hashlib
import os
from collections.abc import Callable
from typing import cast

from flax import nnx

from flashjax.cache.offload.stores import writable_folder
from flashjax.checkpoint.config_file import read_config
from flashjax.checkpoint.fingerprint import checkpoint_fingerprint
from flashjax.checkpoint.manifest import check_tensors, tensor_specs, weights_of
from flashjax.checkpoint.source import CONFIG, TOKENIZER, Source, local_folder
from flashjax.checkpoint.tensors import is_converted
from flashjax.checkpoint.weights import EngramPlace, map_experts, read_weights, spread_weights
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError, require
from flashjax.inputs.engram import NgramHasher
from flashjax.inputs.tokenizer import read_tokenizer
from flashjax.kernel_check.startup import with_checked_kernels
from flashjax.model.transformer import CheckpointAssets, EngramHost, ExecutionConfig, Transformer
from flashjax.options import Options
from flashjax.planning.memory import TABLE_SHARE, tables_fit_on_device
from flashjax.planning.placement import check_layout, footprint
from flashjax.runtime import device
from flashjax.utils.log import size_text
from pallas_kernels.backend import Backend
from sharding import multihost

_NO_FINGERPRINT = (
    "a module's cache cannot leave the process, as no files vouch for its weights; "
    "save the module, and name that folder"
)


def _adapt(model: Transformer, options: Options, backend: Backend) -> None:
    """Set how the model computes, and drop the parts that will not be used."""
    dtype: str = options.dtype
    if dtype == "auto":
        dtype = "float32" if backend.on_cpu else "bfloat16"
    if model.config.draft_layers and not options.wants_drafter:
        del model.drafter
    if model.config.vision and options.language_model_only:
        for part in "vision", "aligner", "image_start", "image_newline", "image_end":
            delattr(model, part)
    check_layout(model, options.layout)
    if not options.node_rank:
        _check_offloading(options)
    mesh = device.make_mesh(options)
    model.execution = ExecutionConfig(dtype, options.kv_cache_dtype == "packed", backend, mesh)


def _require_sizable_cache(model: Transformer, options: Options) -> None:
    if not (model.execution.backend.on_cpu or options.num_pages):
        device.require_memory_limit(model.execution.mesh)


def _check_device(model: Transformer, options: Options, size: int) -> None:
    """The checks that take some time, so they come after the others."""
    if not model.execution.backend.on_cpu:
        device.require_gpu_memory(model.execution.mesh, size)
    model.execution = with_checked_kernels(model.config, model.execution, options)


def _compare_with_other_hosts(commit: str | None, config: ModelConfig, options: Options) -> None:
    if joined := device.hosts_of(options):
        commits, configs = zip(*joined.gather((commit, config)), strict=True)
        if len(named := sorted(set(filter(None, commits)))) > 1:
            raise FlashjaxError(
                f"the hosts have different commits of the model ({', '.join(named)}); "
                "give them all the same revision"
            )
        if len(set(configs)) > 1:
            raise FlashjaxError(f"the hosts' {CONFIG} differ; give them all the same checkpoint")


def _check_offloading(options: Options) -> None:
    if options.kv_offloading_dir is not None:
        writable_folder(options.kv_offloading_dir)
    if (size := options.kv_offloading_size * 2**30) and size > (free := device.free_host_memory()):
        raise FlashjaxError(
            f"kv_offloading_size is {options.kv_offloading_size:g} GiB, but "
            f"{free / 2**30:.1f} GiB of host memory is free; lower it"
        )


def assets_of(module: Transformer) -> CheckpointAssets:
    is_loaded = isinstance(module, Transformer) and module.assets is not None
    require(is_loaded, "the module", type(module).__name__, "one that flashjax.load returned")
    return cast(CheckpointAssets, module.assets)


class Adopter:
    """Stands in for a `Loader` when the weights are a module's.

    It shares their arrays but not their variables, so later training does not reach the engine.
    """

    def __init__(self, module: Transformer, options: Options) -> None:
        assets, host = assets_of(module), module.engram_host
        require(options.engram == "auto", "engram", options.engram, "given to load, for a module")
        if options.kv_offloading_dir is not None:
            raise FlashjaxError(_NO_FINGERPRINT)
        self.config, self.tokenizer = module.config, assets.tokenizer
        self.name, self.model = f"a module from {assets.name}", nnx.clone(module)
        self._options = options
        _adapt(self.model, options, device.start_jax(options))
        _require_sizable_cache(self.model, options)
        self.hasher = cast(NgramHasher, host.hasher) if host else None
        self.engram = "as loaded"
        spread_weights(self.model)
        self.free_after_loading = device.free_device_memory(self.model.execution.mesh)

    def read(self, engine_bytes: int = 0) -> Transformer:
        _check_device(self.model, self._options, engine_bytes)
        return self.model

    def fingerprint(self, options: Options, block_size: int) -> Callable[[], bytes]:
        def refuse() -> bytes:
            raise FlashjaxError(_NO_FINGERPRINT)

        return refuse


class Loader:
    """Made from the small files alone. `read` does the long work."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: Options,
        dequantize: bool = False,
        for_engine: bool = True,
    ) -> None:
        """A module for a user holds its experts as arrays, which can be changed and saved."""
        local_folder(model)  # A mistyped name need not wait for JAX, or for the other hosts.
        backend = device.start_jax(options)
        self.source, self._options = Source(model, options.revision), options
        self.config = config = read_config(self.source.folder / CONFIG)
        self.name, self.model = self.source.name, Transformer(config)
        _compare_with_other_hosts(self.source.commit, config, options)
        _adapt(self.model, options, backend)
        if for_engine:
            _require_sizable_cache(self.model, options)
        self._dequantize, execution = dequantize, self.model.execution
        in_place = for_engine and execution.backend.kernels == "cpp" and execution.mesh.size == 1
        self._in_place = in_place and not is_converted(self.source.folder)
        self._expert_bytes = sum(w.size for w in weights_of(self.model) if w.is_stack)
        free = device.free_device_memory(execution.mesh)
        self.engram, self.free_after_loading = self._place_weights(options, free)
        self._resident = free - self.free_after_loading

        self.tokenizer = read_tokenizer(self.source.folder / TOKENIZER)
        if (size := self.tokenizer.get_vocab_size()) > config.vocab_size:
            raise FlashjaxError(
                f"the tokenizer has {size} tokens, but the model and its Engram classes cover "
                f"{config.vocab_size}; use the tokenizer.json that came with these weights"
            )
        self.hasher = NgramHasher.of(config, self.tokenizer) if config.engram_layer_ids else None

    def read(self, engine_bytes: int = 0) -> Transformer:
        """`engine_bytes` is what each device will need beside the weights."""
        if not self._dequantize:  # Float weights use no kernels.
            _check_device(self.model, self._options, self._resident + engine_bytes)
        tensors = self.source.tensors(expected := tensor_specs(self.model))
        check_tensors(expected, tensors)
        if self._in_place:
            map_experts(
                self.model, tensors, self._expert_bytes < self.free_after_loading * TABLE_SHARE
            )
        tables = read_weights(self.model, tensors, self.engram)
        if self.hasher:
            self.model.engram_host = EngramHost(self.hasher, dict(tables))
        self.model.assets = CheckpointAssets(
            self.source.name, self.tokenizer, self.source.small_files()
        )
        if self._dequantize:
            self.model.dequantize()
        return self.model

    def fingerprint(self, options: Options, block_size: int) -> Callable[[], bytes]:
        """Hashes, when first called, all that two engines must share to use each other's state."""
        folder, is_bounded = self.source.folder, options.decoder_replay == "bounded"
        settings = (
            f"{options.kv_cache_dtype} {self.model.execution.dtype} {block_size} {is_bounded}"
        )
        return functools.cache(
            lambda: hashlib.sha256(checkpoint_fingerprint(folder) + settings.encode()).digest()
        )

    def _place_weights(self, options: Options, free: int) -> tuple[EngramPlace, int]:
        """Where the Engram tables go, and how much device memory that leaves."""
        mesh, on_cpu = self.model.execution.mesh, self.model.execution.backend.on_cpu
        others, shards, tables = footprint(self.model, mesh.parallel, self._dequantize)
        others -= self._expert_bytes if self._in_place else 0
        if others > free:
            fix = (
                "use a machine with more memory" if on_cpu else "use more GPUs: see `flashjax plan`"
            )
            if on_cpu and not self._in_place and others - self._expert_bytes <= free:
                fix += ", or an LLM with the cpp kernels, which reads DeepSeek's files in place"
            raise FlashjaxError(
                f"the weights that must be resident take {size_text(others)} a device, but "
                f"{size_text(free)} of {'host' if on_cpu else 'GPU'} memory is free; {fix}"
                + (", or load without dequantize" if self._dequantize else "")
            )
        sharing = mesh.size // options.nnodes if on_cpu else 0  # Devices that use host memory.
        host = (
            multihost.min_over_hosts(device.free_host_memory())
            if mesh.devices
            else device.free_host_memory()
        )
        needs: dict[EngramPlace, tuple[int, float]] = {
            "device": (shards, free - others),
            "host": (tables, (free - others) * sharing if on_cpu else host),
            "disk": (0, float("inf")),
        }
        place = options.engram
        if place == "auto" and self._in_place:
            place = "disk"
        elif place == "auto" and tables_fit_on_device(self.model, options, shards, free - others):
            place = "device"
        elif place == "auto":
            # On a CPU, the host's memory is the device's.
            place = "host" if not on_cpu and tables <= host * TABLE_SHARE else "disk"
        size, room = needs[place]
        if size > room:
            raise FlashjaxError(
                f"the Engram tables take {size_text(size)}, but {size_text(room)} of "
                f'{place} memory is left for them; set engram to "disk" or "auto"'
            )
        resident = {"device": shards, "host": tables // sharing if on_cpu else 0, "disk": 0}[place]
        return place, free - others - resident
