"""flashjax: the JAX engine for DeepSeek-V4.1-Flash.

The names exported here are the public interface. They load on first use, so importing the
package is instant and does not start JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flashjax.api import LLM, add_lora, generate, load, load_lora, save, save_lora
    from flashjax.completion import Completion
    from flashjax.errors import FlashjaxError
    from flashjax.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "Completion",
    "FlashjaxError",
    "SamplingParams",
    "add_lora",
    "generate",
    "load",
    "load_lora",
    "save",
    "save_lora",
]

_MODULES = dict.fromkeys(__all__, "api")
_MODULES.update(Completion="completion", FlashjaxError="errors", SamplingParams="sampling_params")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'flashjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flashjax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
