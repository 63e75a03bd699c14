"""NIXL agents, each of which does one KV transfer at a time.

Three facts about NIXL's UCX back end shape them:

- A transfer cannot be cancelled, and over TCP nothing checks that its memory is still registered.
  Only the end of an agent stops it, so an agent whose transfer fails is closed.
- A peer's memory can be forgotten only with its connection, whose socket then stays open. So a
  receiver has one staging buffer for life, and its metadata never changes.
- Over TCP, a process may abort if a peer dies while READing from it. So the sender WRITEs.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# NIXL's Python wrapper logs to standard output, and makes the progress thread spin.
from nixl_cu13 import _bindings as nixl

from flashjax.cache.serialization import Bytes
from flashjax.errors import first_line

_ERRORS = (RuntimeError, *(kind for name, kind in vars(nixl).items() if name.endswith("Error")))
_IDLE_MICROSECONDS = 100_000  # The progress thread sleeps this long, unless traffic wakes it.
_POLL_SECONDS = 0.0002
_MOST_IDLE_AGENTS, _MOST_PEERS = 8, 128


class _AsOSError:
    """A class, as a generator would put the error in a cycle, which keeps the callers' buffers."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, _ERRORS):
            raise OSError(first_line(error)) from error


class Agent:
    """Its methods raise OSError."""

    def __init__(self, loopback: bool) -> None:
        os.environ.setdefault("UCX_LOG_FILE", "stderr")  # The first agent loads UCX.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        with _AsOSError():
            self._nixl = nixl.nixlAgent(f"flashjax-{secrets.token_hex(16)}", config)
            self._nixl.createBackend("UCX", {"engine_config": ucx_config(loopback)})

    @property
    def is_reusable(self) -> bool:
        return True

    def close(self) -> None:
        del self._nixl  # This is the only reference, so its connections end here.


class Receiver(Agent):
    """Senders write to its staging buffer, and its progress thread does the rest."""

    def __init__(self, loopback: bool, staging_bytes: int) -> None:
        super().__init__(loopback)
        self.staging = np.zeros(staging_bytes, np.uint8)
        with _AsOSError():
            self._nixl.registerMem(_registration(self.staging), [])
            self.metadata: bytes = self._nixl.getLocalMD()


class Sender(Agent):
    def __init__(self, loopback: bool) -> None:
        super().__init__(loopback)
        self._peers: dict[bytes, bytes] = {}  # Their names, by their metadata.

    @property
    def is_reusable(self) -> bool:
        """Receivers come and go, and only the end of this agent frees all that they leave."""
        return len(self._peers) < _MOST_PEERS

    def write(
        self, chunk: Bytes, metadata: bytes, pointer: int, gives_up: Callable[[], bool]
    ) -> None:
        """Write to a receiver's memory. If this fails, keep the chunk until after `close`."""
        with _AsOSError():
            if (peer := self._peers.get(metadata)) is None:
                peer = self._peers[metadata] = self._nixl.loadRemoteMD(metadata)
            self._nixl.registerMem(registration := _registration(chunk), [])
            regions = (_region(at, len(chunk)) for at in (chunk.ctypes.data, pointer))
            request = self._nixl.createXferReq(nixl.NIXL_WRITE, *regions, peer, "", [])
            try:
                status = self._nixl.postXferReq(request, "")
                while status != nixl.NIXL_SUCCESS:
                    if gives_up():
                        raise TimeoutError("timed out")
                    time.sleep(_POLL_SECONDS)
                    status = self._nixl.getXferStatus(request)
            finally:
                self._nixl.releaseXferReq(request)
            self._nixl.deregisterMem(registration, [])


class AgentPool[A: Agent]:
    """Keeps the agents whose transfers ended well, as it takes a while to start one."""

    def __init__(self, start: Callable[[], A]) -> None:
        self._start, self._idle, self._lock = start, [start()], threading.Lock()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[A]:
        """After the block, however it ends, nothing of its transfer is in flight."""
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        agent, kept = idle or self._start(), False
        try:
            yield agent
            with self._lock:
                if kept := agent.is_reusable and len(self._idle) < _MOST_IDLE_AGENTS:
                    self._idle.append(agent)
        finally:
            if not kept:
                agent.close()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


def ucx_config(loopback: bool) -> str:
    """UCX listens on every interface by default, which a worker on loopback must not."""
    chosen = {"UCX_TLS", "UCX_NET_DEVICES"} & os.environ.keys()
    return "TLS=tcp,NET_DEVICES=lo" if loopback and not chosen else ""


def _registration(buffer: Bytes) -> Any:
    return nixl.nixlRegDList(nixl.DRAM_SEG, [(buffer.ctypes.data, len(buffer), 0, "")])


def _region(pointer: int, size: int) -> Any:
    return nixl.nixlXferDList(nixl.DRAM_SEG, [(pointer, size, 0)])
