"""The model's heavy operations: a folder for each, with an XLA reference and its kernels."""
