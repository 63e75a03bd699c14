"""Several hosts: joining them, a connection from the first to each follower, and losing one."""

import atexit
import functools
import logging
import os
import queue
import secrets
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from sharding.roll_call import roll_call

_logger = logging.getLogger("flashjax")
_GOODBYE = "goodbye"

before_abrupt_exit: list[Callable[[], None]] = []
"""What `exit_abruptly` calls first."""


@functools.cache
def join(address: str, port: int, count: int, rank: int, seconds: float) -> None:
    """Wait up to `seconds` for all hosts and start `jax.distributed`, before JAX is first used."""
    roll_call(address, port, count, rank, seconds)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        f"{address}:{port}",
        count,
        rank,
        coordinator_bind_address=f"{address}:{port}",
        cluster_detection_method="deactivate",  # Under Slurm, it would keep one GPU of each host.
    )


@functools.cache
def connect(address: str, count: int, rank: int) -> "Hosts":
    """Open the connections between the hosts, after `join`."""
    return Hosts(address, count, rank)


def min_over_hosts(value: int) -> int:
    """The least of the hosts' byte counts, so that they size things alike. All must call it."""
    if jax.process_count() == 1:
        return value
    # JAX's integers have 32 bits.
    return int(multihost_utils.process_allgather(np.int32(value >> 20)).min()) << 20


class Hosts:
    """Owns the connections over which the first host broadcasts each step to the followers.

    The thread that runs the engine sends and receives, and a daemon thread reads each connection.
    If a host vanishes the rest exit, or they would wait for it inside a collective, where nothing
    can interrupt them.
    """

    def __init__(self, address: str, count: int, rank: int) -> None:
        self._rank, self.leads, self._leaving = rank, rank == 0, False
        self.met = self.serving = False
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._connections: dict[int, Connection[Any, Any]] = {}
        if self.leads:
            key = secrets.token_bytes(32)
            with Listener((address, 0), backlog=count, authkey=key) as listener:
                _share(key + int(listener.address[1]).to_bytes(2))
                while len(self._connections) < count - 1:
                    try:
                        connection = listener.accept()
                    except (AuthenticationError, EOFError, ConnectionError):
                        continue
                    self._connections[connection.recv()] = connection
        else:
            shared = _share(bytes(34))
            key, port = shared[:32], int.from_bytes(shared[32:])
            self._connections[0] = Client((address, port), authkey=key)
            self._connections[0].send(rank)
        for other in self._connections:
            threading.Thread(target=self._listen, args=(other,), daemon=True).start()
        atexit.register(self._leave)

    def send(self, message: Any) -> None:
        for other, connection in self._connections.items():
            try:
                connection.send(message)
            except OSError:
                _lost(other)

    def gather[T](self, own: T) -> list[T]:
        """Every host's value, by rank, however long they take. A collective would time out."""
        if not self.leads:
            self.send((self._rank, own))
            return self.receive()
        others = dict(self.receive() for _ in self._connections)
        self.send(every := [own, *(others[rank] for rank in sorted(others))])
        return every

    def barrier(self) -> None:
        """Wait until every host has loaded the model."""
        self.gather(None)
        self.met = True

    def receive(self) -> Any:
        """The next message, or None once the first host has left in good order."""
        return self._inbox.get()

    def _leave(self) -> None:
        if self.leads and self.serving:
            self._leaving = True
            self.send(_GOODBYE)
        elif not self._leaving:  # JAX would wait for the others, and they for this one.
            exit_abruptly(1)

    def _listen(self, other: int) -> None:
        try:
            while (message := self._connections[other].recv()) != _GOODBYE:
                self._inbox.put(message)
            self._leaving = True
            self._inbox.put(None)
        except (EOFError, OSError):
            if not self._leaving:
                _lost(other)


def _share(data: bytes) -> bytes:
    return bytes(multihost_utils.broadcast_one_to_all(np.array(list(data), np.int32)).tolist())


def _lost(rank: int) -> NoReturn:
    _logger.error(f"error: the host with --node-rank {rank} was lost; see its log, and restart all")
    exit_abruptly(1)


def exit_abruptly(status: int) -> NoReturn:
    """Exit without unwinding, and without waiting for the device or the other hosts."""
    try:
        for clean_up in before_abrupt_exit:
            clean_up()
        for handler in _logger.handlers:
            handler.flush()
    finally:
        os._exit(status)
