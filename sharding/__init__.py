"""Tensor, data and expert parallelism: the mesh, its collectives, and multi-host serving."""
