"""Sizes from shapes alone, for the engine, `flashjax plan` and the benchmarks."""
