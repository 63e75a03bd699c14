"""KV cache offloading, to host memory and to disk."""
