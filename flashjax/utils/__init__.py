"""Logging, progress bars, notebook output and paths."""
