"""Starting JAX on the device that was asked for, and saying why a GPU is not in use.

JAX only logs a plugin's failure, and carries on with the CPU.
"""

import contextlib
import logging
import os
import pkgutil
from importlib import metadata, util
from pathlib import Path

import jax
from jax._src.xla_bridge import backends_are_initialized  # It has no public counterpart.

from flashjax.errors import FlashjaxError, first_line
from flashjax.utils.log import logger

# By the extra that drives it: a GPU's vendor, and the files that its driver makes.
_GPUS = {
    "cuda": ("NVIDIA", ("/dev/nvidiactl", "/dev/nvidia0")),
    "rocm": ("AMD", ("/dev/kfd",)),
}
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/sys/module/amdgpu/version")
_failures: list[str] = []  # JAX starts once, so these hold for the whole process.


def start(device: str) -> None:
    """Start JAX's backend. If the GPU fails to start, JAX is left on the CPU."""
    if device == "cpu" and not backends_are_initialized():
        jax.config.update("jax_platforms", "cpu")
    jax_logger = logging.getLogger("jax._src.xla_bridge")
    jax_logger.addFilter(_note_plugin_failure)
    try:
        jax.default_backend()
    # With JAX_PLATFORMS=cuda and no GPU, JAX fails an assertion.
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error).split(" (you may need")[0].split(" (set JAX_PLATFORMS")[0]
        _failures.append(cause if isinstance(error, RuntimeError) else "it found no device")
        if (listed := jax.config.jax_platforms) and "cpu" not in listed:
            raise FlashjaxError(
                f"JAX cannot start with JAX_PLATFORMS={listed} ({'; '.join(_failures)}); "
                "check the GPU's driver and plugin, or unset it"
            ) from error
        jax.config.update("jax_platforms", "cpu")
    finally:
        jax_logger.removeFilter(_note_plugin_failure)


def refuse_without_plugin(device: str) -> None:
    """Refuse `gpu` if no plugin is installed, which can be told without starting JAX."""
    if device == "gpu" and not _plugins():
        raise FlashjaxError(f"device is gpu, but {_missing_extra() or _no_gpu()}")


def platform_for(device: str) -> str:
    """Return the platform that JAX has started on, or raise if `device` does not allow it."""
    platform = jax.default_backend()
    if platform not in ("cpu", "gpu"):
        raise FlashjaxError(f"flashjax runs on CPUs and GPUs, not on {platform}; set device to cpu")
    if device == "cpu" and platform == "gpu":
        raise FlashjaxError(
            "device is cpu, but JAX has already started on a GPU; make the LLM before anything "
            "else uses JAX, or set JAX_PLATFORMS=cpu"
        )
    if device == "gpu" and platform == "cpu":
        raise FlashjaxError(f"device is gpu, but {unused_gpu() or _no_gpu()}")
    if device == "auto" and (reason := unused_gpu()):
        logger.warning("the GPU is not in use, as %s, or set device to cpu", reason)
    return platform


def unused_gpu() -> str | None:
    """The cause and the fix, if there are signs of a GPU and JAX is on the CPU unasked."""
    if jax.default_backend() != "cpu" or (jax.config.jax_platforms == "cpu" and not _failures):
        return None
    plugins, present = _plugins(), any(map(_has_gpu, _GPUS))
    if not _failures and (reason := _missing_extra()):
        return reason
    if not (plugins or _failures):
        return None
    cause = f" ({'; '.join(_failures)})" if _failures else ""
    hidden = [name for name in _HIDING if os.environ.get(name) in ("", "-1")]
    if hidden:
        fix = f"{hidden[0]} hides every GPU, so unset it"
    elif present:
        fix = "install the extra again, and check that the driver is for CUDA 13, or ROCm is 7.14"
    else:
        fix = "no GPU is visible, so install its driver and give the container its devices"
    return f"JAX's GPU plugin did not start{cause}; {fix}"


def driver_version() -> str:
    versions = [jax.local_devices()[0].client.platform_version]
    for name in _DRIVER_FILES:
        with contextlib.suppress(OSError):
            versions.append(Path(name).read_text().partition("\n")[0])
    return " ".join("; ".join(versions).split())


def package_versions() -> str:
    prefixes = "jax", "flashjax", "flax", "triton", "nvidia-cuda-nvcc"
    found = {
        d.name: d.version for d in metadata.distributions() if (d.name or "").startswith(prefixes)
    }
    return ", ".join(f"{name} {version}" for name, version in sorted(found.items()))


def _missing_extra() -> str | None:
    for extra, (vendor, _) in _GPUS.items():
        if _has_gpu(extra) and not any(extra in plugin for plugin in _plugins()):
            return (
                f"this machine has an {vendor} GPU and JAX has no plugin for it; install "
                f"flashjax with its {extra} extra (`uv run --extra {extra}` in a clone)"
            )
    return None


def _no_gpu() -> str:
    if jax.config.jax_platforms == "cpu":
        return "JAX has been told to use only the CPU; unset JAX_PLATFORMS, or start a new process"
    return "JAX finds none; install the GPU's driver, and flashjax with its cuda or rocm extra"


def _has_gpu(extra: str) -> bool:
    return any(map(os.path.exists, _GPUS[extra][1]))


def _plugins() -> list[str]:
    """The GPU plugins that are installed, found as JAX finds them."""
    names = [entry.value for entry in metadata.entry_points(group="jax_plugins")]
    if (spec := util.find_spec("jax_plugins")) and spec.submodule_search_locations:
        names += [module.name for module in pkgutil.iter_modules(spec.submodule_search_locations)]
    return [name for name in names if any(extra in name for extra in _GPUS)]


def _note_plugin_failure(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]):
        _failures.append(first_line(error)[:300])
    return True
