"""Reading back the experts that the routers chose, for requests that ask for them."""

from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Int32

from flashjax.engine.runner.input_batch import Half
from flashjax.engine.step import RoutedRows


def rows_by_request(
    wanted: Mapping[int, int],
    fetched: Callable[[], Int32[np.ndarray, "rows layers top_k"]],
    decoder: Half,
    slots: np.ndarray | None,
    slots_per_rank: int,
) -> dict[int, RoutedRows]:
    """`wanted` has slot indexes by request id, and `slots` is the state after sampling."""
    rows, found = fetched(), {}
    for key, index in wanted.items():
        # Decoding rows come first in a rank, in the order of their logits.
        if slots is not None and (count := int(slots["num_tokens"][index])):
            first = index // slots_per_rank * decoder.size + slots["first_row"][index]
            found[key] = RoutedRows(int(slots["length"][index]) - count - 1, rows[first:][:count])
    for request, start, end, first in decoder.segments:
        if request.id in wanted:
            found[request.id] = RoutedRows(start, rows[first:][: end - start])
    return found
