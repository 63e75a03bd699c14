"""A stand-in for a GPU, on which a step takes a set time and uses neither a core nor the GIL.

Each of the model's stages becomes a custom call that does nothing. The executables still return the
donated KV cache, and with `weights` they take every weight, so that dispatch costs the host what it
would with the full model. The embedding, the head, the sampler and the drafter's head are real, and
run on the CPU. Only the sampler's noise is replaced, since a CPU is slow to draw it.

A step starts when the one before has ended and the host has launched its layers, or when the device
reads its inputs if that is sooner. It ends with a sleep until its time is up: after the drafter's
head if there is one, and otherwise after the sampler. So a host that launches those late makes the
step late. The decoder also sleeps for a fifth of the time.

This file also runs on release 0.1.0, whose modules have other names.
"""

import ctypes
import dataclasses
import functools
import importlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from flashjax.model import dspark, stages
from flashjax.model.transformer import Transformer
from flashjax.options import Options
from sharding import mesh

_BALLAST = 4096  # XLA runs a program of under 1,000 operations on the thread that calls it.
_ODD = 0x9E3779B1
_IS_RELEASE = not hasattr(stages, "StageKind")
_RELEASE_STAGES = {
    stages: ("recall", "tap", "enter", "compress", "select", "attend", "feed_forward", "connect"),
    dspark: ("summarize", "remember"),
}
GPU_OPTIONS: dict[str, Any] = {
    "kernels": "xla",  # With cpp, the experts would be read in place and not passed as arrays.
    "engram": "device",
    "max_num_seqs": 256,
    "max_num_batched_tokens": 4096,
    "block_size": 64,
    "max_model_len": 8192,  # A CPU copies the page table in each step, so it must be small.
    "num_pages": 16_384,
    "warmup": False,  # Most buckets are never used, and `Meter` waits for compiles to end.
}
if "fuse_layers" in {field.name for field in dataclasses.fields(Options)}:
    GPU_OPTIONS["fuse_layers"] = True


class Step(ctypes.Structure):
    """Times are in nanoseconds. `context` is the sum of the sequences' lengths before the step."""

    _fields_ = [(name, ctypes.c_int64) for name in ("start", "end", "sequences", "rows", "context")]


class StubDevice:
    """Making one changes the model for the whole process, so do that before making an engine."""

    def __init__(self, library: Path, step_ms: float, weights: bool) -> None:
        self.step_ns = int(step_ms * 1e6)
        jax.config.update("jax_platforms", "cpu")
        self._library = ctypes.PyDLL(str(library))  # Reading a count must not give the GIL away.
        self._library.stub_step.restype = ctypes.POINTER(Step)
        for name in "stub_touch", "stub_embed", "stub_start", "stub_hold":
            handler = jax.ffi.pycapsule(getattr(self._library, name))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
        _stub_stages()
        _Pacing(self.step_ns, weights).install()
        if "fuse_layers" not in GPU_OPTIONS:
            _fuse_release()
        if not _IS_RELEASE:  # The release never queues a step behind another.
            runner = importlib.import_module("flashjax.engine.runner.model_runner").ModelRunner
            _wrap(runner, "start", self._noting_the_launch)

    def _noting_the_launch(self, plain: Any, *arguments: Any) -> Any:
        step = plain(*arguments)
        self._library.stub_launched()
        return step

    @property
    def started(self) -> int:
        """The number of steps so far."""
        return self._library.stub_started()

    @property
    def inline_calls(self) -> int:
        """How many operations ran on a Python thread, which would be charged for their time."""
        return self._library.stub_inline_calls()

    def step(self, index: int) -> Step:
        return self._library.stub_step(ctypes.c_int64(index)).contents


def _call[T](name: str, read: Any, written: T, **attributes: int) -> T:
    """Return `written` in place, as if it had been computed from itself and `read`."""
    operands, (results, structure) = jax.tree.leaves(read), jax.tree.flatten(written)
    operands.append(jnp.square(jax.lax.iota(jnp.float32, _BALLAST)))
    function = jax.ffi.ffi_call(
        name,
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in results],
        input_output_aliases={len(operands) + index: index for index in range(len(results))},
    )
    return jax.tree.unflatten(structure, function(*operands, *results, **attributes))


def _touch(modules: Any, carry: Any, context: Any, lookup: Any) -> Any:
    """The context's KV cache is left as it is, so the executable takes it and gives it back.

    XLA would copy a whole array to reshape it for a custom call, so only a corner is read.
    """
    table = context.cache.page_table
    corner = None if table is None else table[0, 0]
    return _call("stub_touch", (modules, lookup, corner, context.positions), carry)


def _stub_stages() -> None:
    for module, names in _RELEASE_STAGES.items():
        for name, value in list(vars(module).items()):
            if _IS_RELEASE and name in names:  # It tells stages apart by their functions.
                setattr(module, name, functools.wraps(value)(functools.partial(_touch)))
            elif not _IS_RELEASE and isinstance(value, stages.StageKind):
                setattr(module, name, value._replace(run=_touch))


class _Pacing:
    """It marks a step's start and end in the programs, as JAX traces them."""

    def __init__(self, step_ns: int, weights: bool) -> None:
        self._step_ns, self._weights = step_ns, weights
        self._has_drafter = self._drew_noise = False

    def install(self) -> None:
        for owner, name, wrapper in [
            (Transformer, "stages", self._timed_stages),
            (dspark.DraftHead, "__call__", self._held_draft_head),
            (dspark.Drafter, "stages", self._untimed_stages),
            (type(mesh.ONE_DEVICE), "map", self._mapped),
        ]:
            _wrap(owner, name, wrapper)
        if _IS_RELEASE:
            _wrap(stages, "embed", _stamped)
            _wrap(jax.random, "gumbel", self._noise_for_a_key)
        else:
            token_choice = importlib.import_module("flashjax.engine.runner.token_choice")
            _wrap(importlib.import_module("flashjax.engine.runner.prepare"), "_fill_in", _stamped)
            _wrap(token_choice, "gumbel_noise", self._noise_for_rows)

    def _timed_stages(self, plain: Any, model: Transformer) -> list[Any]:
        self._has_drafter = getattr(model, "drafter", None) is not None
        first, *middle, last = self._untimed_stages(plain, model)
        return [_running(first, _first_stage), *middle, _running(last, self._last_stage)]

    def _last_stage(self, *arguments: Any) -> Any:
        return _call("stub_hold", (), _touch(*arguments), least=self._step_ns // 5, until=0)

    def _untimed_stages(self, plain: Any, module: Any) -> list[Any]:
        return [each if self._weights else each._replace(modules=None) for each in plain(module)]

    def _held_draft_head(self, plain: Any, *arguments: Any, **named: Any) -> Any:
        draft = plain(*arguments, **named)
        tokens, confidence = self._end_step((draft.tokens, draft.confidence))
        return draft._replace(tokens=tokens, confidence=confidence)

    def _end_step[T](self, results: T) -> T:
        return _call("stub_hold", (), results, least=0, until=max(self._step_ns, 1))

    def _noise_for_a_key(self, _: Any, key: Any, shape: tuple[int], __: Any) -> Any:
        return self._cheap_noise(jax.random.key_data(key)[0], jnp.arange(*shape))

    def _noise_for_rows(self, _: Any, metadata: Any, token_ids: Any) -> Any:
        keys = (metadata.seed[:, 1] + metadata.position.astype(jnp.uint32)) * jnp.uint32(_ODD)
        return self._cheap_noise(keys[:, None], token_ids)

    def _cheap_noise(self, key: Any, token_ids: Any) -> Any:
        """Among 50 tokens, the largest of these are about 1 apart, as Gumbel's are."""
        self._drew_noise = True
        bits = (token_ids.astype(jnp.uint32) + key) * jnp.uint32(_ODD)
        bits = (bits ^ bits >> 15) * jnp.uint32(_ODD)
        return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * (50 / 2**24)

    def _mapped(self, plain: Any, *arguments: Any, **named: Any) -> Any:
        """Every function of a step goes through the mesh's `map`. The sampler's draws noise."""
        self._drew_noise = False
        results, structure = jax.tree.flatten(outputs := plain(*arguments, **named))
        if isinstance(outputs, tuple) and any(hasattr(each, "window") for each in outputs):
            return outputs  # It is a stage, with its part of the KV cache, and has its ballast.
        # The others include donated arrays, which XLA might copy for a custom call.
        least = min(result.size for result in results)
        small = {index: result for index, result in enumerate(results) if result.size == least}
        ends_step = self._drew_noise and not self._has_drafter
        small = self._end_step(small) if ends_step else _call("stub_touch", (), small)
        return jax.tree.unflatten(structure, [small.get(*pair) for pair in enumerate(results)])


def _running(stage: Any, run: Any) -> Any:
    if _IS_RELEASE:
        return stage._replace(run=run)
    return stage._replace(kind=stage.kind._replace(run=run))


def _stamped(plain: Any, first: Any, inputs: Any, *others: Any, **named: Any) -> Any:
    return plain(first, _call("stub_embed", (), inputs), *others, **named)


def _first_stage(modules: Any, carry: Any, context: Any, lookup: Any) -> Any:
    carry = _call("stub_start", (context.positions, context.tokens.chunk_start), carry)
    return _touch(modules, carry, context, lookup)


def _fuse_release() -> None:
    """The release has no `fuse_layers`, and fuses only on a GPU."""

    def fused(plain: Any, program: Any, run: Any, model: Any, _: bool, *others: int) -> None:
        plain(program, run, model, True, *others)

    _wrap(importlib.import_module("flashjax.engine.forward").Program, "__init__", fused)


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    """`wrapper` gets the function that it replaces, and then the arguments."""
    plain = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: wrapper(plain, *arguments, **named))
