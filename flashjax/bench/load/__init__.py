"""Benchmarks that send requests to an engine or a server."""
