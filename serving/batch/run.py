"""Answering a file of requests, through the server's own protocols."""

import functools
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import grain

from flashjax.utils.log import logger, progress
from serving.batch.files import open_lines, open_results
from serving.errors import ApiError
from serving.protocols import ROUTES, RequestHandler
from serving.protocols.schemas import Object, parse_json
from serving.protocols.served_model import LoadEngine, ServedModel
from serving.settings import ServerConfig

_MOST_HELD = 4096  # Results are written in order, so this many may wait behind a slow one.


class Job(NamedTuple):
    custom_id: Any
    work: RequestHandler | ApiError

    @property
    def finished(self) -> bool:
        return isinstance(self.work, ApiError) or all(s.finish_reason for s in self.work.states)


def run_batch(source: Path, target: Path, settings: ServerConfig, load: LoadEngine) -> None:
    errors = 0
    with open_lines(source) as lines, open_results(target, lines) as results:
        if skipped := results.count:
            logger.info("%s already has %d of the %d results", target, skipped, len(lines))
        if skipped == len(lines):
            return
        served = ServedModel(load(), settings)
        engine, held = served.engine, deque[Job]()
        prepared = grain.MapDataset.source(lines)[skipped:].map(functools.partial(_job, served))
        jobs = iter(prepared.to_iter_dataset(grain.ReadOptions(2, prefetch_buffer_size=16)))
        with progress("Answering", len(lines) - skipped) as advance:
            while results.count < len(lines):
                slots = engine.limits.ranks * engine.limits.max_num_seqs
                room = slots - engine.stats().total.num_waiting
                while room > 0 and len(held) < _MOST_HELD and (job := next(jobs, None)):
                    held.append(job)
                    if isinstance(job.work, RequestHandler):
                        job.work.states = engine.add_requests(job.work.requests)
                        room -= len(job.work.requests)
                engine.step()
                while held and held[0].finished:
                    results.write(record := _record(held.popleft()))
                    errors += record["error"] is not None
                    advance(1)
    logger.info("wrote %d results to %s; %d are errors", len(lines) - skipped, target, errors)


def _job(served: ServedModel, line: bytes) -> Job:
    custom_id = None
    try:
        request = parse_json(line)
        custom_id, url, body = request.get("custom_id"), request.get("url"), request.get("body")
        if str(request.get("method", "POST")).upper() != "POST":
            raise ApiError(400, "method must be POST")
        if not isinstance(url, str) or url not in ROUTES:
            raise ApiError(400, f"url must be one of {', '.join(ROUTES)}")
        if not isinstance(body, dict):
            raise ApiError(400, "body must be a JSON object")
        if body.get("stream"):
            raise ApiError(400, "a batch cannot stream; remove stream")
        # The command names the model, so that one file serves for any.
        return Job(custom_id, ROUTES[url](served, body | {"model": None}))
    except Exception as error:
        return Job(custom_id, ApiError.of(error))


def _record(job: Job) -> Object:
    try:
        if isinstance(job.work, ApiError):
            raise job.work
        response = {"status_code": 200, "request_id": job.work.id, "body": job.work.full_response()}
        return {"custom_id": job.custom_id, "response": response, "error": None}
    except Exception as error:
        fault = ApiError.of(error).body("")["error"]
        described = {"code": fault["code"] or fault["type"], "message": fault["message"]}
        return {"custom_id": job.custom_id, "response": None, "error": described}
