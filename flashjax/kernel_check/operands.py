"""Random operands for timing and checking kernels, at one device's shard of a model's widths."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from flashjax.config import ModelConfig
from flashjax.kernel_check.distances import relative_error
from flashjax.model.transformer import ExecutionConfig
from flashjax.planning.flops import Work
from flashjax.planning.limits import CONTEXT_PARALLEL_FROM
from pallas_kernels import formats
from pallas_kernels.formats import BLOCK, FP8_ROWS, MaybeQuantized, QuantizedArray, RowFormat
from pallas_kernels.moe.types import ExpertWeights
from pallas_kernels.norm_rope_store.types import Norm
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials
from sharding.parallel_config import ParallelConfig

_MOST_CPU_SETS = 256
_MOST_GPU_SETS = 64  # Fewer, as they are all compiled into one executable, which takes time.
LEAST_CALLS = 16  # In one timed executable, end to end.
_NOISE_BYTES = 2**22 + 1  # Repeated to fill larger arrays; odd, so that their rows differ.
_UNSHARDED = ParallelConfig()
_dequantize_mxfp4 = jax.jit(formats.MXFP4.dequantize, static_argnums=1)


class Case(NamedTuple):
    """One operation at one batch size, with operands to time it and check it on."""

    shape: str
    function: Callable[..., Any]  # Takes one operand set, and `backend`.
    operand_sets: list[tuple[Any, ...]]  # To cycle through; each reads other weights.
    work: Work  # Of one call.
    rotated_bytes: int  # What all the operand sets read between them.
    error: Callable[[Any, Any], float] = relative_error  # Of the first set's result against XLA's.
    in_float32: bool = False  # Nothing is rounded to the activations' type.
    in_place: bool = False  # The last result is the first operand, updated.
    plain: Callable[..., Any] | None = None  # A simpler form, against which to check the reference.


class Operands:
    """Makes random operands for one model and device, for the kernel check and the benchmarks."""

    def __init__(
        self,
        config: ModelConfig,
        execution: ExecutionConfig,
        context: int,
        rotation: int,
        room: int,
        layout: ParallelConfig = _UNSHARDED,
    ) -> None:
        """A case's operand sets read `rotation` bytes in all. The experts may take `room` bytes."""
        self.config, self.execution, self.context, self.layout = config, execution, context, layout
        self.rotation, self.room, self.rng = rotation, room, np.random.default_rng(0)
        self.sequences = 1  # Between which the indexer's rows are dealt.
        self.split_from = CONTEXT_PARALLEL_FROM  # Tokens in a step.
        self._noise = self.rng.integers(0, 256, _NOISE_BYTES, np.uint8)

    def for_own_tokens(self, tokens: int) -> tuple[Self, int]:
        """With the tokens that a device has, for an operation whose tokens a large step splits."""
        if tokens < self.split_from:
            return self, tokens
        split = copy.copy(self)
        split.layout = self.layout.for_large_steps
        return split, math.ceil(tokens / split.layout.parts("tokens"))

    def share(self, axis: str, size: int) -> int:
        return size // self.layout.parts(axis)

    def num_operand_sets(self, size: float) -> int:
        most = _MOST_CPU_SETS if self.execution.backend.on_cpu else _MOST_GPU_SETS
        return min(math.ceil(self.rotation / size), most)

    def copies[T](self, make: Callable[[], T], most: int = _MOST_CPU_SETS) -> list[T]:
        first = make()
        count = min(self.num_operand_sets(size_of(first)), most)
        return [first, *(make() for _ in range(count - 1))]

    def normal(self, *shape: int, dtype: Any = None, scale: float = 1) -> Float[Array, "..."]:
        values = self.rng.standard_normal(min(math.prod(shape), _NOISE_BYTES), np.float32) * scale
        values = values.astype(jnp.dtype(dtype or self.execution.dtype))
        return jax.device_put(np.resize(values, shape))

    def partials(self, *shape: int) -> SplitKPartials:
        parts = self.normal(1, *shape)
        return SplitKPartials(parts, parts.dtype)

    def norm(self, width: int) -> Norm:
        weight = self.rng.uniform(0.5, 1.5, width).astype(jnp.bfloat16)
        return Norm(jax.device_put(weight), self.config.rms_norm_eps)

    def rope(self, tokens: int) -> RopeCosSin:
        angles = 7 * self.rng.random((tokens, self.config.qk_rope_head_dim // 2), np.float32)
        return RopeCosSin(*jax.device_put((np.cos(angles), np.sin(angles))))

    def fp8(self, out: int, inner: int) -> QuantizedArray:
        tiles = math.ceil(out / BLOCK), math.ceil(inner / BLOCK)
        return self._packed(self._e4m3(out, inner), tiles, 119)

    def bf16(self, out: int, inner: int) -> Float[Array, "out inner"]:
        bits = self._bytes(out, 2 * inner).view(np.uint16)
        bits &= 0x81FF
        bits |= 0x3C00  # Around 0.03; subnormals and NaNs could change the speed.
        return jax.device_put(bits.view(jnp.bfloat16))

    def mxfp4(self, *shape: int) -> QuantizedArray:
        return self._packed(self._e2m1(*shape), _blocks(shape), 119)

    def mxfp4_values(self, *shape: int, dtype: Any) -> Float[Array, "..."]:
        return _dequantize_mxfp4(self._packed(self._e2m1(*shape), _blocks(shape), 125), dtype)

    def cache(self, row_format: RowFormat, *shape: int) -> MaybeQuantized:
        """KV cache rows with values around 1."""
        if not self.execution.packed_cache:
            return self.normal(*shape, dtype="float32")
        data = self._e4m3(*shape) if row_format is FP8_ROWS else self._e2m1(*shape)
        least_scale = {FP8_ROWS: 128, formats.FP4_16: 0x2A, formats.MXFP4: 125}[row_format]
        return self._packed(data, (*shape[:-1], shape[-1] // row_format.block), least_scale)

    @functools.cached_property
    def experts(self) -> ExpertWeights:
        """As many of the device's experts as there is room for. Every batch size shares them."""
        config, hidden = self.config, self.config.hidden_size
        width = self.share("expert_width", config.moe_intermediate_size)
        each = 3 * hidden * width // 2 + 3 * hidden * width // BLOCK
        fitting = max(self.room // each, config.num_experts_per_tok)
        held = min(self.share("experts", config.n_routed_experts), fitting)
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return ExpertWeights(*(self.mxfp4(held, *shape) for shape in shapes))

    def _packed(self, data: np.ndarray, scales: tuple[int, ...], least: int) -> QuantizedArray:
        """The scales vary, so that a check notices a kernel that takes the wrong one."""
        scale = (self._bytes(*scales) & 1) + np.uint8(least)
        return QuantizedArray(*jax.device_put((data, scale)))

    def _e4m3(self, *shape: int) -> UInt8[np.ndarray, "..."]:
        data = self._bytes(*shape)
        data &= 0xB7  # No NaN.
        return data

    def _e2m1(self, *shape: int) -> np.ndarray:
        return self._bytes(*shape[:-1], shape[-1] // 2).view(np.uint32)

    def _bytes(self, *shape: int) -> UInt8[np.ndarray, "..."]:
        start = self.rng.integers(2**10) * 2  # Or two weights of one shape would be equal.
        return np.resize(self._noise[start:][: math.prod(shape)], shape)  # Always a copy.


class AbstractOperands(Operands):
    """With only the shapes of the large arrays, for compiling."""

    def normal(self, *shape: int, dtype: Any = None, scale: float = 1) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype or self.execution.dtype))

    def bf16(self, out: int, inner: int) -> Any:
        return self.normal(out, inner, dtype="bfloat16")

    def mxfp4_values(self, *shape: int, dtype: Any) -> Any:
        return self.normal(*shape, dtype=dtype)

    def _packed(self, data: Any, scales: tuple[int, ...], least: int) -> QuantizedArray:
        return QuantizedArray(data, self.normal(*scales, dtype="uint8"))

    def _e4m3(self, *shape: int) -> Any:
        return self.normal(*shape, dtype="uint8")

    def _e2m1(self, *shape: int) -> Any:
        return self.normal(*shape[:-1], shape[-1] // formats.CODES_PER_WORD, dtype="uint32")


def _blocks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-1], shape[-1] // BLOCK


def size_of(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))
