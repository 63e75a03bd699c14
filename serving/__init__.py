"""The HTTP server, and batch files of its requests."""
