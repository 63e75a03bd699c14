"""From the router's logits to each token's experts and their weights."""

from pallas_kernels.backend import Backend
from pallas_kernels.router.types import Routing
from pallas_kernels.shapes import TopK


def route(routing: Routing, top_k: int, factor: float, backend: Backend) -> TopK:
    """Best first, and ties go to the lowest index. Padding gets -1, and so reads no expert."""
    return backend.implementation("router").route(routing, top_k, factor, backend)
