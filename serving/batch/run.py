"""Answering a file of requests, through the server's own protocols."""

from pathlib import Path
from typing import Any, NamedTuple

import grain

from flashjax.checkpoint.quick_fingerprint import QuickFingerprint, quick_fingerprint
from flashjax.engine.core import Engine
from flashjax.engine.interrupts import uninterrupted
from flashjax.errors import FlashjaxError
from flashjax.utils.log import Advance, logger, progress
from serving.batch.lines import Lines, open_lines
from serving.batch.provenance import local_fingerprint, model_tag, with_adapter
from serving.batch.results import Results, open_results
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


def run_batch(
    source: Path,
    target: Path,
    settings: ServerConfig,
    load: LoadEngine,
    lora: str | Path | None = None,
) -> None:
    """`lora` is the adapter that `load` gives the model."""
    model, adapted = settings.names[0], with_adapter(lora)
    name = model if lora is None else f"{model} with the adapter {lora}"
    with open_lines(source) as lines, open_results(target, lines) as results:
        provenance, missing = results.provenance, results.missing
        if provenance and (early := local_fingerprint(model)):  # Loading may take many minutes.
            provenance.require(name, adapted(early))
        elif provenance and not missing and provenance.name != name:
            provenance.require(name, adapted(_fingerprint(load())))
        if done := len(lines) - len(missing):
            logger.info("%s already has %d of the %d results", target, done, len(lines))
        if not missing:
            results.begin("")
            results.finish()
            return
        served = ServedModel(load(), settings)
        provenance.require(name, fingerprint := adapted(_fingerprint(served.engine)))
        provenance.warn_if_unsure(name, fingerprint)
        results.begin(tag := model_tag(fingerprint))
        with progress("Answering", len(missing)) as advance:
            errors = _answer(served, lines, results, tag, advance)
        results.finish()
        lines.require_unchanged()
    logger.info("wrote %d results to %s; %d are errors", len(missing), target, errors)


def _fingerprint(engine: Engine) -> QuickFingerprint:
    if engine.checkpoint_folder is None:
        raise FlashjaxError("a batch needs a checkpoint; save the module, and name that folder")
    return quick_fingerprint(engine.checkpoint_folder)


def _answer(served: ServedModel, lines: Lines, results: Results, tag: str, advance: Advance) -> int:
    """Answer the lines that have no result, and return how many gave errors."""
    engine, running, errors = served.engine, dict[int, Job](), 0
    prepared = grain.MapDataset.source(results.missing).map(lambda i: (i, _job(served, lines[i])))
    jobs = iter(prepared.to_iter_dataset(grain.ReadOptions(2, prefetch_buffer_size=16)))

    def admit() -> None:
        room = engine.limits.ranks * engine.limits.max_num_seqs - engine.stats().total.num_waiting
        while room > 0 and (not running or len(running) + len(results.pending) < _MOST_HELD):
            if not (item := next(jobs, None)):
                return
            index, job = item
            if isinstance(job.work, RequestHandler):
                job.work.states = engine.add_requests(job.work.requests)
                room -= len(job.work.requests)
            running[index] = job

    def save_finished() -> None:
        nonlocal errors
        if finished := [index for index, job in running.items() if job.finished]:
            with uninterrupted():
                results.add(records := {i: _record(running.pop(i), tag) for i in finished})
            errors += sum(record["error"] is not None for record in records.values())
            advance(len(records))

    try:
        while results.count < len(lines):
            admit()
            engine.step()
            save_finished()
    except KeyboardInterrupt:  # It is held back until a step ends, which may have finished lines.
        save_finished()
        logger.info("stopped; the same command resumes")
        raise
    finally:
        handlers = (job.work for job in running.values() if isinstance(job.work, RequestHandler))
        engine.abort([state.id for handler in handlers for state in handler.states])
    return errors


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


def _record(job: Job, tag: str) -> Object:
    try:
        if isinstance(job.work, ApiError):
            raise job.work
        body = job.work.full_response()
        response = {"status_code": 200, "request_id": job.work.id + tag, "body": body}
        return {"custom_id": job.custom_id, "response": response, "error": None}
    except Exception as error:
        fault = ApiError.of(error).body("")["error"]
        described = {"code": fault["code"] or fault["type"], "message": fault["message"]}
        return {"custom_id": job.custom_id, "response": None, "error": described}
