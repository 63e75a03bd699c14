"""`jax_triton.triton_call`, with three faults of version 0.4 mended as it is imported."""

import contextlib
import hashlib
import uuid
from pathlib import Path
from typing import Any

import jax
from jax._src.interpreters import partial_eval
from jax_triton import triton_call, triton_lib

__all__ = ["triton_call"]

# Its rule keeps calls whose results are unused, and JAX 0.12.1 cannot call it. JAX's default does.
partial_eval.dce_rules.pop(triton_lib.triton_kernel_call_p, None)

_compile_to_hsaco = triton_lib.compile_ttir_to_hsaco_inplace


def _compile_for_amd(module: Any, backend: Any, options: Any) -> Any:
    def make_ttir(module: Any, metadata: dict[str, Any], options: Any) -> Any:
        metadata.update(vars(options))  # Triton 3.9 looks for some options there.
        return type(backend).make_ttir(module, metadata, options)

    backend.make_ttir = make_ttir
    result = _compile_to_hsaco(module, backend, options)
    result.binary = _lasting_copy(result.binary)
    return result


def _lasting_copy(temporary: str) -> str:
    """On AMD, a JAX program names the file that holds each kernel's code.

    With a new name at each start, JAX's compilation cache would never find the program again.
    """
    folder, code = jax.config.jax_compilation_cache_dir, Path(temporary).read_bytes()
    if folder and "://" not in folder:
        path = Path(folder, "triton", f"{hashlib.sha256(code).hexdigest()[:32]}.hsaco").absolute()
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):  # The cache may be read-only.
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(code)
            return str(partial.replace(path))
    return temporary


triton_lib.compile_ttir_to_hsaco_inplace = _compile_for_amd
