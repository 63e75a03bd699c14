"""Running a model whose routed experts are on the host, and only some of them on the device."""
