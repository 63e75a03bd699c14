"""Which tokens each step runs, and who holds the KV cache. It imports no JAX and no runner."""
