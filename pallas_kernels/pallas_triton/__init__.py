"""What the Pallas kernels share. It is imported only when one of them is chosen."""
