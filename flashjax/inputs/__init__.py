"""From text and messages to token ids and Engram row ids, and back. Nothing here imports JAX."""
