"""Tensor, context, data and expert parallelism: the mesh, its collectives, and several hosts."""
