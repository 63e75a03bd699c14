"""This package's subcommands of `flashjax`. They import JAX only once they run."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from flashjax.cli.flags import DEFAULT_OPTIONS, EngineFlags, flag_group
from flashjax.options import DEMO, Options
from flashjax.utils.log import logger
from serving.flags import ServeOptions, ServerFlags, Several, UnusedFlags, VllmFlags
from serving.kv_transfer.flags import KVTransferFlags, is_loopback
from serving.settings import ServerConfig

if TYPE_CHECKING:
    from flashjax.engine.core import Engine

_SERVER, _OPTIONS, _VLLM, _UNUSED = ServerFlags(), ServeOptions(), VllmFlags(), UnusedFlags()
_KV_TRANSFER = KVTransferFlags()
_KV_GROUP = flag_group("Prefill/decode disaggregation")


def serve(
    model: str = DEMO,
    *,
    server: Annotated[ServerFlags, Parameter(name="*", group=flag_group("Server"))] = _SERVER,
    options: Annotated[ServeOptions, Parameter(name="*", group=flag_group("Engine"))] = _OPTIONS,
    transfer: Annotated[KVTransferFlags, Parameter(name="*", group=_KV_GROUP)] = _KV_TRANSFER,
    vllm: Annotated[VllmFlags, Parameter(name="*", group=flag_group("From vLLM"))] = _VLLM,
    unused: Annotated[UnusedFlags, Parameter(name="*", show=False)] = _UNUSED,
) -> None:
    """Serve OpenAI's and Anthropic's APIs.

    Args:
        model: A checkpoint's folder, a Hub id, or demo, the bundled toy.
    """
    settings, keywords = server.settings(model), transfer.options(vllm.options(options))
    unused.give_notice()
    if options.node_rank:
        _engine(model, keywords)  # Follows the first host, and exits with it.

    from serving.http import server as http

    with http.listen(server.host, server.port) as listener:
        address = listener.getsockname()[0]
        settings = dataclasses.replace(settings, kv_transfer=transfer.kv_transfer(address))
        if not settings.api_keys and not is_loopback(address):
            logger.warning("anyone who can reach %s can use the server; set --api-key", server.host)
        http.serve(listener, settings, lambda: _engine(model, keywords), server.shutdown_timeout)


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
