"""Declaring weights, and the modules that hold a single one.

A module is built abstract: each weight is a shape, a stored type and logical axes. Loading fills
in the values, so no size has to fit in memory to be described.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from flashjax.model.lora import LoRA
from flashjax.model.weight_spec import WeightSpec
from pallas_kernels import formats
from pallas_kernels.backend import Backend
from pallas_kernels.formats import BLOCK, CODES_PER_WORD, MaybeQuantized, QuantizedArray
from pallas_kernels.matmul import matmuls
from pallas_kernels.norm_rope_store.types import Norm
from pallas_kernels.split_k import SplitKPartials
from sharding.parallel_config import Axes

type Format = Literal["bfloat16", "fp8_tiles", "fp8_rows", "mxfp4"]
type Input = Float[Array, "tokens *groups inner"] | SplitKPartials


class Quantized(nnx.Variable[Any]):
    """Packed elements or their scales. They are integers, and take no gradient."""


_TYPES: dict[str, DTypeLike] = {
    "F32": jnp.float32,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.uint8,
    "F8_E8M0": jnp.uint8,
    "I8": jnp.uint32,
}
# For each quantised format, the functions that convert to it and from it.
_CODECS: dict[Format, tuple[Callable[..., QuantizedArray], Callable[..., Array]]] = {
    "fp8_tiles": (formats.quantize_tiles, formats.dequantize_tiles),
    "fp8_rows": (formats.FP8_ROWS.quantize, formats.FP8_ROWS.dequantize),
    "mxfp4": (formats.MXFP4.quantize, formats.MXFP4.dequantize),
}


def declare(stored: str, shape: tuple[int, ...], axes: Axes | None = None) -> nnx.Variable[Any]:
    kind = nnx.Param if stored in ("F32", "BF16") else Quantized
    weight_spec = WeightSpec(stored, axes or (None,) * len(shape))
    return kind(jax.ShapeDtypeStruct(shape, _TYPES[stored]), weight_spec=weight_spec)


def values_of(variables: Any) -> MaybeQuantized:
    """The arrays in a `Matrix.variables`."""
    if isinstance(variables, QuantizedArray):
        parts: Any = variables
        return QuantizedArray(*(part.get_value() for part in parts))
    return variables.get_value()


class Matrix(nnx.Module):
    """A [..., out, inner] weight in one of the checkpoint's formats."""

    def __init__(self, shape: tuple[int, ...], axes: Axes, format: Format) -> None:
        *rows, inner = shape
        self.format = format
        if format == "bfloat16":
            self.weight = declare("BF16", shape, axes)
            return
        if format == "mxfp4":
            self.weight = declare("I8", (*rows, inner // CODES_PER_WORD), axes)
        else:
            self.weight = declare("F8_E4M3", shape, axes)
        if format == "fp8_tiles":
            rows[-1] = math.ceil(rows[-1] / BLOCK)
        self.scale = declare("F8_E8M0", (*rows, math.ceil(inner / BLOCK)), axes)

    @property
    def variables(self) -> Any:
        """`stored`, with the axes that shard it. It is far quicker to pass than the module."""
        if isinstance(self.weight, Quantized):
            return QuantizedArray._make((self.weight, self.scale))
        return self.weight

    @property
    def stored(self) -> MaybeQuantized:
        return values_of(self.variables)

    def dequantize(self) -> None:
        """Hold the same values as a float32 parameter."""
        stored = self.stored
        if isinstance(stored, QuantizedArray):
            _, dequantize = _CODECS[self.format]
            values = jax.jit(dequantize, static_argnums=1)(stored, jnp.float32)
            self.weight = nnx.Param(values, weight_spec=self.weight.weight_spec)
            del self.scale

    def quantize(self) -> None:
        """Hold the nearest values that the checkpoint's format has, packed."""
        if self.format != "bfloat16" and not isinstance(self.weight, Quantized):
            quantize, _ = _CODECS[self.format]
            data, scale = jax.jit(quantize)(self.weight[...])
            weight_spec = self.weight.weight_spec
            self.weight = Quantized(data, weight_spec=weight_spec)
            self.scale = Quantized(scale, weight_spec=WeightSpec("F8_E8M0", weight_spec.axes))


class Linear(Matrix):
    """`W x`. With groups, each run of W's rows takes its own part of x.

    The model calls the other methods, which fuse better, unless `__call__` has been overridden.
    """

    lora: LoRA  # Only once one has been added.

    def __init__(self, inner: int, out: int, axes: Axes, format: Format = "fp8_tiles") -> None:
        super().__init__((out, inner), axes, format)

    @property
    def adapter(self) -> LoRA | None:
        return getattr(self, "lora", None)

    @property
    def is_overridden(self) -> bool:
        return type(self).__call__ is not _PLAIN_CALL

    def __call__(self, x: Input, backend: Backend) -> Float[Array, "tokens out"]:
        return multiply([self], x, backend, x.dtype)[0].value()

    def partials(self, x: Input, backend: Backend) -> SplitKPartials:
        return apply_each([self], x, backend, x.dtype)[0]

    def in_float32(self, x: Input, backend: Backend) -> Float32[Array, "tokens out"]:
        return apply_each([self], x, backend, jnp.float32)[0].value()


_PLAIN_CALL = Linear.__call__


def apply_each(
    linears: Sequence[Linear], x: Input, backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    """Apply several linear layers to one input. On a GPU, their matmuls are one launch."""
    if not any(each.is_overridden for each in linears):
        return multiply(linears, x, backend, dtype)
    rows = SplitKPartials.of(x).value()
    return [SplitKPartials.of(each(rows, backend).astype(dtype)) for each in linears]


def multiply(
    linears: Sequence[Linear], x: Input, backend: Backend, dtype: DTypeLike
) -> list[SplitKPartials]:
    """What `Linear.__call__` computes, for each of these."""
    x, weights = SplitKPartials.of(x), [each.stored for each in linears]
    if not any(each.adapter for each in linears):
        return matmuls(x, weights, backend, dtype)
    # Added to a result that was already rounded, a small adapter's term would be lost.
    results, rows = matmuls(x, weights, backend, jnp.float32), x.value()
    return [
        SplitKPartials(
            _with_first(own.parts, each.adapter(rows)) if each.adapter else own.parts, dtype
        )
        for each, own in zip(linears, results, strict=True)
    ]


def _with_first(
    parts: Float32[Array, "parts tokens out"], term: Float32[Array, "tokens out"]
) -> Float32[Array, "parts tokens out"]:
    return parts + jnp.pad(term[None], ((0, len(parts) - 1), (0, 0), (0, 0)))


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = declare("BF16", (width,))
        self.eps = eps

    @property
    def operand(self) -> Norm:
        return Norm(self.weight[...], self.eps)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return self.operand(x)
