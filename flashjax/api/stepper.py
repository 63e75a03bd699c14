"""Stepping the engine on a thread for `LLM`'s coroutines, so that the event loop stays free."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from flashjax.completion import Completion
from flashjax.engine.core import Engine
from flashjax.engine.output_processor import RequestState
from flashjax.engine.replies import Job, Reply
from flashjax.engine.sync_engine import running


class _Waiter(NamedTuple):
    state: RequestState
    streams: bool  # If so, a token wakes it. Otherwise only the end does.
    future: Future[None]


class Stepper:
    """Its thread lives for as long as a coroutine, on any loop, is waiting."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._waiters: list[_Waiter] = []
        self._is_running = False

    async def complete(self, jobs: Sequence[Job]) -> list[Completion]:
        completions = []
        with running(self._engine, [job.request for job in jobs]) as states:
            for job, state in zip(jobs, states, strict=True):
                await self._wait(state, streams=False)
                completions.append(Reply(self._engine, state, job.chat).completion())
        return completions

    async def stream(self, job: Job) -> AsyncGenerator[str]:
        with running(self._engine, [job.request]) as (state,):
            reply = Reply(self._engine, state, job.chat)
            while not state.is_read_to_end:
                await self._wait(state, streams=True)
                if (piece := reply.take_piece()) and piece.text:
                    yield piece.text

    async def _wait(self, state: RequestState, streams: bool) -> None:
        if _is_ready(waiter := _Waiter(state, streams, Future())):
            return await asyncio.sleep(0)
        with self._lock:
            self._waiters.append(waiter)
            if not self._is_running:
                threading.Thread(target=self._run, name="flashjax-steps").start()
                self._is_running = True
        await asyncio.wrap_future(waiter.future)

    def _run(self) -> None:
        while self._is_wanted():
            try:
                self._engine.step()
            except BaseException as error:
                with self._lock:
                    failed, self._waiters = self._waiters, []
                for waiter in failed:
                    with contextlib.suppress(InvalidStateError):  # It was cancelled.
                        waiter.future.set_exception(error)

    def _is_wanted(self) -> bool:
        """Wake those that are ready, and say whether any are left."""
        with self._lock:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if _is_ready(waiter):
                    with contextlib.suppress(InvalidStateError):
                        waiter.future.set_result(None)
                elif not waiter.future.cancelled():
                    self._waiters.append(waiter)
            self._is_running = bool(self._waiters) and threading.main_thread().is_alive()
            return self._is_running


def _is_ready(waiter: _Waiter) -> bool:
    state, streams, _ = waiter
    return bool(state.finish_reason) or (streams and len(state.token_ids) > state.num_read_tokens)
