"""The operands of attention."""

from typing import NamedTuple

from jaxtyping import Array, Int32

from pallas_kernels.formats import Stored


class Window(NamedTuple):
    """Rows as FP8 or float32. An id counts through every slot's ring, and then through `own`."""

    rings: Stored  # [slots, ring, width]
    own: Stored | None  # [tokens, width]: this step's, if they are not in the rings yet.
    ids: Int32[Array, "tokens window"]  # -1 for none.


class Groups(NamedTuple):
    """Compressed rows as FP4/16 or float32. An id counts through every page."""

    pool: Stored  # [pages, groups in a page, width]
    ids: Int32[Array, "tokens topk"]  # -1 for none.
