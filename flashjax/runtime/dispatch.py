"""Launching an executable that takes about a thousand weights, without checking each every time.

`jit` looks at every argument's type, sharding and layout in every call. On eight devices that is
most of what a launch costs the calling thread. This goes below it, to JAX's own executable, so it
relies on the versions of JAX that `pyproject.toml` allows.
"""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jaxlib.xla_client import batched_device_put


class Upload:
    """Copies NumPy arrays to the devices, as a device array like `first`."""

    def __init__(self, first: jax.Array) -> None:
        self._type, self._sharding = jax.typeof(first), first.sharding
        shards = first.addressable_shards
        self._devices, self._parts = [s.device for s in shards], [s.index for s in shards]
        self._is_committed = first.committed

    def __call__(self, array: np.ndarray) -> Any:
        parts = [array[index] for index in self._parts]
        return batched_device_put(
            self._type, self._sharding, parts, self._devices, self._is_committed
        )


class BoundCall:
    """Calls `jitted(weights, *arguments)`, which must keep its unused arguments.

    The first call with a tree of weights and a key is checked in full. After that, the arguments
    for that key must be device arrays of the same types and shardings.
    """

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted
        self._weights: Any = None
        self._leaves: list[jax.Array] = []
        self._launches: dict[Hashable, tuple[Any, Any, Any]] = {}

    def __call__(self, key: Hashable, weights: Any, *arguments: Any) -> Any:
        if weights is not self._weights:
            self._weights, self._leaves, self._launches = weights, jax.tree.leaves(weights), {}
        if key not in self._launches:
            return self._first_call(key, weights, *arguments)
        execute, handlers, structure = self._launches[key]
        results = execute(self._leaves + jax.tree.leaves(arguments))
        return structure.unflatten(results.consume_with_handlers(handlers))

    def _first_call(self, key: Hashable, *arguments: Any) -> Any:
        compiled = self._jitted.lower(*arguments).compile()
        call = compiled._executable.unsafe_call
        has_effects = call.ordered_effects or call.has_unordered_effects or call.has_host_callbacks
        results = compiled(*arguments)
        # Debug callbacks and hoisted constants need operands that only JAX's own path adds.
        if not has_effects and len(call.in_handler.in_shardings) == len(jax.tree.leaves(arguments)):
            handlers = call.out_handler.handlers
            self._launches[key] = call.xla_executable.execute_sharded, handlers, compiled.out_tree
        return results
