"""The NIXL transport, host to host.

A decode worker claims an offer on the prefill worker's side channel, and names a staging buffer of
two slots. The prefill worker WRITEs a chunk to one slot while the decode worker empties the other.
An empty message says that a slot is full, or in the other direction that it is free again.
"""

import atexit
import struct
import time
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flashjax.cache.serialization import Bytes
from flashjax.errors import explaining
from flashjax.utils.log import logger
from serving.kv_transfer import side_channel
from serving.kv_transfer.flags import is_loopback
from serving.kv_transfer.nixl_agents import AgentPool, Receiver, Sender

_SLOTS, _SLOT_BYTES = 2, 8 * 2**20
# The transfer id, the seconds that it may take, and the staging buffer's address and slot size.
# The receiver's NIXL metadata follows.
_CLAIM = struct.Struct("<QdQQ")


class _Offer(NamedTuple):
    buffers: Sequence[Bytes]
    expires: float


class NixlTransport:
    def __init__(self, ip: str, key: bytes) -> None:
        self._key, self._closing, loopback = key, False, is_loopback(ip)
        self._offers: dict[int, _Offer] = {}
        fix = "check the UCX_ variables, or unset them"
        with explaining("NIXL cannot start its UCX back end", fix, OSError):
            self._senders = AgentPool(lambda: Sender(loopback))
            self._receivers = AgentPool(lambda: Receiver(loopback, _SLOTS * _SLOT_BYTES))
        with explaining(f"the KV connector cannot listen on {ip}", "check --kv-ip", OSError):
            self._listener = side_channel.Listener(ip, key, self._serve)
        self.address = self._listener.address
        atexit.register(self.close)  # A thread that is inside NIXL as Python exits may abort it.

    def offer(self, transfer_id: int, buffers: Sequence[Bytes], seconds: float) -> None:
        self._offers[transfer_id] = _Offer(buffers, time.monotonic() + seconds)

    def pull(
        self, address: str, transfer_id: int, sizes: Sequence[int], seconds: float
    ) -> list[Bytes]:
        with (
            side_channel.connect(address, self._key, seconds) as channel,
            self._receivers.borrow() as receiver,
        ):
            slots = np.split(receiver.staging, _SLOTS)
            claim = _CLAIM.pack(transfer_id, seconds, slots[0].ctypes.data, _SLOT_BYTES)
            channel.send(claim + receiver.metadata)
            if offered := channel.receive():
                if offered != _packed(sizes):
                    raise OSError("it has other sizes than its handle says")
                try:
                    return _receive(channel, slots, sizes)
                except OSError as error:
                    traceback.clear_frames(error.__traceback__)  # Or it keeps the buffers.
                    raise
        raise OSError("it has expired, or was claimed already")  # Here, so the receiver is kept.

    def sweep(self) -> None:
        for transfer_id, offer in self._offers.copy().items():
            if time.monotonic() > offer.expires:
                self._offers.pop(transfer_id, None)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closing = True
        self._listener.close()
        self._senders.close()
        self._receivers.close()

    def _serve(self, channel: side_channel.SideChannel) -> None:
        claim = channel.receive()
        transfer_id, seconds, staging, slot_bytes = _CLAIM.unpack_from(claim)
        channel.deadline = time.monotonic() + seconds
        # From here this call owns the offer, so neither its expiry nor another claim can free it.
        if (offer := self._offers.pop(transfer_id, None)) is None:
            channel.send()
            return
        channel.send(_packed([len(buffer) for buffer in offer.buffers]))

        def gives_up() -> bool:
            return self._closing or time.monotonic() > channel.deadline

        try:
            with self._senders.borrow() as sender:
                for index, chunk in enumerate(_chunks(offer.buffers, slot_bytes)):
                    if index >= _SLOTS:
                        channel.receive()
                    slot = staging + index % _SLOTS * slot_bytes
                    sender.write(chunk, claim[_CLAIM.size :], slot, gives_up)
                    channel.send()
        except OSError as error:
            logger.warning("sending a KV cache over NIXL failed: %s", str(error))


def _receive(
    channel: side_channel.SideChannel, slots: Sequence[Bytes], sizes: Sequence[int]
) -> list[Bytes]:
    buffers = [np.empty(size, np.uint8) for size in sizes]
    chunks = _chunks(buffers, _SLOT_BYTES)
    for index, chunk in enumerate(chunks):
        channel.receive()
        chunk[:] = slots[index % _SLOTS][: len(chunk)]
        if index + _SLOTS < len(chunks):
            channel.send()
    return buffers


def _chunks(buffers: Sequence[Bytes], size: int) -> list[Bytes]:
    return [buffer[at : at + size] for buffer in buffers for at in range(0, len(buffer), size)]


def _packed(sizes: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(sizes)}Q", *sizes)
