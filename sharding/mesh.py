"""The device mesh, and functions compiled for it.

Every function of a step is written for one device, and runs under `shard_map`. A weight is sharded
as its logical axes say. Any other array holds the ranks' values end to end along its first axis,
and is the same on all the devices of a rank, unless it is marked `Replicated`, `ByVocab`,
`ByToken` or `ByDevice`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib.xla_client import batched_device_put

from sharding.parallel_config import DATA, EVERY, TENSOR, Axes, ParallelConfig

_MOST_GATHERED = 2**28  # Bytes.
BY_RANK, BY_VOCAB, WHOLE = PartitionSpec(DATA), PartitionSpec(DATA, TENSOR), PartitionSpec()
BY_TOKEN = PartitionSpec("tokens")  # A mesh says what this stands for.
BY_DEVICE = PartitionSpec(EVERY)


class Replicated(NamedTuple):
    """Marks an argument that is the same for every rank."""

    value: Any


class ByVocab(NamedTuple):
    """Marks [rows, vocab] arguments, of whose columns each device of a rank has its own part."""

    value: Any


class ByToken(NamedTuple):
    """Marks arguments with a row for each token. In a large step, each device has its own part."""

    value: Any


class ByDevice(NamedTuple):
    """Marks arguments of which each device has its own, such as partial sums."""

    value: Any


_MARKS = {Replicated: WHOLE, ByVocab: BY_VOCAB, ByToken: BY_TOKEN, ByDevice: BY_DEVICE}


@dataclasses.dataclass(frozen=True)
class DeviceMesh:
    """A `ParallelConfig` on real devices, which places arrays and runs functions on their shards.

    The loader and the model runner use it. It is immutable, but with several hosts all of them must
    make the same calls in the same order.
    """

    parallel: ParallelConfig = dataclasses.field(default_factory=ParallelConfig)
    devices: jax.sharding.Mesh | None = None  # None for one device, which needs no sharding.

    @classmethod
    def of(cls, parallel: ParallelConfig, devices: Sequence[Any]) -> "DeviceMesh":
        """A rank's devices are neighbours, since they talk the most."""
        if parallel.size == 1:
            return cls()
        grid = np.array(devices[: parallel.size]).reshape(parallel.data, parallel.tensor)
        return cls(parallel, jax.sharding.Mesh(grid, EVERY))

    @property
    def data(self) -> int:
        """The number of data-parallel ranks."""
        return self.parallel.data

    @property
    def size(self) -> int:
        return self.parallel.size

    @property
    def for_large_steps(self) -> "DeviceMesh":
        return dataclasses.replace(self, parallel=self.parallel.for_large_steps)

    def drain_if_simulated(self, array: jax.Array) -> None:
        """Wait for the array if the devices are CPUs. Call it before 32 launches can be queued.

        Past that, XLA's launch blocks in the thread pool that also runs the devices. With few
        cores, one device then waits in a collective for another that never gets a thread.
        """
        if self.devices is not None and self.devices.devices.flat[0].platform == "cpu":
            array.block_until_ready()

    def spec(self, axes: Axes) -> PartitionSpec:
        return PartitionSpec(*(self.parallel.mesh_axes(axis) or None for axis in axes))

    def spec_of(self, variable: nnx.Variable[Any]) -> PartitionSpec:
        """One that a user has added names no axes, and is replicated."""
        weight_spec = getattr(variable, "weight_spec", None)
        return self.spec(weight_spec.axes) if weight_spec else WHOLE

    def sharding(self, spec: PartitionSpec) -> Any:
        return self.devices and NamedSharding(self.devices, self._resolved(spec))

    def _resolved(self, spec: PartitionSpec) -> PartitionSpec:
        if spec != BY_TOKEN:
            return spec
        return BY_DEVICE if self.parallel.mesh_axes("tokens") else BY_RANK

    def shardings(self, specs: Any) -> Any:
        return self.devices and jax.tree.map(self.sharding, specs)

    def map(self, function: Callable[..., Any], *arguments: Any, out: Any = BY_RANK) -> Any:
        """Run the function on each device's shard of the arguments. `out` is its results' specs."""
        if self.devices is None:
            return function(*arguments)
        specs: list[PartitionSpec] = []
        for node in jax.tree.leaves(arguments, lambda x: isinstance(x, (nnx.Variable, *_MARKS))):
            if isinstance(node, nnx.Variable):
                specs += [self.spec_of(node)] * len(jax.tree.leaves(node))
            elif type(node) in _MARKS:
                specs += [_MARKS[type(node)]] * len(jax.tree.leaves(node))
            else:
                specs.append(BY_RANK)
        leaves, structure = jax.tree.flatten(arguments)
        return jax.shard_map(
            lambda *shards: function(*jax.tree.unflatten(structure, shards)),
            mesh=self.devices,
            in_specs=tuple(map(self._resolved, specs)),
            out_specs=jax.tree.map(self._resolved, out),
            check_vma=False,  # Pallas kernels do not declare how their results vary.
        )(*leaves)

    def put(self, arrays: Any, spec: PartitionSpec = BY_RANK) -> Any:
        """Copy arrays to the devices. Every host passes all the ranks' values."""
        if self.devices is None:
            return jax.device_put(arrays)
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, self.sharding(spec), a.__getitem__),
            arrays,
        )

    def place(self, array: Any, spec: PartitionSpec, copy: bool = False) -> jax.Array:
        """An array from anywhere, as the loader would have placed it. It may share its memory."""
        if self.devices is not None and self.devices.is_multi_process:
            return self.put(np.asarray(array), spec)
        may_alias = False if copy else None
        if self.devices is not None:
            return jax.device_put(array, self.sharding(spec), may_alias=may_alias)
        if not getattr(array, "committed", False):
            return jax.device_put(array, may_alias=may_alias)
        # What a committed array reaches would compile again, and no public call uncommits it.
        array = jax.device_put(array, device := jax.local_devices()[0], may_alias=may_alias)
        kind: Any = jax.core.ShapedArray(array.shape, array.dtype)
        return batched_device_put(kind, array.sharding, [array], [device], False)

    def fetch[T](self, arrays: T) -> T:
        """Copy arrays to the host. Every host must call it."""
        return self.fetch_later(arrays)()

    def fetch_later[T](self, arrays: T) -> Callable[[], T]:
        """Start `fetch`, so that it does not queue behind later work. The result waits for it."""
        if self.devices is not None and self.devices.is_multi_process:
            arrays = jax.tree.map(self._from_every_host, arrays)
        leaves, structure = jax.tree.flatten(arrays)
        for leaf in leaves:
            if not isinstance(leaf, np.ndarray):
                leaf.copy_to_host_async()
        return lambda: jax.tree.unflatten(structure, map(np.asarray, leaves))

    def start_fetching(self, array: jax.Array, rank: int) -> Any:
        """Start copying a rank's rows to the host; `np.asarray` waits. Every host must call it."""
        rows = len(array) // self.data
        if self.devices is not None and self.devices.is_multi_process:
            return self.fetch(array)[rank * rows : (rank + 1) * rows]
        shards = array.addressable_shards
        own = next(shard.data for shard in shards if (shard.index[0].start or 0) == rank * rows)
        own.copy_to_host_async()
        return own

    def _from_every_host(self, array: jax.Array) -> Any:
        """All-gather, in pieces if it is large: all ranks' logits would not fit on one device."""
        if isinstance(array, np.ndarray) or array.is_fully_replicated:
            return array
        copy, rows = _copier(self.sharding(WHOLE)), len(array) // self.data
        if array.nbytes <= _MOST_GATHERED:
            return copy(array)
        step = math.gcd(rows, 32)
        starts = (np.full(self.data, start, np.int32) for start in range(0, rows, step))
        parts = [np.asarray(copy(_some_rows(self, array, start, count=step))) for start in starts]
        by_rank = [part.reshape(self.data, step, -1) for part in parts]
        return np.concatenate(by_rank, 1).reshape(array.shape)

    def copy[T](self, array: T, spec: PartitionSpec) -> T:
        """A copy with another sharding. It may be abstract. Every host must call it."""
        if isinstance(array, jax.ShapeDtypeStruct):
            return self.abstract(array, spec)
        return jax.block_until_ready(_copier(self.sharding(spec))(array))

    def abstract[T](self, arrays: T, spec: PartitionSpec = BY_RANK) -> T:
        """Stand-ins with these arrays' shapes, to compile for."""
        sharding = self.sharding(spec)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays
        )

    def zeros[T](self, abstract: T, spec: PartitionSpec = BY_RANK) -> T:
        return jax.tree.map(lambda a: _filler(self.sharding(spec))(a.shape, a.dtype), abstract)


@functools.cache
def _copier(sharding: NamedSharding) -> Any:
    return jax.jit(lambda array: array, out_shardings=sharding)


@functools.cache
def _filler(sharding: NamedSharding | None) -> Any:
    if sharding is None:
        return jnp.zeros
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)


ONE_DEVICE = DeviceMesh()


class PerRank:
    """A compiled function of one rank's arrays. It is called with the mesh first.

    Keyword arguments are static. `out` has the specs of its results.
    """

    def __init__(
        self, function: Callable[..., Any], out: Any = BY_RANK, **jit_options: Any
    ) -> None:
        self._function, self._out, self._options = function, out, jit_options
        self.compiled = functools.cache(self._compile)

    def __call__(self, mesh: DeviceMesh, /, *arrays: Any, **static: Any) -> Any:
        return self.compiled(mesh, **static)(*arrays)

    def _compile(self, mesh: DeviceMesh, /, **static: Any) -> Any:
        def mapped(*arrays: Any) -> Any:
            return mesh.map(functools.partial(self._function, **static), *arrays, out=self._out)

        mapped.__name__ = self._function.__name__.lstrip("_")
        return jax.jit(mapped, out_shardings=mesh.shardings(self._out), **self._options)


def per_rank(**jit_options: Any) -> Callable[[Callable[..., Any]], PerRank]:
    return functools.partial(PerRank, **jit_options)


@per_rank()
def _some_rows(array: jax.Array, start: jax.Array, count: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start[0], count)
