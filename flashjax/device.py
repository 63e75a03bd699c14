"""Starting JAX, and asking how much memory there is."""

import os
from pathlib import Path

import jax
from jax._src.xla_bridge import backends_are_initialized  # It has no public counterpart.
from jax.experimental.compilation_cache import compilation_cache

from flashjax.errors import FlashjaxError, first_line
from flashjax.options import Options
from flashjax.report import logger
from flashjax.saved_tiles import load_tiles
from flashjax.user_cache import cache_folder
from pallas_kernels.backend import Backend
from pallas_kernels.cpp import library
from pallas_kernels.tiles import nearest_gpu
from sharding import hosts
from sharding.mesh import ONE_DEVICE, Mesh

DEFAULT_SHARE = 0.9
_FP8_FROM = 8.9
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CGROUP = Path("/sys/fs/cgroup")


def start_jax(options: Options) -> Backend:
    _claim_gpu_share(options.gpu_memory_utilization)
    if options.nnodes == 1:
        _keep_compiled_code()
    elif not jax.config.jax_compilation_cache_dir:  # Only the first host writes to it.
        logger.info(
            "to keep compiled code, set JAX_COMPILATION_CACHE_DIR to a folder that the hosts share"
        )
    if not backends_are_initialized() and (local := options.layout.size // options.nnodes) > 1:
        chosen = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get(
            "XLA_FLAGS", ""
        )
        if not chosen:  # It matters only where there is no GPU.
            jax.config.update("jax_num_cpu_devices", local)
    if (joined := hosts_of(options)) and joined.met:
        raise FlashjaxError("several hosts can run only one LLM; start them all again for another")
    platform = jax.default_backend()
    if platform == "cpu":
        return _cpu_backend(options)
    if platform == "gpu":
        if options.kernels == "cpp":
            raise FlashjaxError("the cpp kernels are for a CPU; set JAX_PLATFORMS=cpu to use them")
        return _gpu_backend(options)
    raise FlashjaxError(f"flashjax runs on CPUs and GPUs, not on {platform}; set JAX_PLATFORMS=cpu")


def leave_gpus_alone() -> None:
    """For work that only compiles. Starting a GPU would take its memory."""
    if not backends_are_initialized():
        jax.config.update("jax_platforms", "cpu")


def _gpu_backend(options: Options) -> Backend:
    if options.kernels == "xla":
        return Backend("xla", "gpu")
    gpu = jax.local_devices()[0]
    is_amd = "rocm" in gpu.client.platform_version.lower()
    if not is_amd and float(getattr(gpu, "compute_capability", _FP8_FROM)) < _FP8_FROM:
        reason = f"{gpu.device_kind} has no FP8, which came with compute capability {_FP8_FROM}"
        if options.kernels == "pallas":
            raise FlashjaxError(f"kernels is pallas, but {reason}; set it to xla")
        logger.warning("XLA is in use and not the faster Pallas kernels, as %s", reason)
        return Backend("xla", "gpu")
    # Hosts must all compile the same program, and each has a file of its own.
    tuned = load_tiles(gpu.device_kind) if options.nnodes == 1 else {}
    return Backend("pallas", "gpu", nearest_gpu(gpu.device_kind, is_amd), tuple(tuned.items()))


def _cpu_backend(options: Options) -> Backend:
    if options.kernels in ("xla", "pallas"):
        return Backend(options.kernels, "cpu")
    try:
        exact = "float32" in (options.dtype, options.kv_cache_dtype)
        return library.fastest(full_precision=exact)
    except library.Unavailable as reason:
        cure = "install a C++ compiler and run `python -m pallas_kernels.cpp.build`"
        if options.kernels == "cpp":
            raise FlashjaxError(f"kernels is cpp, but {reason}; {cure}") from reason
        logger.warning("XLA is in use and not the faster C++ kernels, as %s; %s", reason, cure)
        return Backend("xla", "cpu")


def hosts_of(options: Options) -> hosts.Hosts | None:
    """The first call joins them."""
    if options.nnodes == 1:
        return None
    try:
        return hosts.join(
            options.master_addr, options.master_port, options.nnodes, options.node_rank
        )
    except (RuntimeError, ValueError, OSError) as error:
        raise FlashjaxError(
            f"cannot join the hosts at {options.master_addr}:{options.master_port} "
            f"({first_line(error)}); check the address, and start before anything else uses JAX"
        ) from error


def make_mesh(options: Options) -> Mesh:
    """From the same number of each host's devices."""
    layout, each = options.layout, options.layout.size // options.nnodes
    devices = []
    for host in range(options.nnodes):
        own = jax.local_devices(host if options.nnodes > 1 else None)
        if len(own) < each:
            raise FlashjaxError(
                f"`{layout.flags}` needs {each} devices on each host, but JAX has {len(own)} "
                f"({own[0].device_kind}); lower it, or for a CPU set JAX_NUM_CPU_DEVICES={each}"
            )
        devices += own[:each]
    if options.mm_encoder_tp_mode == "weights" and layout.tensor > 1:
        logger.info("mm_encoder_tp_mode is weights, but the vision tower runs data-parallel")
    return Mesh.of(layout, devices)


def _claim_gpu_share(share: float | None) -> None:
    """JAX reads its share of each GPU from the environment, once, as it starts."""
    variable = next((name for name in _SHARE_VARIABLES if os.environ.get(name)), None)
    if not backends_are_initialized():
        if share is not None or variable is None:
            os.environ[variable or _SHARE_VARIABLES[1]] = str(share or DEFAULT_SHARE)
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
    folder = cache_folder() / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("compiled code will not be kept (%s); set JAX_COMPILATION_CACHE_DIR", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # A step is many executables, most of them quicker to compile than JAX's threshold.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # An earlier compile has settled that there is no cache.


def free_host_memory() -> int:
    """What this process can still take, inside its container's limit if it has one."""
    import psutil  # Timing a GPU needs only the model's own imports.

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


def free_device_memory(mesh: Mesh = ONE_DEVICE) -> int:
    """On the fullest device. A host's CPU devices share its memory."""
    devices = mesh.devices.local_devices if mesh.devices else jax.local_devices()[:1]
    stats = [device.memory_stats() or {} for device in devices]
    if all("bytes_limit" in each for each in stats):
        free = min(int(each["bytes_limit"] - each["bytes_in_use"]) for each in stats)
    else:
        free = free_host_memory() // len(devices)
    return hosts.least(free) if mesh.devices else free
