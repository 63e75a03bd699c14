"""Starting JAX, and asking how much memory there is."""

import os
from pathlib import Path

import jax
import psutil
from jax._src.xla_bridge import backends_are_initialized  # It has no public counterpart.
from jax.experimental.compilation_cache import compilation_cache

from flashjax.errors import FlashjaxError
from flashjax.options import Options
from flashjax.report import logger
from pallas_kernels.backend import Backend

_DEFAULT_SHARE = 0.9
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CGROUP = Path("/sys/fs/cgroup")


def start_jax(options: Options) -> Backend:
    _claim_gpu_share(options.gpu_memory_utilization)
    _keep_compiled_code()
    platform = jax.default_backend()
    if platform == "cpu":
        return Backend("xla" if options.kernels == "auto" else options.kernels, "cpu")
    if platform == "gpu":
        return Backend("pallas" if options.kernels == "auto" else options.kernels, "gpu")
    raise FlashjaxError(f"flashjax runs on CPUs and GPUs, not on {platform}; set JAX_PLATFORMS=cpu")


def _claim_gpu_share(share: float | None) -> None:
    """JAX reads its share of each GPU from the environment, once, as it starts."""
    variable = next((name for name in _SHARE_VARIABLES if os.environ.get(name)), None)
    if not backends_are_initialized():
        if share is not None or variable is None:
            os.environ[variable or _SHARE_VARIABLES[1]] = str(share or _DEFAULT_SHARE)
    elif share is not None and os.environ.get(variable or "") != str(share):
        logger.warning(
            "gpu_memory_utilization=%s has no effect, because JAX has already started; "
            "make the LLM before anything else uses JAX, or set %s",
            share,
            _SHARE_VARIABLES[1],
        )


def _keep_compiled_code() -> None:
    """Turn on JAX's cache on disk, unless the user has set it up or turned it off."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "flashjax" / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("compiled code will not be kept (%s); set JAX_COMPILATION_CACHE_DIR", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # A step is many executables, most of them quicker to compile than JAX's threshold.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()  # An earlier compile has settled that there is no cache.


def free_host_memory() -> int:
    """What this process can still take, inside its container's limit if it has one."""
    free = int(psutil.virtual_memory().available)
    for limit_file, stat_file, resident in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        try:
            stats = dict(line.split() for line in (_CGROUP / stat_file).read_text().splitlines())
            free = min(free, int((_CGROUP / limit_file).read_text()) - int(stats[resident]))
        except (OSError, ValueError, KeyError):  # The other version of cgroups, or no limit.
            continue
    return free


def free_device_memory() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if not stats or "bytes_limit" not in stats:
        return free_host_memory()
    return int(stats["bytes_limit"] - stats["bytes_in_use"])
