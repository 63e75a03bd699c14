"""The check that a GPU's kernels pass before they are trusted, and the file that remembers it."""

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path

import jax

import pallas_kernels
from flashjax.config import ModelConfig
from flashjax.errors import FlashjaxError, first_line
from flashjax.kernel_check.compare import compare, describe
from flashjax.model.transformer import ExecutionConfig
from flashjax.options import Options
from flashjax.runtime import compile_cache
from flashjax.runtime.device import hosts_of
from flashjax.runtime.platforms import driver_version, package_versions
from flashjax.utils.log import logger, progress
from pallas_kernels.table import OPERATIONS, Operation

FORMAT = 1
_REPORT = "put the output of `flashjax selftest`, with the same model and flags, in a bug report"

type Faults = dict[Operation, str | None]
"""For each operation that has been checked, what is wrong with its kernel."""


def with_checked_kernels(
    config: ModelConfig, execution: ExecutionConfig, options: Options
) -> ExecutionConfig:
    """`execution`, with a stand-in for each kernel that fails its check on any host."""
    backend, hosts = execution.backend, hosts_of(options)
    if backend.on_cpu and not backend.has_gpu_kernels:  # The tests run these very kernels.
        return execution

    def of_every_host(own: Faults) -> list[Faults]:
        return hosts.gather(own) if hosts else [own]

    path, is_strict = _file_for(config, execution), options.kernels in ("pallas", "triton")
    faults = _read(path)
    # Hosts may wait for one another inside a compile, so they all check the same operations.
    known = of_every_host(faults)
    in_use = [operation for operation in OPERATIONS if not backend.is_reference(operation)]
    if unchecked := [name for name in in_use if not all(name in each for each in known)]:
        logger.info("checking each kernel against its reference, once for this device and model")
        with progress("Checking kernels", len(unchecked)) as advance:
            for operation in unchecked:
                faults |= _check(operation, config, execution, is_strict)
                _write(path, faults)  # Now, as a faulty kernel may leave the GPU unusable.
                if operation not in faults or faults[operation]:
                    _require_a_working_device(operation, faults.get(operation), path)
                advance(1)

    found = {name: fault for each in of_every_host(faults) for name, fault in each.items() if fault}
    again = f" (to check it again, delete {path})" if path else ""
    by_pallas = [operation for operation in backend.triton_for if operation in found]
    for operation in by_pallas or found:
        failure = f"the {backend.kernels_for(operation)} kernel for {operation} failed its check"
        failure += f" ({found[operation]})"
        if is_strict:
            fix = f"set kernels to auto to go on without it{again}, and {_REPORT}"
            raise FlashjaxError(f"{failure}; {fix}")
        instead = "the pallas one" if by_pallas else "its slower reference"
        logger.warning("%s, so %s is in use%s; %s", failure, instead, again, _REPORT)
    if by_pallas:  # Those have yet to be checked.
        execution = dataclasses.replace(execution, backend=backend.without_triton_for(by_pallas))
        return with_checked_kernels(config, execution, options)
    replaced = tuple(operation for operation in OPERATIONS if operation in found)
    return dataclasses.replace(execution, backend=dataclasses.replace(backend, replaced=replaced))


def _check(
    operation: Operation, config: ModelConfig, execution: ExecutionConfig, strict: bool
) -> Faults:
    try:
        failed = next((c for c in compare(operation, config, execution) if not c.passed), None)
    except Exception as error:  # It says nothing of the kernel, so it need not cost the start.
        trouble = f"the kernel for {operation} could not be checked ({describe(error)})"
        if strict:
            fix = f"set kernels to auto to go on, and {_REPORT}"
            raise FlashjaxError(f"{trouble}; {fix}") from error
        logger.warning("%s, and is in use unchecked; %s", trouble, _REPORT)
        return {}
    return {operation: f"{failed.name}: {failed.detail}" if failed else None}


def _require_a_working_device(operation: Operation, fault: str | None, path: Path | None) -> None:
    """After an illegal address, every later call to a GPU fails."""
    try:
        jax.device_get(jax.device_put(1) + 1)
    except Exception as error:
        recorded = fault and path
        fix = "start again, and auto will do without it" if recorded else "use xla kernels"
        raise FlashjaxError(
            f"checking the kernel for {operation} left the device unusable "
            f"({fault or describe(error)}); {fix}, and {_REPORT}"
        ) from error


def _file_for(config: ModelConfig, execution: ExecutionConfig) -> Path | None:
    """The file of check results, named after everything that could change one."""
    if (folder := compile_cache.local_folder()) is None:
        return None
    device, mesh = jax.local_devices()[0], execution.mesh
    facts = [device.device_kind, driver_version(), package_versions(), os.environ.get("XLA_FLAGS")]
    settings = execution.dtype, execution.packed_cache, execution.backend
    facts.append(repr((config, *settings, mesh.parallel.flags)))
    digest = hashlib.sha256(ascii(facts).encode())
    for package in Path(pallas_kernels.__file__).parent, Path(__file__).parent:
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return folder / "kernel-checks" / f"{digest.hexdigest()[:32]}.json"


def _read(path: Path | None) -> Faults:
    """Whatever cannot be read is checked again."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if path and (content := json.loads(path.read_bytes()))["format"] == FORMAT:
            faults = content["faults"]
            return {operation: faults[operation] for operation in OPERATIONS if operation in faults}
    return {}


def _write(path: Path | None, faults: Faults) -> None:
    if path:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"format": FORMAT, "faults": faults}, indent=1))
        except OSError as error:
            logger.warning("the kernels will be checked again next time (%s)", first_line(error))
