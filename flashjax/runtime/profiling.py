"""XLA profiles, for XProf and Perfetto."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax

from flashjax.errors import FlashjaxError, first_line, require
from flashjax.utils.log import logger

_KEEP_BUFFERS = "xla_enable_command_buffers_during_profiling"


@contextlib.contextmanager
def profile(folder: str | os.PathLike[str]) -> Iterator[None]:
    require(isinstance(folder, str | os.PathLike) and folder, "folder", folder, "a path")
    path = Path(folder).expanduser()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Every Python call would bury the phases, and slow them.
    try:
        path.mkdir(parents=True, exist_ok=True)
        jax.profiler.start_trace(path, create_perfetto_trace=True, profiler_options=options)
    except (OSError, RuntimeError) as error:
        raise FlashjaxError(
            f"cannot start a profile in {path} ({first_line(error)}); "
            "end any that is running, and name a folder that can be written"
        ) from error
    if jax.default_backend() == "gpu" and _KEEP_BUFFERS not in os.environ.get("XLA_FLAGS", ""):
        logger.info(
            "XLA turns command buffers off in a profile, so it shows gaps that serving lacks; "
            f"XLA_FLAGS=--{_KEEP_BUFFERS}=true keeps them"
        )
    try:
        yield
    finally:
        jax.profiler.stop_trace()
        logger.info(
            "profile written; run `xprof %s`, or open its perfetto_trace.json.gz in Perfetto", path
        )
