"""`flashjax selftest`."""

import contextlib
import os
from pathlib import Path

from flashjax.cli.flags import DEFAULT_OPTIONS, ApiKey, EngineFlags, Model
from flashjax.errors import FlashjaxError, require
from flashjax.options import DEMO, Options
from flashjax.utils.log import logger


def selftest(
    model: Model = DEMO,
    *,
    against: Path | None = None,
    record: str | None = None,
    served_model_name: str | None = None,
    api_key: ApiKey = None,
    options: EngineFlags = DEFAULT_OPTIONS,
) -> None:
    """Check the kernels and the answers on this machine, and print a report for a bug.

    Args:
        against: A recording. Compare the model's logprobs with it, in place of the other checks.
        record: The URL of an OpenAI-compatible server that is trusted to run this model. Its
            replies are printed as a recording, which needs no weights. With --against, they
            are saved there and then compared.
        served_model_name: What that server calls the model, if it has several.
        api_key: That server's key.
    """
    if record is None:
        is_unset = served_model_name is None
        require(is_unset, "--served-model-name", served_model_name, "with --record")
    elif against is None:
        print(_record(model, options, record, served_model_name, api_key))
        return
    else:
        if against.exists() or not os.access(against.parent, os.W_OK):
            raise FlashjaxError(f"--record needs a new file that can be written, and not {against}")
        against.write_text(_record(model, options, record, served_model_name, api_key))
        logger.info("the recording is in %s", against)
    _check(model, options, against)


def _record(model: str, options: Options, url: str, name: str | None, key: str | None) -> str:
    """Record a server's replies, and return them as JSON."""
    from flashjax.bench.load.client import Client
    from flashjax.checkpoint.config_file import read_config
    from flashjax.checkpoint.source import CONFIG, TOKENIZER, Source
    from flashjax.inputs.tokenizer import read_tokenizer
    from flashjax.selftest.prompts import prompts_for
    from flashjax.selftest.recording import record

    require(url.startswith(("http://", "https://")), "--record", url, "an http or https URL")
    require((key or "").isprintable(), "--api-key", "hidden", "printable text")
    client = Client(url, "/v1/chat/completions", key)
    folder = Source(model, options.revision, options.download_dir).folder
    if name is None:
        served = client.models()
        name = model if model in served else served[0]
        if name != model and len(served) > 1:
            raise FlashjaxError(
                f"{url} has several models, {served[:10]!a}; choose one with --served-model-name"
            )
    prompts = prompts_for(read_config(folder / CONFIG), read_tokenizer(folder / TOKENIZER))
    return record(client, name, prompts).to_json()


def _check(model: str, options: Options, against: Path | None) -> None:
    from flashjax.engine.core import Engine
    from flashjax.engine.loader import Loader
    from flashjax.selftest import checks
    from flashjax.selftest.recording import read_recording
    from flashjax.selftest.teacher_forcing import recorded_checks

    recording = read_recording(against) if against else None
    abstract, report = Loader.from_checkpoint(model, options).model, checks.Report()
    checks.check_machine(report, options.device)
    if report.failed:  # The CPU would pass, after a download that was meant for the GPU.
        raise FlashjaxError("the GPU is not in use; fix that, or add --device cpu")
    if recording is None:  # The kernels come first, while the device's memory is still free.
        checks.check_kernels(report, abstract.config, abstract.execution)
    with contextlib.closing(Engine.from_options(model, options)) as engine:
        print(f"<LLM {engine.description}>")
        has_vision = abstract.vision is not None
        if recording:
            listed = recorded_checks(engine, recording, has_vision)
        else:
            listed = checks.answer_checks(engine, has_vision)
        for name, check in listed:
            report.run(name, check)
    for name, reason in recording.refused.items() if recording else ():
        report.add(name, None, f"it was not recorded ({reason})")
    made = report.passed + report.failed
    if not made:
        raise FlashjaxError("no check could be made; see the reasons above")
    if report.failed:
        raise FlashjaxError(f"{report.failed} of {made} checks failed; put the report in a bug")
    skipped = f", and {report.skipped} could not be made" if report.skipped else ""
    print(f"all {made} checks passed{skipped}")
