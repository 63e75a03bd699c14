"""Compiling kernels for GPUs that are not there. It needs the `offline` dependency group."""
