"""Seeing what JAX traces and compiles."""

import contextlib

import jax


@contextlib.contextmanager
def recording_compiles():
    seen = []

    def listen(event, _, **details):
        if event.startswith("/jax/core/compile/"):
            seen.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
