"""Running requests by stepping the engine on the caller's thread, as `LLM` and the commands do."""

import contextlib
from collections.abc import Generator, Iterator, Sequence

from flashjax.engine.core import Engine
from flashjax.engine.interrupts import routing_signals
from flashjax.engine.output_processor import RequestState
from flashjax.engine.replies import Job, Piece, Reply
from flashjax.engine.request import Request
from flashjax.utils.log import progress


@contextlib.contextmanager
def running(engine: Engine, requests: Sequence[Request]) -> Iterator[list[RequestState]]:
    """However the block ends, Ctrl-C included, the requests leave the engine."""
    try:
        yield engine.add_requests(requests)
    finally:
        engine.abort(request.id for request in requests)


def run_requests(engine: Engine, requests: Sequence[Request]) -> list[RequestState]:
    with (
        routing_signals(),
        running(engine, requests) as states,
        progress("Generating", len(states)) as advance,
    ):
        uncounted = {state.id for state in states}
        for state in states:
            while not state.finish_reason:
                ended = [o.id for step in engine.step() for o in step.others if o.finish_reason]
                if ended:
                    advance(len(uncounted.intersection(ended)))
                    uncounted.difference_update(ended)
        advance(len(uncounted))  # Those that ended in another thread's steps.
    return states


def stream_reply(engine: Engine, job: Job) -> Generator[Piece]:
    """Closing the generator aborts the request."""
    with running(engine, [job.request]) as (state,):
        reply = Reply(engine, state, job.chat)
        while not (piece := reply.take_piece()) or not piece.completion:
            if piece:
                yield piece
            engine.step()
    yield piece
