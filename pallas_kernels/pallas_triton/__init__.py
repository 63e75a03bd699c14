"""What the GPU kernels share. Only `configs` is imported before one of them is chosen."""
