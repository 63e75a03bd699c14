"""Loading a model. Every check comes before the first weight is read."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Self, cast

from tokenizers import Tokenizer

from flashjax.cache.offload.stores import writable_folder
from flashjax.checkpoint.config_file import read_config
from flashjax.checkpoint.experts import leave_experts_on_host, map_experts
from flashjax.checkpoint.fingerprint import checkpoint_fingerprint
from flashjax.checkpoint.manifest import check_tensors, tensor_specs
from flashjax.checkpoint.peft_format import base_fingerprint
from flashjax.checkpoint.source import CONFIG, TOKENIZER, Source, local_folder
from flashjax.checkpoint.tensors import is_converted
from flashjax.checkpoint.weights import read_weights, spread_weights
from flashjax.config import ModelConfig
from flashjax.engine.served_adapter import (
    NO_ADAPTER,
    AdapterSummary,
    ServedAdapter,
    warn_of_other_settings,
)
from flashjax.errors import FlashjaxError, require
from flashjax.inputs.engram import NgramHasher
from flashjax.inputs.tokenizer import read_tokenizer
from flashjax.kernel_check.startup import with_checked_kernels
from flashjax.model.adapters import set_adapters
from flashjax.model.repack import repack_weights, repacked_bytes, to_repack
from flashjax.model.transformer import CheckpointAssets, EngramHost, ExecutionConfig, Transformer
from flashjax.options import Options
from flashjax.planning.placement import check_layout
from flashjax.planning.weight_placement import (
    ExpertPlacement,
    Memory,
    place_engram,
    place_experts,
    why_not_on_host,
)
from flashjax.runtime import device
from flashjax.utils.log import logger, size_text
from pallas_kernels.backend import Backend
from pallas_kernels.cpp.library import Unavailable
from sharding import multihost

_NO_FINGERPRINT = (
    "a module's KV cache cannot leave the process, as no files vouch for its weights; "
    "save the module, and name that folder"
)


def execution_config(options: Options, backend: Backend) -> ExecutionConfig:
    """For one device. The mesh is made once the model is known to divide."""
    default = "float32" if backend.on_cpu else "bfloat16"
    dtype = default if options.dtype == "auto" else options.dtype
    return ExecutionConfig(dtype, options.kv_cache_dtype == "packed", backend)


def _give_mesh(model: Transformer, options: Options, for_engine: bool = True) -> None:
    check_layout(model, options.layout)
    if not options.node_rank:
        _check_offloading(options)
    model.execution = dataclasses.replace(model.execution, mesh=device.make_mesh(options))
    is_sized = options.num_pages or options.kv_cache_memory_bytes
    if for_engine and not (model.execution.backend.on_cpu or is_sized):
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


def _free_after_repacking(model: Transformer, options: Options) -> int:
    """On each device. The module keeps its own dense weights, so the repacked ones are a copy."""
    free = device.free_device_memory(model.execution.mesh)
    size = sum(map(repacked_bytes, to_repack(model))) // options.tensor_parallel_size
    if size and size > free:
        raise FlashjaxError(
            f"a repacked copy of the module's dense weights takes {size_text(size)}, but "
            f'{size_text(free)} of host memory is free; set activations to "full"'
        )
    return free - size


def _place_experts(
    model: Transformer, options: Options, free: Memory, in_place: bool, converted: bool
) -> ExpertPlacement:
    """If they go on the host, the model is given its kernels. `auto` says what it has chosen."""
    placement, obstacle = place_experts(model, options, free, in_place), None
    if placement.place == "device":
        if options.device_expert_share is not None or options.stream_experts_from is not None:
            logger.info("the experts fit on the device, so the options for the host have no effect")
        return placement
    try:
        backend = device.cpp_backend(options)
    except Unavailable as reason:
        obstacle = f"they need the C++ kernels, and {reason}; {device.BUILD_CPP}"
    if converted and placement.place == "disk":
        obstacle = "that needs DeepSeek's own files; name those, or `flashjax convert --to hf`"
    if obstacle := why_not_on_host(model, options) or obstacle:
        failure = f"the experts cannot be on the {placement.place}, as {obstacle}"
        if options.experts != "auto":
            raise FlashjaxError(failure)
        logger.warning("%s", failure)
        return ExpertPlacement("device")
    if placement.reason:
        logger.info("the routed experts stay on the %s, as %s", placement.place, placement.reason)
    model.execution = dataclasses.replace(model.execution, host_backend=backend)
    return placement


def assets_of(module: Transformer) -> CheckpointAssets:
    is_loaded = isinstance(module, Transformer) and module.assets is not None
    require(is_loaded, "the module", type(module).__name__, "one that flashjax.load returned")
    return cast(CheckpointAssets, module.assets)


@dataclasses.dataclass
class Loader:
    """A model that has passed every quick check. `read` does the long work, once."""

    name: str
    model: Transformer  # Abstract until it has been read, unless it came from a module.
    tokenizer: Tokenizer
    free_after_loading: int  # Bytes on each device.
    engram: str = "as loaded"  # Where its tables go.
    folder: Path | None = None
    fill: Callable[[int], None] | None = None  # What `read` has yet to do.
    experts: str = "device"
    adapter: AdapterSummary = NO_ADAPTER

    @classmethod
    def from_module(cls, module: Transformer, options: Options) -> Self:
        assets = assets_of(module)
        require(options.engram == "auto", "engram", options.engram, "given to load, for a module")
        holds = options.experts in ("auto", "device")
        require(holds, "experts", options.experts, "auto for a module, which holds its own")
        if options.kv_offloading_dir is not None:
            raise FlashjaxError(_NO_FINGERPRINT)
        if module.head.is_overridden or module.head.adapter:
            raise FlashjaxError(
                "an engine multiplies by head.weight itself, so it would ignore the head's own "
                "__call__; change that weight, or call the module"
            )
        execution = execution_config(options, device.start_jax(options))
        model = module.share_weights(
            execution, options.wants_drafter, not options.language_model_only
        )
        _give_mesh(model, options)
        adapter = ServedAdapter.of(model, options)
        if adapter.saved:
            adapter.saved.check_base(assets.name, assets.fingerprint)
        elif adapter.adapters:  # It is being trained.
            warn_of_other_settings(module.execution, execution)
        spread_weights(model)
        set_adapters(model, adapter.adapters)
        free = _free_after_repacking(model, options)

        def fill(engine_bytes: int) -> None:
            _check_device(model, options, engine_bytes)
            repack_weights(model)

        return cls(
            f"a module from {assets.name}",
            model,
            assets.tokenizer,
            free,
            fill=fill,
            adapter=adapter.summary,
        )

    @classmethod
    def from_checkpoint(
        cls,
        name: str | os.PathLike[str],
        options: Options,
        dequantize: bool = False,
        for_engine: bool = True,
        keeps_counts: bool = True,
    ) -> Self:
        """From the small files alone.

        A module for a user holds its experts as arrays, which can be changed and saved. An engine
        on a CPU reads them in place, and so does the host of a device that they do not fit. With
        `keeps_counts`, the use of such experts is carried over from one start to the next.
        """
        local_folder(name)  # A mistyped name need not wait for JAX, or for the other hosts.
        backend = device.start_jax(options)
        source = Source(name, options.revision, options.download_dir)
        config = read_config(source.folder / CONFIG)
        _compare_with_other_hosts(source.commit, config, options)
        execution = execution_config(options, backend)
        model = Transformer(
            config, execution, options.wants_drafter, not options.language_model_only
        )
        _give_mesh(model, options, for_engine)
        mesh, adapter = model.execution.mesh, ServedAdapter.of(model, options)
        host, converted = device.free_host_memory(), is_converted(source.folder)
        host = multihost.min_over_hosts(host) if mesh.devices else host
        free, experts = (
            Memory(device.free_device_memory(mesh) - adapter.size, host),
            ExpertPlacement("device"),
        )
        in_place = for_engine and backend.kernels == "cpp" and mesh.size == 1 and not converted
        if for_engine:
            experts = _place_experts(model, options, free, in_place, converted)
        engram, left = place_engram(model, options, free, experts.place, in_place, dequantize)

        tokenizer = read_tokenizer(source.folder / TOKENIZER)
        if (size := tokenizer.get_vocab_size()) > config.vocab_size:
            raise FlashjaxError(
                f"the tokenizer has {size} tokens, but the model and its Engram classes cover "
                f"{config.vocab_size}; use the tokenizer.json that came with these weights"
            )
        hasher = NgramHasher.of(config, tokenizer) if config.engram_layer_ids else None

        def fill(engine_bytes: int) -> None:
            if not dequantize:  # Float weights use no kernels.
                _check_device(model, options, free.device - left + engine_bytes)
            tensors = source.tensors(expected := tensor_specs(model))
            check_tensors(expected, tensors)
            fingerprint = ""
            if adapter.saved or not for_engine:
                fingerprint = base_fingerprint(config.num_hidden_layers, tensors)
            if adapter.saved:
                adapter.saved.check_base(source.name, fingerprint)
            bring_in = None
            if experts.place != "device":
                bring_in = leave_experts_on_host(model, tensors, experts.cached_share, keeps_counts)
            elif in_place:
                map_experts(model, tensors)
            tables = read_weights(model, tensors, engram)
            model.engram_host = EngramHost(hasher, dict(tables)) if hasher else None
            model.assets = CheckpointAssets(
                source.name, tokenizer, source.small_files(), fingerprint
            )
            set_adapters(model, adapter.adapters)
            if dequantize:
                model.dequantize()
            elif for_engine:
                repack_weights(model)
            if bring_in:
                bring_in()

        return cls(
            source.name,
            model,
            tokenizer,
            left,
            engram,
            source.folder,
            fill,
            experts.place,
            adapter.summary,
        )

    def read(self, engine_bytes: int = 0) -> Transformer:
        """`engine_bytes` is what each device will need beside the weights."""
        if self.fill:
            self.fill(engine_bytes)
            self.fill = None
        return self.model

    def kv_fingerprint(self, options: Options, block_size: int) -> Callable[[], bytes]:
        """Hashes, when first called, all that engines must share to use each other's KV cache.

        Offloaded files are named after it, so the settings' spelling is part of their format.
        """
        folder, is_bounded = self.folder, options.decoder_replay == "bounded"
        dtype = self.model.execution.dtype
        settings = f"{options.kv_cache_dtype} {dtype} {block_size} {is_bounded}"
        settings += self.adapter.digest

        def fingerprint() -> bytes:
            if folder is None:
                raise FlashjaxError(_NO_FINGERPRINT)
            return hashlib.sha256(checkpoint_fingerprint(folder) + settings.encode()).digest()

        return functools.cache(fingerprint)
