"""Compiling one launch with the compiler that would run it.

A Pallas kernel is compiled by the copy of Triton inside XLA. A native Triton kernel is compiled by
the `triton` package as JAX lowers it, and on NVIDIA its PTX is then assembled by `ptxas`.
"""

import re
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
from google.protobuf import empty_pb2, unknown_fields
from jax.sharding import SingleDeviceSharding
from jaxlib.mlir import ir

from pallas_kernels.gpus import GPUS
from pallas_kernels.launches import Launch
from pallas_kernels.offline import nvidia
from pallas_kernels.offline.devices import absent_gpus, lowering_for

_TOO_MUCH_SHARED = re.compile(r"Shared memory size limit exceeded: requested (\d+)")


class Binary(NamedTuple):
    elf: bytes | None  # XLA makes none for a kernel that does not fit.
    shared_bytes: int


def lower(launch: Launch, target: str) -> Any:
    sharding = SingleDeviceSharding(absent_gpus(target)[0])
    operands = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), launch.operands
    )
    with lowering_for(target):
        return jax.jit(launch.function).lower(*operands)


def source_of(lowered: Any, launch: Launch) -> Any:
    """All that a compiler is given. Launches of many sizes have the same, and differ in grid."""
    return (
        _native_kernel(lowered)
        if launch.kernels == "triton"
        else (str(_config(lowered)["ir"]), launch.tile)
    )


def compile_lowered(lowered: Any, launch: Launch, target: str) -> Binary:
    """This is safe in threads, unlike `lower`."""
    return _by_xla(lowered, launch.name) if launch.kernels == "pallas" else _native(lowered, target)


def _by_xla(lowered: Any, name: str) -> Binary:
    with tempfile.TemporaryDirectory() as folder:
        kernels = Path(folder, "kernels")  # The one file in which XLA leaves plain machine code.
        try:
            lowered.compile({"xla_dump_to": folder, "xla_gpu_kernel_cache_file": str(kernels)})
        except jax.errors.JaxRuntimeError as error:
            if found := _TOO_MUCH_SHARED.search(str(error)):
                return Binary(None, int(found[1]))
            raise
        (thunks,) = Path(folder).glob("*.thunk_sequence.txt")
        (shared,) = re.findall(rf" {name} grid.*shared_memory: (\d+)", thunks.read_text())
        entries = {_fields(each)[1][0]: each for each in _fields(kernels.read_bytes())[1]}
    entry = _fields(_fields(entries[name.encode()])[2][0])
    (elf,) = (v for (v, *_) in entry.values() if isinstance(v, bytes) and v.startswith(b"\x7fELF"))
    return Binary(elf, int(shared))


def _native(lowered: Any, target: str) -> Binary:
    kernel = _fields(_native_kernel(lowered))
    (shared,), code = kernel.get(3, [0]), kernel[4][0].decode()
    return Binary(Path(code).read_bytes() if GPUS[target].is_amd else nvidia.assemble(code), shared)


def _native_kernel(lowered: Any) -> bytes:
    """A `TritonKernel` of JAX's `triton.proto`, whose fields 3 and 4 are shared memory and code."""
    call = zlib.decompress(ir.StringAttr(_config(lowered)["opaque"]).value_bytes)
    return _fields(_fields(call)[1][0])[1][0]


def _config(lowered: Any) -> Any:
    main = ir.SymbolTable(lowered.compiler_ir("stablehlo").operation)["main"]
    operations = main.regions[0].blocks[0].operations
    (call,) = (op for op in operations if "mhlo.backend_config" in op.attributes)
    return ir.DictAttr(call.attributes["mhlo.backend_config"])


def _fields(message: bytes) -> dict[int, list[Any]]:
    """A protocol buffer's fields by number, as JAX does not ship these messages' definitions."""
    fields: dict[int, list[Any]] = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        fields.setdefault(field.field_number, []).append(field.data)
    return fields
