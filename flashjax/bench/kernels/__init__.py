"""Timing, autotuning and ahead-of-time compilation of the kernels."""
