"""Running a Triton kernel on NumPy arrays, with Triton's interpreter and no PyTorch.

`TRITON_INTERPRET=1` would hold for the whole process, and only if it is set before Triton is
imported. This interprets one launch, and also refuses any access outside the operands.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

_BUILDER = interpreter.interpreter_builder
_TYPES = {
    np.dtype(kind): own
    for kind, own in [
        (np.float32, tl.float32),
        (ml_dtypes.bfloat16, tl.bfloat16),
        (ml_dtypes.float8_e4m3fn, tl.float8e4nv),
        (np.int32, tl.int32),
        (np.uint32, tl.uint32),
        (np.uint8, tl.uint8),
    ]
}
_NUMPY_TYPES = {own.name: kind for kind, own in _TYPES.items()} | {"fp16": np.dtype(np.float16)}
_UNWRITTEN = 0xFF  # As floats, these bytes are NaN.
# The interpreter's state is global, and each device has a thread.
_ONE_AT_A_TIME = threading.Lock()


def interpret(
    kernel: Any,
    grid: tuple[int, ...],
    outs: Sequence[jax.ShapeDtypeStruct],
    settings: Mapping[str, Any],
    *operands: Any,
) -> list[np.ndarray]:
    results = [np.empty(out.shape, out.dtype) for out in outs]
    for result in results:
        result.view(np.uint8).fill(_UNWRITTEN)
    arrays = [*jax.tree.map(np.ascontiguousarray, operands), *results]
    constants = {each.name for each in kernel.params if each.is_constexpr}
    sizes = (*grid, 1, 1)[:3]
    with _ONE_AT_A_TIME, _interpreting(jax.tree.leaves(arrays), results), np.errstate(all="ignore"):
        pointers = jax.tree.map(_pointer, arrays)
        named = {name: _argument(value, name in constants) for name, value in settings.items()}
        _BUILDER.set_grid_dim(*sizes)
        for index in np.ndindex(*sizes):
            _BUILDER.set_grid_idx(*index)
            kernel(*pointers, **named)
    return results


@contextlib.contextmanager
def _interpreting(readable: Sequence[np.ndarray], writable: Sequence[np.ndarray]) -> Iterator[None]:
    load, store, dot = (
        _BUILDER.create_masked_load,
        _BUILDER.create_masked_store,
        _BUILDER.create_dot,
    )

    def checked_load(pointers: Any, mask: Any, *others: Any) -> Any:
        _check_inside(pointers.data, mask.data, readable)
        return load(pointers, mask, *others)

    def checked_store(pointers: Any, value: Any, mask: Any, *others: Any) -> Any:
        _check_inside(pointers.data, mask.data, writable)
        return store(pointers, value, mask, *others)

    def widened_dot(a: Any, b: Any, *others: Any) -> Any:
        """The interpreter would multiply bfloat16's bits as integers."""
        wide = (_convert(each.data, each.dtype, tl.float32).view(np.float32) for each in (a, b))
        return dot(*(interpreter.TensorHandle(each, tl.float32) for each in wide), *others)

    accesses: Any = {"create_masked_load": checked_load, "create_masked_store": checked_store}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(_BUILDER, create_dot=widened_dot, **accesses))
        stack.enter_context(mock.patch.object(interpreter, "_convert_float", _convert))
        stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", _call))
        # It patches the language's modules that a function's globals name.
        for function in _pointer, tl.standard.zeros.fn:
            stack.callback(interpreter._patch_lang(function).restore)
        yield


def _argument(value: Any, is_constant: bool) -> Any:
    if not is_constant:
        return interpreter.interpreter_semantic.to_tensor(value)
    return tl.constexpr(value) if isinstance(value, int) else value


def _call(function: Any, *arguments: Any, **named: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **named)


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _pointer(array: np.ndarray) -> Any:
    kind = tl.pointer_type(_TYPES[array.dtype])
    return tl.tensor(interpreter.TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def _convert(data: np.ndarray, source: Any, target: Any, _rounding: Any = None) -> np.ndarray:
    """Round to even, as a GPU does. The interpreter's own conversion truncates."""
    kind = _NUMPY_TYPES[target.name]
    values = np.asarray(data).view(_NUMPY_TYPES[source.name]).astype(np.float32)
    return values.astype(kind).view(f"uint{8 * kind.itemsize}")


def _check_inside(addresses: np.ndarray, mask: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
    used = addresses[np.broadcast_to(mask, addresses.shape)]
    for array in arrays:
        used = used[(used < array.ctypes.data) | (used >= array.ctypes.data + array.nbytes)]
    if used.size:
        raise IndexError("a Triton kernel's access is outside its operands")
