"""The KV connector, for prefill/decode disaggregation.

A prefill worker exports a prompt's KV cache, and returns a signed handle in `kv_transfer_params`.
The router passes that to a decode worker, which pulls the KV cache, or else runs the prompt itself.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from flashjax.cache.serialization import HostKV, Unreadable, content_tag, decode, encode
from flashjax.engine.core import Engine
from flashjax.engine.output_processor import RequestState
from flashjax.engine.prefix_hash import hash_tokens
from flashjax.engine.request import RemoteKV, Request
from flashjax.runtime import device
from flashjax.utils.log import logger
from serving.errors import ApiError
from serving.kv_transfer.budget import Budget
from serving.kv_transfer.handles import Handle, KVTransferError, Signer
from serving.kv_transfer.transport import start_transport
from serving.metrics import Metrics
from serving.protocols.schemas import Object
from serving.settings import KVTransferConfig

FIELD = "kv_transfer_params"
_THREADS = 16
_MEMORY_SHARE = 0.25  # Of free host memory, for KV transfers in flight.
_PULL_SECONDS, _SLOWEST_BYTES_A_SECOND = 10, 50e6
_QUIET_SECONDS = 10  # Between warnings of one kind.

type FinishHook = Callable[[Sequence[RequestState]], Awaitable[Object]]
"""Returns the fields to add to a non-streaming response, once its sequences have finished."""


class KVConnector:
    """The KV connector of a worker that prefills, decodes or does both.

    It owns the transport and the threads that transfer. The endpoints call `take_params` on an
    input thread, and `begin` on the event loop.
    """

    def __init__(self, engine: Engine, settings: KVTransferConfig, metrics: Metrics) -> None:
        """This is slow: it hashes the weights, and compiles the KV cache copies."""
        self._layout, self._fingerprint = engine.cache_layout, engine.kv_fingerprint
        self._window_bytes = self._layout.bytes_per_window
        self._settings, self._signer = settings, Signer(settings.key)
        self._budget = Budget(device.free_host_memory() * _MEMORY_SHARE)
        self._metrics = metrics.watch_kv_transfer(lambda: self._budget.held)
        self._threads = ThreadPoolExecutor(_THREADS, "kv-transfer")
        self._warned: dict[str, float] = {}
        self.transport = start_transport(settings)
        logger.info(
            "KV transfers use the %s transport, at %s", settings.transport, self.transport.address
        )
        engine.warm_up_kv_copies()

    def take_params(self, content: Object, generates: bool) -> Object | None:
        """Remove `kv_transfer_params` from a request body, and return them."""
        params = content.pop(FIELD, None)
        if not isinstance(params, dict | None):
            raise ApiError(400, f"{FIELD} must be an object", FIELD)
        if params and params.get("do_remote_decode"):
            # The router adds these on every route, and min_tokens may exceed its max_tokens.
            for name in ("min_tokens",) if generates else ("min_tokens", "max_tokens", "stream"):
                content.pop(name, None)
        return params or None

    async def begin(
        self, requests: list[Request], params: Object, streams: bool
    ) -> FinishHook | None:
        """Replace the list's requests with ones that export or import their prompts' KV cache."""
        prefills, role = bool(params.get("do_remote_decode")), self._settings.role
        if role == ("decode" if prefills else "prefill"):
            message = f"this is a {role} worker; check the router's --prefill and --decode"
            raise ApiError(400, message, FIELD)
        if prefills and streams:
            raise ApiError(400, "a KV transfer cannot be streamed; set stream to false", "stream")
        prompts = await asyncio.to_thread(_by_prompt, requests)  # Not behind a stuck pull.
        if prefills:
            exports = {prompt: (first, Future[HostKV]()) for prompt, (first, *_) in prompts.items()}
            for index, future in exports.values():
                requests[index] = dataclasses.replace(requests[index], kv_export=future)
            return functools.partial(self._finish_prefill, exports)
        with self._falling_back():
            remotes = await self._claim(list(prompts), params.get("handle")) if prompts else []
            for indices, remote in zip(prompts.values(), remotes, strict=True):
                for index in indices:
                    requests[index] = dataclasses.replace(requests[index], kv_import=remote)
        return None

    async def _finish_prefill(
        self, exports: dict[bytes, tuple[int, Future[HostKV]]], states: Sequence[RequestState]
    ) -> Object:
        params: Object = {"do_remote_prefill": True, "do_remote_decode": False, "handle": None}
        if exports:
            kvs = await asyncio.gather(*(asyncio.wrap_future(kv) for _, kv in exports.values()))
            cached = [states[index].num_cached_tokens for index, _ in exports.values()]
            with self._falling_back():
                params["handle"] = await self._in_thread(self._offer, list(exports), kvs, cached)
        return {FIELD: params}

    def _offer(self, prompts: list[bytes], kvs: Sequence[HostKV], cached: list[int]) -> str:
        tags = (content_tag(self._fingerprint, prompt) for prompt in prompts)
        size = sum(kv.size for kv in kvs)
        buffers = self._budget.spend(size, lambda: list(map(encode, kvs, tags)))
        sizes, seconds = list(map(len, buffers)), self._settings.expiry_seconds
        nonce = secrets.token_hex(16)
        # A pull that starts at the last moment must still find it.
        self.transport.offer(self._signer.transfer_id(nonce), buffers, seconds + min(seconds, 5))
        address, expires = self.transport.address, time.time() + seconds
        fingerprint, transport = self._fingerprint.hex(), self._settings.transport
        handle = Handle(
            address, nonce, expires, fingerprint, _hash_of(prompts), sizes, cached, transport
        )
        return self._signer.sign(handle)

    async def _claim(self, prompts: list[bytes], signed: Any) -> list[RemoteKV]:
        if signed is None:
            raise KVTransferError("failed", "the prefill worker gave no handle")
        handle = self._signer.verify(signed)
        if handle.transport != self._settings.transport:
            reason = f"the prefill worker uses the {handle.transport} transport"
            raise KVTransferError(
                "mismatched", f"{reason}; give both --kv-transfer-config, or neither"
            )
        if handle.fingerprint != self._fingerprint.hex():
            differ = "weights, dtype, kv_cache_dtype, block_size or decoder_replay"
            raise KVTransferError("mismatched", f"the prefill worker has other {differ}")
        if handle.prompts != _hash_of(prompts):
            raise KVTransferError("mismatched", "its handle is for another prompt")
        if time.time() > handle.expires:
            raise KVTransferError("expired", "its handle has expired; check the workers' clocks")
        seconds = _PULL_SECONDS + sum(handle.sizes) / _SLOWEST_BYTES_A_SECOND
        try:
            async with asyncio.timeout(2 * seconds):  # It may wait for a thread too.
                kvs = await self._in_thread(self._pull, handle, prompts, seconds)
        except (OSError, Unreadable) as error:
            reason = f"pulling from {handle.address} failed: {str(error) or 'it timed out'}"
            raise KVTransferError("failed", reason) from error
        kvs, block = list(map(self._fitted, kvs)), self._layout.block_size
        for kv in kvs:
            self._metrics.tokens.inc(kv.window.end if kv.window else len(kv.pages) * block)
        return [RemoteKV(*pair) for pair in zip(kvs, handle.cached, strict=True)]

    def _pull(self, handle: Handle, prompts: list[bytes], seconds: float) -> list[HostKV]:
        transfer_id = self._signer.transfer_id(handle.nonce)
        pull = functools.partial(
            self.transport.pull, handle.address, transfer_id, handle.sizes, seconds
        )
        buffers = self._budget.spend(sum(handle.sizes), pull)
        tags = (content_tag(self._fingerprint, prompt) for prompt in prompts)
        return [decode(buffer, tag) for buffer, tag in zip(buffers, tags, strict=True)]

    def _fitted(self, kv: HostKV) -> HostKV:
        """Adapt the KV cache if only one worker has a drafter, whose windows come last."""
        pages, window = kv
        assert window is not None
        if len(window.rows) < self._window_bytes:
            return HostKV(pages[: window.end // self._layout.block_size])
        return HostKV(pages, window._replace(rows=window.rows[: self._window_bytes]))

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        """A failed KV transfer is counted and logged, and the request goes on without it."""
        try:
            yield
        except KVTransferError as failure:
            self._metrics.failures(failure.kind).inc()
            if time.monotonic() - self._warned.get(failure.kind, -math.inf) > _QUIET_SECONDS:
                self._warned[failure.kind] = time.monotonic()
                logger.warning("the decode worker computes a prompt itself, because %s", failure)

    async def _in_thread[T](self, job: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, job, *arguments)


def _by_prompt(requests: Sequence[Request]) -> dict[bytes, list[int]]:
    """The indices of the requests that can use a KV transfer, by the hash of their prompt."""
    prompts: dict[bytes, list[int]] = {}
    for index, request in enumerate(requests):
        if request.prompt_length > 1 and not request.skip_prefix_cache:
            prompts.setdefault(hash_tokens(request, 0, request.prompt_length), []).append(index)
    return prompts


def _hash_of(prompts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(prompts)).hexdigest()
