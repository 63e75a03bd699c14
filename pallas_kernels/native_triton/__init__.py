"""What the native Triton kernels share. It needs the `triton` extra."""
