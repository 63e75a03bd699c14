"""Routed experts that are not loaded as stacks: a CPU's own, and those left to a device's host."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import UInt8

from flashjax.checkpoint.manifest import weights_of
from flashjax.checkpoint.mapped_files import MappedFiles
from flashjax.checkpoint.reading import read_end_to_end
from flashjax.checkpoint.safetensors_format import Tensor
from flashjax.checkpoint.tensors import AnyTensor, read_piece
from flashjax.model.moe import ExpertsInFiles, ExpertsOnHost, RoutedExperts
from flashjax.model.transformer import ExpertHost, Transformer
from flashjax.runtime.device import cpu_quota
from flashjax.utils.log import logger, progress, size_text
from pallas_kernels.moe.host import HostExperts, HostLayer
from pallas_kernels.moe.types import MappedExperts

_PARTS = 6  # Of an expert: the data and the scales of gate, up and down.
_SAMPLE = 2**12  # Bytes. Files of counts are named after the hash, so this is part of their format.
_MOST_MISPLACED = 0.25  # A huge page that two nodes' rows share is wrong for one of them.


def map_experts(model: Transformer, tensors: Mapping[str, AnyTensor], touch: bool = True) -> None:
    """Have a CPU device read its experts in place. `touch` brings them into memory now."""
    by_layer = cast(dict[int, list[Tensor]], _expert_tensors(model, tensors))
    files = MappedFiles(stored := _flat(by_layer.values()))
    for layer, moe in model.moe_layers().items():
        table = jax.device_put(files.places(by_layer[layer]).reshape(-1, 3, 2, 2))
        mapped = MappedExperts(files.array, table, model.config.moe_intermediate_size)
        moe.experts = ExpertsInFiles(mapped, moe.experts.limit)
    if touch:
        _touch(files, stored)


def leave_experts_on_host(
    model: Transformer, tensors: Mapping[str, AnyTensor], cached_share: float, keeps_counts: bool
) -> Callable[[], None]:
    """Take the experts out of the model. `cached_share` is how much of them memory can hold.

    The result brings them into memory, if they fit. Call it last, or other reads would evict them.
    """
    by_layer, on_disk = _expert_tensors(model, tensors), cached_share < 1
    stored: list[Any] = _flat(by_layer.values())
    memory: MappedFiles | UInt8[np.ndarray, " bytes"]
    if isinstance(stored[0], Tensor):
        memory = MappedFiles(stored)
        addresses = memory.addresses(stored)
    else:  # A converted checkpoint's files cannot be mapped.
        memory = read_end_to_end(stored)
        sizes = [0, *(tensor.spec.size for tensor in stored[:-1])]
        addresses = np.uint64(memory.ctypes.data) + np.cumsum(sizes, dtype=np.uint64)

    layers = {}
    for layer, moe in model.moe_layers().items():
        own, addresses = np.split(addresses, [len(by_layer[layer])])
        config = moe.gate.config
        shape = config.num_experts_per_tok, config.hidden_size, config.moe_intermediate_size
        layers[layer] = HostLayer(own.reshape(-1, _PARTS), *shape, config.swiglu_limit)
        moe.experts = ExpertsOnHost()
    assert model.execution.host_backend is not None
    experts = HostExperts(layers, memory, model.execution.host_backend, on_disk, cpu_quota())
    fingerprint = _router_fingerprint(model, tensors) if keeps_counts else None
    model.expert_host = ExpertHost(experts, cached_share, fingerprint)

    def bring_in() -> None:
        if experts.num_nodes > 1 and not on_disk:
            _spread_over_nodes(experts, {key: _size(own) for key, own in by_layer.items()})
        elif isinstance(memory, MappedFiles) and not on_disk:
            _touch(memory, stored)

    return bring_in


def _expert_tensors(
    model: Transformer, tensors: Mapping[str, AnyTensor]
) -> dict[int, list[AnyTensor]]:
    """For each layer, the parts of one expert after another."""
    stacks = {id(weight.variable): weight.names for weight in weights_of(model) if weight.is_stack}
    by_layer = {}
    for layer, moe in model.moe_layers().items():
        experts = cast(RoutedExperts, moe.experts)
        matrices = experts.w1, experts.w3, experts.w2
        parts = [stacks[id(v)] for matrix in matrices for v in (matrix.weight, matrix.scale)]
        by_layer[layer] = [tensors[name] for name in _flat(zip(*parts, strict=True))]
    return by_layer


def _touch(files: MappedFiles, stored: Sequence[Tensor]) -> None:
    with progress("Mapping", _size(stored), in_bytes=True) as advance:
        for tensor in sorted(stored, key=lambda tensor: (tensor.path, tensor.start)):
            files.touch(tensor)
            advance(tensor.spec.size)


def _spread_over_nodes(experts: HostExperts, sizes: Mapping[int, int]) -> None:
    """It asks for no huge pages, as a node's rows of a matrix are hardly larger than one."""
    misplaced, total = 0, sum(sizes.values())
    with progress("Mapping", total, in_bytes=True) as advance:
        for layer, size in sizes.items():
            misplaced += experts.place(layer)
            advance(size)
    if misplaced > _MOST_MISPLACED * total:
        logger.warning(
            "%s of the experts could not be moved to the NUMA nodes that use them, which slows "
            "decoding; end other processes that map the files, or allow a container move_pages",
            size_text(misplaced),
        )


def _router_fingerprint(model: Transformer, tensors: Mapping[str, AnyTensor]) -> str:
    """Tells apart checkpoints whose routers choose differently, wherever their files lie."""
    digest = hashlib.sha256()
    for layer in range(model.config.num_hidden_layers):
        for part in "weight", "bias":
            digest.update(read_piece(tensors[f"layers.{layer}.ffn.gate.{part}"], 0, _SAMPLE).data)
    return digest.hexdigest()[:32]


def _flat[T](groups: Iterable[Iterable[T]]) -> list[T]:
    return [item for group in groups for item in group]


def _size(tensors: Iterable[AnyTensor]) -> int:
    return sum(tensor.spec.size for tensor in tensors)
