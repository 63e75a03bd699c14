"""Comparing the kernels in use with their references, at one device's shard of a model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from flashjax.config import ModelConfig
from flashjax.errors import first_line
from flashjax.kernel_check.cases import OPERATIONS
from flashjax.kernel_check.operands import Case, Operands
from flashjax.model.transformer import ExecutionConfig
from flashjax.runtime.device import free_device_memory
from flashjax.runtime.xla_options import compiler_options
from pallas_kernels.backend import Backend
from pallas_kernels.table import Operation

_FLOAT32_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-4, 3e-2
# On a GPU: one token, a few, enough to sort for the experts, and enough for the largest tiles.
_CPU_TOKENS, _GPU_TOKENS = (1, 256), (1, 8, 288, 2560)
_SHORT_CONTEXT_AT, _MIXED_BATCH_AT = _GPU_TOKENS[1:3]  # The indexer has other paths for these.
_SPLIT_TOKENS = 384, 2560  # Steps whose tokens are split, under tensor parallelism.
_FEW_EXPERTS_BYTES = 2**27
_DECODING = "matmul", "experts", "attention", "indexer"
# How the names of each operation's cases start.
_CASES: dict[Operation, tuple[str, ...]] = {
    "matmul": ("fp8", "bf16"),
    "experts": ("experts",),
    "attention": ("attention",),
    "hyper_connection": ("seam",),
    "norm_rope_store": ("rows",),
    "router": ("router",),
    "indexer": ("indexer",),
}


class Comparison(NamedTuple):
    name: str
    passed: bool
    detail: str


def operation_of(case: str) -> Operation:
    return next(operation for operation, starts in _CASES.items() if case.startswith(starts))


def jit_case(case: Case, backend: Backend, donate: bool = False) -> Any:
    function = functools.partial(case.function, backend=backend)
    donated = (0,) if donate else ()
    return jax.jit(function, donate_argnums=donated, compiler_options=compiler_options(backend))


def tolerance(case: Case, execution: ExecutionConfig) -> float:
    """The largest error that a correct kernel has."""
    rounds = execution.dtype == "bfloat16" or execution.backend.rounds_from is not None
    return _BFLOAT16_TOLERANCE if rounds and not case.in_float32 else _FLOAT32_TOLERANCE


def compare(
    operation: Operation, config: ModelConfig, execution: ExecutionConfig
) -> Iterator[Comparison]:
    """A kernel that cannot compile or run fails. Any other trouble is raised.

    An operation that runs on its reference is compared with a plainer form, if it has one.
    """
    backend = execution.backend
    is_reference = backend.is_reference(operation)
    # A GPU gets the whole stack of experts, whose offsets are the largest.
    room = _FEW_EXPERTS_BYTES if backend.on_cpu or is_reference else free_device_memory() // 4
    make = Operands(config, execution, _keys(config), 1, room, execution.mesh.parallel)
    uses_ptx = backend.kernels_for(operation) == "pallas" and not (backend.on_cpu or backend.on_amd)
    if uses_ptx and operation in _DECODING:
        yield Comparison(f"{operation}, inline PTX", *_judge_ptx(backend.target))
    for name in (name for name in OPERATIONS if operation_of(name) == operation):
        if name.startswith("bf16") and not backend.on_cpu:  # A GPU uses XLA's matmul for it.
            continue
        for tokens, is_split in _sizes(operation, backend, make.layout.tensor):
            make.split_from = tokens if is_split else tokens + 1
            make.context = 2 * config.index_topk if tokens == _SHORT_CONTEXT_AT else _keys(config)
            make.sequences = 3 if tokens == _MIXED_BATCH_AT else 1
            if (case := OPERATIONS[name](make, tokens)) is None:
                continue
            if not is_reference:
                oracle = jit_case(case, backend.reference)
            elif case.plain:
                oracle = jax.jit(case.plain)
            else:
                return
            yield Comparison(
                f"{name}, batch {tokens}" + ", split" * is_split, *_judge(case, oracle, execution)
            )


def _sizes(operation: Operation, backend: Backend, tensor: int) -> list[tuple[int, bool]]:
    """An engine may or may not split a large step. Only matmuls and attention then change shape."""
    whole = _CPU_TOKENS if backend.on_cpu else _GPU_TOKENS
    changes = tensor > 1 and operation in ("matmul", "attention")
    split = _SPLIT_TOKENS[: 1 if backend.on_cpu else None] if changes else ()
    return [(tokens, False) for tokens in whole] + [(tokens, True) for tokens in split]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)[:300]}"


def _keys(config: ModelConfig) -> int:
    """A context so long that both the top-k and the candidate blocks must leave keys out."""
    return 2 * max(config.index_topk, config.candidate_topk_blocks * config.candidate_block_size)


@functools.cache
def _judge_ptx(target: str) -> tuple[bool, str]:
    try:
        from pallas_kernels.pallas_triton import ptx_check  # A CPU needs no Triton back end.

        wrong = ptx_check.mismatches(Backend("pallas", "gpu", target))
    except Exception as error:
        if _is_out_of_memory(error):
            raise
        return False, describe(error)
    return not wrong, f"{wrong} results differ from the plain decoders'"


def _is_out_of_memory(error: Exception) -> bool:
    """That says nothing of the kernel."""
    return "out of memory" in str(error).lower()


def _judge(case: Case, oracle: Callable[..., Any], execution: ExecutionConfig) -> tuple[bool, str]:
    wanted = jax.block_until_ready(oracle(*case.operand_sets[0]))
    try:
        actual = jax.block_until_ready(jit_case(case, execution.backend)(*case.operand_sets[0]))
    except Exception as error:  # Importing, tracing, compiling and running have no common one.
        if _is_out_of_memory(error):
            raise
        return False, describe(error)
    distance = case.error(actual, wanted)
    return distance <= tolerance(case, execution), f"relative error {distance:.1e}"
