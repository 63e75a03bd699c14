"""The operands of attention."""

from typing import NamedTuple

from jaxtyping import Array, Float32, Int32

from pallas_kernels.formats import MaybeQuantized
from pallas_kernels.rope import RopeCosSin
from pallas_kernels.split_k import SplitKPartials


class Window(NamedTuple):
    """Sliding-window KV rows, as FP8 or float32. Ids index the flattened rings, and then `own`."""

    rings: MaybeQuantized  # [slots, ring, width]
    own: MaybeQuantized | None  # [tokens, width]: this step's, if they are not in the rings yet.
    ids: Int32[Array, "tokens window"]  # -1 for none.


class Groups(NamedTuple):
    """Compressed KV rows, as FP4/16 or float32. Ids index the flattened pages."""

    pool: MaybeQuantized  # [pages, groups in a page, width]
    ids: Int32[Array, "tokens topk"]  # -1 for none.


class AttentionInput(NamedTuple):
    queries: SplitKPartials  # [tokens, heads, width], before RoPE.
    rope: RopeCosSin
    sink: Float32[Array, " heads"]
    window: Window
    groups: Groups | None
