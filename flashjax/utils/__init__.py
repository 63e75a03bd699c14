"""Logging, progress bars, tables, notebook output and paths."""
