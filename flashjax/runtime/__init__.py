"""Starting JAX, XLA's options, profiling, and the caches of compiled code and tiles."""
