"""Starting JAX, and asking how much memory there is."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.xla_bridge import backends_are_initialized  # It has no public counterpart.
from jax.sharding import SingleDeviceSharding

from flashjax.errors import FlashjaxError, first_line
from flashjax.options import Options
from flashjax.runtime import compile_cache, platforms
from flashjax.runtime.tile_cache import load_tiles
from flashjax.utils.log import logger, size_text, stage
from pallas_kernels import gpus
from pallas_kernels.backend import Backend
from pallas_kernels.cpp import library
from pallas_kernels.defaults import backend_for
from sharding import multihost
from sharding.mesh import ONE_DEVICE, DeviceMesh

DEFAULT_SHARE = 0.9
MOST_SHARE = 0.93  # The CUDA context, NCCL and the kernels' code live outside JAX's pool.
BUILD_CPP = "install a C++ compiler and run `python -m pallas_kernels.cpp.build`"
_SHARD_AUTOTUNING = "xla_gpu_shard_autotuning"
_CLAIM_BYTES = 2**30
_GET_TRITON = "install flashjax with its triton extra, which is for Linux"
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_QUOTA_NAMES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def start_jax(options: Options) -> Backend:
    _claim_gpu_share(options.gpu_memory_utilization)
    if not backends_are_initialized():
        _configure_devices(options)
    if options.nnodes > 1:
        platforms.refuse_without_plugin(options.device)  # Before a wait that may take an hour.
        place = options.master_addr, options.master_port, options.nnodes, options.node_rank
        with _joining(options):
            multihost.join(*place, options.distributed_timeout_seconds)
    platforms.start(options.device)
    if (joined := hosts_of(options)) and joined.met:
        raise FlashjaxError("several hosts can run only one LLM; start them all again for another")
    on_gpu = platforms.platform_for(options.device) == "gpu"
    compile_cache.set_up(options, on_gpu)
    if on_gpu and options.kernels == "cpp":
        raise FlashjaxError("the cpp kernels are for a CPU; set device to cpu to use them")
    return _gpu_backend(options) if on_gpu else _cpu_backend(options)


def _configure_devices(options: Options) -> None:
    flags, local = os.environ.get("XLA_FLAGS", ""), options.layout.size // options.nnodes
    if local > 1 and jax.config.jax_num_cpu_devices <= 0 and "device_count" not in flags:
        jax.config.update("jax_num_cpu_devices", local)  # It matters only where there is no GPU.
    # Hosts that autotune together wait a day for one that found its code in the compile cache.
    # But a rank's devices must round alike, or their top-k choices could differ.
    if options.nnodes > 1 and not options.a_rank_spans_hosts and _SHARD_AUTOTUNING not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{_SHARD_AUTOTUNING}=false".strip()


def _gpu_backend(options: Options) -> Backend:
    gpu = jax.local_devices()[0]
    capability = str(getattr(gpu, "compute_capability", ""))
    if "rocm" in gpu.client.platform_version.lower():
        target = gpus.nearest_amd(f"{gpu.device_kind} {capability}")
    else:
        target = gpus.nearest_nvidia(tenths := round(10 * float(capability)))
        if tenths < gpus.OLDEST_CAPABILITY and options.kernels != "xla":
            reason = f"{gpu.device_kind} has compute capability {capability}, and they need 8.0"
            if options.kernels != "auto":
                raise FlashjaxError(f"kernels is {options.kernels}, but {reason}; set it to xla")
            logger.warning("XLA is in use and not the faster GPU kernels, as %s", reason)
            return Backend("xla", "gpu", target)
    if options.kernels == "xla":
        return Backend("xla", "gpu", target)
    backend = backend_for(target, options.kernels, _may_round(options))
    needs_triton = backend.triton_for or backend.kernels == "triton"
    if needs_triton and not _has_triton(options, "jax_triton"):
        names = " and ".join(backend.triton_for)
        logger.warning("pallas is in use for %s and not the faster triton; %s", names, _GET_TRITON)
        backend = backend.without_triton_for(backend.triton_for)
    # Hosts must all compile the same program, and each has a file of its own.
    tuned = load_tiles(gpu.device_kind) if options.nnodes == 1 else {}
    return dataclasses.replace(backend, tuned=tuple(tuned.items()))


def _has_triton(options: Options, package: str) -> bool:
    if not (found := util.find_spec(package) is not None) and options.kernels == "triton":
        raise FlashjaxError(f"kernels is triton, but {package} is not installed; {_GET_TRITON}")
    return found


def _may_round(options: Options) -> bool:
    dtypes = options.dtype, options.kv_cache_dtype
    return options.activations == "auto" and "float32" not in dtypes


def _cpu_backend(options: Options) -> Backend:
    if options.kernels == "triton":
        _has_triton(options, "triton")
    if options.kernels in ("xla", "pallas", "triton"):
        return Backend(options.kernels, "cpu")
    try:
        return cpp_backend(options)
    except library.Unavailable as reason:
        fix = BUILD_CPP
        if options.kernels == "cpp":
            raise FlashjaxError(f"kernels is cpp, but {reason}; {fix}") from reason
        logger.warning("XLA is in use and not the faster C++ kernels, as %s; %s", reason, fix)
        return Backend("xla", "cpu")


def cpp_backend(options: Options) -> Backend:
    """It raises `library.Unavailable` if the C++ kernels cannot be used."""
    try:
        return library.fastest(full_precision=not _may_round(options))
    except ValueError as error:
        raise FlashjaxError(str(error)) from error


def hosts_of(options: Options) -> multihost.Hosts | None:
    """The connections to the other hosts, or None for one host. JAX must have started."""
    if options.nnodes == 1:
        return None
    with _joining(options):
        return multihost.connect(options.master_addr, options.nnodes, options.node_rank)


@contextlib.contextmanager
def _joining(options: Options) -> Iterator[None]:
    try:
        with stage("Waiting for the other hosts"):
            yield
    except (RuntimeError, ValueError, OSError) as error:
        fix = "check the address and each host's flags, and start before anything else uses JAX"
        if isinstance(error, TimeoutError):
            fix = "start every host with that address, or raise distributed_timeout_seconds"
        raise FlashjaxError(
            f"cannot join the hosts at {options.master_addr}:{options.master_port} "
            f"({first_line(error)}); {fix}"
        ) from error


def make_mesh(options: Options) -> DeviceMesh:
    """Build the mesh from the same number of devices on each host."""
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
    return DeviceMesh.of(layout, devices)


def _claim_gpu_share(share: float | None) -> None:
    """JAX reads its share of each GPU from the environment, once, as it starts."""
    if share is not None and share > MOST_SHARE:
        logger.info(
            f"gpu_memory_utilization={share} is taken as {MOST_SHARE}, to leave NCCL and the "
            f"kernels room; {_SHARE_VARIABLES[1]} sets JAX's share exactly"
        )
        share = MOST_SHARE
    variable = next((name for name in _SHARE_VARIABLES if os.environ.get(name)), None)
    if not backends_are_initialized():
        if share is not None or variable is None:
            os.environ[variable or _SHARE_VARIABLES[1]] = str(share or DEFAULT_SHARE)
    elif share is not None and os.environ.get(variable or "") != str(share):
        logger.warning(
            f"gpu_memory_utilization={share} has no effect, because JAX has already started; "
            f"make the LLM before anything else uses JAX, or set {_SHARE_VARIABLES[1]}"
        )


def free_host_memory() -> int:
    """The bytes that this process can still take, within its container's or job's limit."""
    import psutil  # Timing a GPU needs only the model's own imports.

    free = int(psutil.virtual_memory().available)
    for controller, (limit_file, resident) in _CGROUP_NAMES.items():
        for folder in _own_cgroups(controller):
            with contextlib.suppress(OSError, ValueError, KeyError):  # It has no limit.
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, int((folder / limit_file).read_text()) - int(stats[resident]))
    return free


def cpu_quota() -> int | None:
    """The whole CPUs that a container or job may keep busy, if it has a limit."""
    quotas = []
    for controller, names in _QUOTA_NAMES.items():
        for folder in _own_cgroups(controller):
            with contextlib.suppress(OSError, ValueError):  # It has no limit.
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas += [max(int(quota) // int(period), 1)] if int(quota) > 0 else []
    return min(quotas, default=None)


def _own_cgroups(controller: str) -> list[Path]:
    """Each cgroup that holds this process. Version 2 leaves the controller's name empty."""
    own = Path()
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/")) if controller in controllers.split(",") else own
    return [_CGROUP / controller / folder for folder in (own, *own.parents)]


def free_device_memory(mesh: DeviceMesh = ONE_DEVICE) -> int:
    """The free bytes on the fullest device. A host's CPU devices share its memory."""
    devices = _own_devices(mesh)
    stats = [device.memory_stats() or {} for device in devices]
    if all("bytes_limit" in each for each in stats):
        free = min(int(each["bytes_limit"] - each["bytes_in_use"]) for each in stats)
    else:
        free = free_host_memory() // len(devices)
    return multihost.min_over_hosts(free) if mesh.devices else free


def require_memory_limit(mesh: DeviceMesh) -> None:
    """Refuse a GPU that reports no limit, as its KV cache would be sized from host memory."""
    if not all("bytes_limit" in (gpu.memory_stats() or {}) for gpu in _own_devices(mesh)):
        raise FlashjaxError(
            "JAX does not report how much GPU memory it has; unset XLA_PYTHON_CLIENT_ALLOCATOR, "
            "or set num_pages"
        )


def require_gpu_memory(mesh: DeviceMesh, size: int) -> None:
    """Allocate `size` bytes as a test, since JAX reports its share whatever else is on the GPU."""
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() in ("false", "0"):
        return  # The pool would grow in pieces too small for the KV cache.
    for gpu in _own_devices(mesh):
        taken = []
        try:
            for _ in range(size // _CLAIM_BYTES - 1):
                taken.append(jax.block_until_ready(_filler(gpu)()))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise FlashjaxError(
                f"GPU {gpu.id} has about {size_text(len(taken) * _CLAIM_BYTES)} free, but "
                f"{size_text(size)} is needed, so another process is using it; end that, choose "
                "other GPUs with CUDA_VISIBLE_DEVICES, or lower gpu_memory_utilization"
            ) from None
        finally:
            taken.clear()  # A notebook keeps the traceback.


@functools.cache
def _filler(gpu: Any) -> Any:
    sharding = SingleDeviceSharding(gpu)
    return jax.jit(lambda: jnp.zeros(_CLAIM_BYTES // 4, jnp.uint32), out_shardings=sharding)


def _own_devices(mesh: DeviceMesh) -> list[Any]:
    return mesh.devices.local_devices if mesh.devices else jax.local_devices()[:1]
