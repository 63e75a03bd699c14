"""JAX's persistent compilation cache."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache
from jax._src import path as jax_path
from jax.experimental.compilation_cache import compilation_cache

from flashjax.errors import first_line
from flashjax.options import Options
from flashjax.utils.log import logger
from flashjax.utils.paths import cache_folder

MOST_BYTES = 8 * 2**30
# A Pallas kernel holds its source's paths, and so they would be part of its key.
_INSTALL_FOLDER = r"^.*/(?=(pallas_kernels|flashjax|sharding|serving)/)"
_read_entry = jax_cache.get_executable_and_time


def set_up(options: Options, on_gpu: bool) -> None:
    """Enable the compilation cache, unless the user has configured or disabled it."""
    config = jax.config
    jax_cache.get_executable_and_time = _read_or_remove  # JAX has no public hook for this.
    if not config.values["jax_hlo_source_file_canonicalization_regex"]:
        config.update("jax_hlo_source_file_canonicalization_regex", _INSTALL_FOLDER)
    if on_gpu and options.a_rank_spans_hosts:
        # These hosts autotune together, and one that found its code would never join the others.
        logger.info("compiled code is not kept, as the devices of a rank are on several hosts")
        config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    if config.jax_compilation_cache_dir or not config.jax_enable_compilation_cache:
        return
    if options.nnodes > 1:  # Only the first host writes to it.
        logger.info(
            "to keep compiled code, set JAX_COMPILATION_CACHE_DIR to a folder that the hosts share"
        )
        return
    folder = _own_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("compiled code will not be kept (%s); set JAX_COMPILATION_CACHE_DIR", error)
        return
    trim(folder, MOST_BYTES)
    config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # A step is many executables, most of them quicker to compile than JAX's threshold.
        config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # An earlier compile has settled that there is no cache.


def local_folder() -> Path | None:
    """The folder for files that go with the compilation cache, or None if that is disabled."""
    if not jax.config.jax_enable_compilation_cache:
        return None
    chosen = jax.config.jax_compilation_cache_dir
    return Path(chosen) if chosen and "://" not in str(chosen) else _own_folder()


def trim(folder: Path, most: int) -> None:
    """Evict the least recently used entries. JAX's own limit scans the folder on each write."""
    with contextlib.suppress(OSError):  # Another process is trimming it.
        entries = [(path, path.stat()) for path in folder.glob("*-cache")]
        for path, stat in sorted(entries, key=lambda e: -max(e[1].st_atime, e[1].st_mtime)):
            if (most := most - stat.st_size) < 0:
                path.unlink()


def _read_or_remove(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
    """JAX writes an entry in place and never over another, so a damaged one would stay for good."""
    try:
        return _read_entry(cache_key, *arguments, **keywords)
    except Exception as error:
        if not jax.config.values["jax_raise_persistent_cache_errors"]:
            entry = jax_path.Path(jax.config.jax_compilation_cache_dir) / f"{cache_key}-cache"
            with contextlib.suppress(OSError):  # In a read-only folder, JAX gives its warning.
                entry.unlink()
                logger.info("%s is damaged (%s), and is compiled again", entry, first_line(error))
                return None, None
        raise


def _own_folder() -> Path:
    return cache_folder() / "xla"
