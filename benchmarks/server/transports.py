"""The rates of the KV connector's two transports, between two processes on loopback.

    python benchmarks/server/transports.py [MEGABYTES ...]

The time is that of one pull of a buffer that has been offered, with no encoding or checksum. The
transports take turns, and each size has a first round that is not counted. It needs flashjax[nixl].
"""

import gc
import hashlib
import itertools
import multiprocessing
import secrets
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import Literal

import numpy as np

from flashjax.cache.serialization import HostKV, encode
from serving.kv_transfer.transport import Transport, start_transport
from serving.settings import KVTransferConfig

NAMES: tuple[Literal["jax", "nixl"], ...] = "jax", "nixl"
# The full checkpoint's KV cache for a short prompt, and for about 32K, 128K and 1M tokens.
MEGABYTES = 2.9, 32, 120, 890
ROUNDS, SECONDS = 9, 120


def start(key: bytes) -> dict[str, Transport]:
    configs = (KVTransferConfig(role="both", key=key, transport=name) for name in NAMES)
    return {config.transport: start_transport(config) for config in configs}


def prefill_worker(pipe: Connection, key: bytes) -> None:
    transports = start(key)
    while order := pipe.recv():
        name, transfer_id, size = order
        gc.collect()  # JAX frees the last buffer only now.
        buffer = encode(HostKV([np.full(size, transfer_id % 256, np.uint8)]), bytes(32))
        transports[name].offer(transfer_id, [buffer], SECONDS)
        pipe.send((transports[name].address, len(buffer), buffer[-32:].tobytes()))


def main(*megabytes: str) -> None:
    key, context = secrets.token_bytes(32), multiprocessing.get_context("spawn")
    pipe, its_pipe = context.Pipe()
    process = context.Process(target=prefill_worker, args=(its_pipe, key), daemon=True)
    process.start()
    its_pipe.close()
    transports, ids = start(key), itertools.count()

    def pull_seconds(name: str, size: int) -> float:
        pipe.send((name, transfer_id := next(ids), size))
        address, length, checksum = pipe.recv()
        gc.collect()
        began = time.perf_counter()
        (buffer,) = transports[name].pull(address, transfer_id, [length], SECONDS)
        seconds = time.perf_counter() - began
        assert hashlib.sha256(buffer[:-32].data).digest() == checksum, f"{name} changed the data"
        return seconds

    for size in (int(float(each) * 1e6) for each in megabytes or MEGABYTES):
        rounds = [[pull_seconds(name, size) for name in NAMES] for _ in range(1 + ROUNDS)]
        line = f"{size / 1e6:6.1f} MB"
        for name, times in zip(NAMES, zip(*rounds[1:], strict=True), strict=True):
            median = statistics.median(times)
            spread = f"{min(times) * 1e3:.1f} to {max(times) * 1e3:.1f}"
            line += f" | {name}: {size / median / 1e9:.2f} GB/s, {median * 1e3:.1f} ms ({spread})"
        print(line, flush=True)
    pipe.send(None)
    process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
