"""Starting JAX, and what is kept or set for XLA."""
