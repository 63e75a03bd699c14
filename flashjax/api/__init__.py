"""The Python interface."""

from flashjax.api.llm import LLM, generate
from flashjax.api.module import add_lora, load, load_lora, save, save_lora

__all__ = ["LLM", "add_lora", "generate", "load", "load_lora", "save", "save_lora"]
