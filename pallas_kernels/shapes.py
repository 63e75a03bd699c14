"""Names for the array types that many signatures share."""

from jaxtyping import Array, Float, Float32, Int32

type Hidden = Float[Array, "tokens hidden"]
type HiddenF32 = Float32[Array, "tokens hidden"]
type Residual = Float[Array, "tokens copies hidden"]
type CopyWeights = Float32[Array, "tokens copies"]  # A weight for each copy of the residual.
type Heads = Float[Array, "tokens heads width"]
type Grouped = Float[Array, "tokens groups inner"]  # A matmul's input,
type Projected = Float32[Array, "tokens out"]  # and its result.
type TopKIds = Int32[Array, "tokens top_k"]
type TopKWeights = Float32[Array, "tokens top_k"]
type TopK = tuple[TopKIds, TopKWeights]  # The router's choice of experts.
