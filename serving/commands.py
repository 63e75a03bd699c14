"""This package's subcommands of `flashjax`. They import JAX only once they run."""

import dataclasses
import functools
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from flashjax.cli.flags import DEFAULT_OPTIONS, EngineFlags, flag_group
from flashjax.options import DEMO, Options
from flashjax.utils.log import logger
from serving.flags import ServeOptions, ServerFlags, Several
from serving.generation_config import GenerationConfig, log_defaults
from serving.http.flags import HttpFlags
from serving.http.listeners import listen, listen_on_file
from serving.kv_transfer.flags import KVTransferFlags, is_loopback
from serving.launch import line
from serving.launch.translated import VllmFlags
from serving.log_output import server_log
from serving.settings import ServerConfig

if TYPE_CHECKING:
    from flashjax.engine.core import Engine

_HTTP, _SERVER, _OPTIONS, _VLLM = HttpFlags(), ServerFlags(), ServeOptions(), VllmFlags()
_KV_TRANSFER = KVTransferFlags()
_KV_GROUP = flag_group("Prefill/decode disaggregation")


def serve(
    model: str = DEMO,
    *,
    config: Path | None = None,  # `respell` has read it.
    http: Annotated[HttpFlags, Parameter(name="*", group=flag_group("HTTP and logs"))] = _HTTP,
    server: Annotated[ServerFlags, Parameter(name="*", group=flag_group("Server"))] = _SERVER,
    options: Annotated[ServeOptions, Parameter(name="*", group=flag_group("Engine"))] = _OPTIONS,
    transfer: Annotated[KVTransferFlags, Parameter(name="*", group=_KV_GROUP)] = _KV_TRANSFER,
    vllm: Annotated[VllmFlags, Parameter(name="*", group=flag_group("From vLLM"))] = _VLLM,
    ignored: Annotated[tuple[str, ...], Parameter(name=line.IGNORED, show=False)] = (),
) -> None:
    """Serve OpenAI's and Anthropic's APIs. It takes vLLM's launch lines.

    Args:
        model: A checkpoint's folder, a Hub id, or demo, the bundled toy.
        config: A YAML file of flags, which those on the command line overrule.
    """
    if vllm.hf_token:
        os.environ["HF_TOKEN"] = vllm.hf_token
    with server_log(*http.log_format_and_level()):
        if ignored:
            logger.warning(
                "these flags have no meaning here, and are ignored: %s", ", ".join(ignored)
            )
        vllm.check_tokenizer(model, options.revision)
        keywords = transfer.options(vllm.options(options))
        settings = dataclasses.replace(
            server.settings(model),
            http=http.config(),
            profile_dir=server.profile_dir or vllm.profile_dir(),
        )
        GenerationConfig.read(settings, Path(model))  # Its faults need not wait for the weights.
        if keywords["node_rank"]:
            _engine(model, keywords)  # Follows the first host, and exits with it.

        def load() -> "Engine":
            engine = _engine(model, keywords)
            log_defaults(settings, engine.checkpoint_folder, server.generation_config is not None)
            return engine

        with listen_on_file(http.uds) if http.uds else listen(http.host, http.port) as listener:
            address = (
                "127.0.0.1" if listener.family == socket.AF_UNIX else listener.getsockname()[0]
            )
            settings = dataclasses.replace(settings, kv_transfer=transfer.kv_transfer(address))
            if not (settings.api_keys or is_loopback(address) or http.ssl_cert_reqs == 2):
                logger.warning(
                    "anyone who can reach %s can use the server; set --api-key", http.host
                )

            from serving.http.server import serve as run

            status = run(listener, settings, load, server.shutdown_timeout)
    if status is not None:
        from sharding.multihost import exit_abruptly

        exit_abruptly(status)


serve.respell = line.respell  # type: ignore[attr-defined]


def batch(
    source: Path,
    results: Path,
    /,
    *,
    model: str = DEMO,
    allowed_media_domains: Several = (),
    options: EngineFlags = DEFAULT_OPTIONS,
) -> None:
    """Answer a file of requests in OpenAI's batch format.

    Args:
        source: A request on each line.
        results: Gets a record for each line, in order. A run that was cut short resumes from it.
        model: A checkpoint's folder, a Hub id, or demo, the bundled toy.
        allowed_media_domains: The hosts that image URLs are fetched from.
    """
    from serving.batch.run import run_batch

    keywords = dataclasses.asdict(options)
    load = functools.cache(lambda: _engine(model, keywords))
    if options.nnodes > 1:
        load()  # All hosts must connect, even with nothing to do. Only the first returns.

    settings = ServerConfig(names=(model,), media_domains=allowed_media_domains)
    run_batch(source, results, settings, load, options.lora)


def _engine(model: str, keywords: dict[str, Any]) -> "Engine":
    from flashjax.engine.core import Engine

    return Engine.from_options(model, Options.from_keywords(keywords))
