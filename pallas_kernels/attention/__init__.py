"""Sparse attention over window rows and selected compressed rows."""
