"""The engine: continuous batching, from a prompt to its outputs. `core.py` has the loop."""
