"""The KV connector's transport, which moves bytes from one worker to another."""

import datetime
import gc
import time
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import transfer
from jax.sharding import SingleDeviceSharding

from flashjax.cache.serialization import Bytes
from flashjax.errors import explaining, first_line
from serving.settings import KVTransferConfig

_POLL_SECONDS = 0.001
_UNOFFERED = 2**63  # No transfer id is this large.


class Transport(Protocol):
    address: str

    def offer(self, transfer_id: int, buffers: Sequence[Bytes], seconds: float) -> None:
        """Hold the buffers until they are pulled, or for at most this long."""

    def pull(
        self, address: str, transfer_id: int, sizes: Sequence[int], seconds: float
    ) -> list[Bytes]:
        """Raises OSError if they have not all come in this time."""

    def sweep(self) -> None:
        """Called every second or so, to free the buffers that have expired."""


def start_transport(settings: KVTransferConfig) -> Transport:
    if settings.transport == "jax":
        return JaxTransport(settings.ip)
    with explaining("NIXL cannot be loaded", "reinstall flashjax[nixl]", ImportError):
        from serving.kv_transfer.nixl_transport import NixlTransport
    return NixlTransport(settings.ip, settings.key)


class JaxTransport:
    """JAX's transfer server, host to host, so that a waiting KV cache takes no GPU memory."""

    def __init__(self, ip: str) -> None:
        where = f"[{ip}]:0" if ":" in ip else f"{ip}:0"
        fix = "check --kv-ip, and that JAX_PLATFORMS, if set, includes cpu"
        with explaining(f"the KV connector cannot listen on {ip}", fix, RuntimeError, ValueError):
            self._device = jax.local_devices(backend="cpu")[0]
            self._server = transfer.start_transfer_server(self._device.client, where, [where])
        self.address: str = self._server.address()
        self._connections: dict[str, Any] = {}
        self._nothing = jax.device_put(np.zeros(1, np.uint8), self._device)
        self._sweeps, self._busy_until = 0, 0.0

    def offer(self, transfer_id: int, buffers: Sequence[Bytes], seconds: float) -> None:
        arrays = jax.device_put(list(buffers), self._device, may_alias=True)
        self._server.await_pull(transfer_id, arrays, timeout=self._deadline(seconds))

    def pull(
        self, address: str, transfer_id: int, sizes: Sequence[int], seconds: float
    ) -> list[Bytes]:
        deadline, sharding = time.monotonic() + seconds, SingleDeviceSharding(self._device)
        shapes = [jax.ShapeDtypeStruct((size,), np.uint8, sharding=sharding) for size in sizes]
        try:
            if (connection := self._connections.get(address)) is None:
                connection = self._connections[address] = self._server.connect(address)
            arrays = connection.pull(transfer_id, shapes, timeout=self._deadline(seconds))
            for array in arrays:
                while not array.is_ready():
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it had not come after {seconds:.0f} seconds")
                    time.sleep(_POLL_SECONDS)
            return [np.asarray(array) for array in arrays]
        except (RuntimeError, ValueError, TimeoutError) as error:
            self._connections.pop(address, None)  # One that has failed never recovers.
            raise OSError(first_line(error)) from error

    def sweep(self) -> None:
        """Offer a dummy buffer, as JAX checks its deadlines only when it is given a new one."""
        if time.monotonic() < self._busy_until:
            self._sweeps += 1
            now = datetime.datetime.now()
            self._server.await_pull(_UNOFFERED + self._sweeps, [self._nothing], timeout=now)
            gc.collect(0)  # JAX frees the buffers that it aliased only at a collection.

    def _deadline(self, seconds: float) -> datetime.datetime:
        self._busy_until = max(self._busy_until, time.monotonic() + seconds + 10)
        return datetime.datetime.now() + datetime.timedelta(seconds=seconds)
