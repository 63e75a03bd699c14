"""The C++ kernels for CPUs, and how JAX calls them. Each operation's folder has a `cpp.py`."""
