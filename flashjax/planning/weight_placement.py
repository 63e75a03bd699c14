"""Whether the routed experts and the Engram tables go on the device, on its host or on disk."""

import dataclasses
import math
from typing import NamedTuple

from flashjax.checkpoint.weights import Place
from flashjax.errors import FlashjaxError
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from flashjax.planning.experts import expert_bytes
from flashjax.planning.memory import TABLE_SHARE, least_engine_bytes, tables_fit_on_device
from flashjax.planning.placement import footprint
from flashjax.utils.log import size_text
from pallas_kernels.formats import BLOCK


class Memory(NamedTuple):
    """The free bytes before loading. A CPU's devices each have a share of the host's."""

    device: int
    host: int


class ExpertPlacement(NamedTuple):
    place: Place
    reason: str = ""  # Why `auto` passed over the places before this one.
    cached_share: float = 1  # Of the experts, that the host's memory can hold.


def why_not_on_host(model: Transformer, options: Options) -> str | None:
    if options.nnodes > 1:
        return "that is for one host, and nnodes is more"
    if model.config.moe_intermediate_size % (BLOCK * options.tensor_parallel_size):
        return f"their width does not split {options.tensor_parallel_size} ways in whole blocks"
    return None


def place_experts(
    model: Transformer, options: Options, free: Memory, in_place: bool = False
) -> ExpertPlacement:
    """`in_place` is whether the device is a CPU that can read them from the files itself."""
    on_cpu, experts = model.execution.backend.on_cpu, expert_bytes(model)
    weights = footprint(model, options.layout)
    left = free.device - weights.without_experts
    host = (left * options.layout.size if on_cpu else free.host) - _offloaded_bytes(options)
    host = max(host - (weights.tables if options.engram == "host" else 0), 0)
    too_large = f"they take {size_text(experts)}, and {size_text(host)} of host memory is left"
    on_disk = ExpertPlacement("disk", too_large, min(host / experts, 1) * TABLE_SHARE)
    if options.experts == "disk":
        return on_disk._replace(reason="")
    if options.experts != "auto":
        if experts > host and (in_place or options.experts == "host"):
            fix = 'set it to "disk" or "auto"'
            raise FlashjaxError(f"experts is {options.experts}, but {too_large}; {fix}")
        return ExpertPlacement(options.experts)

    # Limits that are set too high get their own error, and not a far slower engine.
    defaults = dataclasses.replace(options, max_num_seqs=None, max_num_batched_tokens=None)
    room = left - min(least_engine_bytes(model, each) for each in (options, defaults))
    if experts <= left * TABLE_SHARE if in_place else weights.experts <= room:
        return ExpertPlacement("device")
    if on_cpu:
        return on_disk
    reason = f"they take {size_text(weights.experts)} a GPU, which "
    reason += "leaves no room for a step" if weights.experts <= left else "is more than it has left"
    if experts <= host * TABLE_SHARE:
        return ExpertPlacement("host", reason)
    reason += f", and over {TABLE_SHARE:.0%} of the {size_text(host)} that the host has for them"
    return on_disk._replace(reason=reason)


def place_engram(
    model: Transformer,
    options: Options,
    free: Memory,
    experts: Place,
    in_place: bool = False,
    dequantize: bool = False,
) -> tuple[Place, int]:
    """Where the Engram tables go, and how much memory the weights then leave on each device.

    Experts that are read `in_place` take none of it.
    """
    on_cpu, sizes = model.execution.backend.on_cpu, footprint(model, options.layout, dequantize)
    is_loaded = experts == "device" and not in_place
    resident = sizes.weights if is_loaded else sizes.without_experts
    if resident > free.device:
        raise _does_not_fit(resident, sizes.without_experts, free.device, on_cpu, dequantize)
    sharing = options.layout.size // options.nnodes  # CPU devices share the host's memory.
    left, held = free.device - resident, expert_bytes(model) if experts == "host" else 0
    if on_cpu:
        left -= held // sharing
    host = left * sharing if on_cpu else free.host - held
    host -= _offloaded_bytes(options) if experts != "device" else 0
    place = options.engram
    if place == "auto":
        if is_loaded and tables_fit_on_device(model, options, sizes.table_shards, left):
            place = "device"
        else:
            fits = not on_cpu and experts != "disk" and sizes.tables <= host * TABLE_SHARE
            place = "host" if fits else "disk"
    needs = {"device": (sizes.table_shards, left), "host": (sizes.tables, host)}
    size, room = needs.get(place, (0, math.inf))
    if size > room:
        raise FlashjaxError(
            f"the Engram tables take {size_text(size)}, but {size_text(room)} of "
            f'{place} memory is left for them; set engram to "disk" or "auto"'
        )
    taken = size if place == "device" else size // sharing if on_cpu else 0
    return place, left - taken


def _offloaded_bytes(options: Options) -> int:
    return int(options.kv_offloading_size * 2**30)


def _does_not_fit(size: int, dense: int, free: int, on_cpu: bool, dequantize: bool) -> Exception:
    fix = "use a machine with more memory" if on_cpu else "use more GPUs: see `flashjax plan`"
    if dense <= free:
        fix += ', or an LLM with the C++ kernels built and experts set to "auto"'
    return FlashjaxError(
        f"the weights that must be resident take {size_text(size)} a device, but "
        f"{size_text(free)} of {'host' if on_cpu else 'GPU'} memory is free; {fix}"
        + (", or load without dequantize" if dequantize else "")
    )
