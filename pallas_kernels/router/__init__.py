"""From the router's logits to each token's experts and their weights."""

from jaxtyping import Array, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.router.types import Routing


def route(
    routing: Routing, top_k: int, factor: float, backend: Backend
) -> tuple[Int32[Array, "tokens top_k"], Float32[Array, "tokens top_k"]]:
    """Best first, and ties go to the lowest index. Padding gets -1, and so reads no expert."""
    return backend.implementation("router").route(routing, top_k, factor, backend)
