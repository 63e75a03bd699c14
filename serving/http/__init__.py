"""The HTTP server: its routes, authentication and responses."""
