"""The model's sizes, as `config.json` gives them, and each layer's role."""

import dataclasses
import math
from collections.abc import Collection, Iterator

from flashjax.errors import FlashjaxError

_NGRAM_DRAFTS = 5  # The most draft tokens that a model with no drafter verifies at once.


@dataclasses.dataclass(frozen=True)
class Yarn:
    factor: float
    beta_fast: float
    beta_slow: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    patch_size: int
    rope_theta: float
    downsample_ratio: int
    max_image_tokens: int
    min_pixels: int


@dataclasses.dataclass(frozen=True)
class LayerRole:
    """What a layer's attention does. Layers with equal roles share compiled code."""

    ratio: int  # Tokens in a compressed group; 0 for window-only attention.
    writes: bool  # Whether it writes compressed KV and index keys.
    selects: bool  # Whether it runs the indexer.
    chooses_candidates: bool
    uses_candidates: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model's hyperparameters, under their names in `config.json`."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    max_position_embeddings: int
    rms_norm_eps: float
    eos_token_id: tuple[int, ...]
    bos_token_id: int = 0
    image_token_id: int | None = None

    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float

    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_lora_rank: int
    o_groups: int
    sliding_window: int
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: Yarn | None

    compress_ratios: tuple[int, ...]
    kv_source_layer_ids: tuple[int, ...]
    index_source_layer_ids: tuple[int, ...]
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    candidate_source_layer_id: int | None = None
    candidate_topk_blocks: int = 0
    candidate_block_size: int = 0

    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int
    routed_scaling_factor: float
    swiglu_limit: float

    engram_layer_ids: tuple[int, ...] = ()
    engram_num_embeddings: tuple[int, ...] = ()
    engram_max_ngram_size: int = 0
    engram_vocab_size: int = 0
    engram_n_heads: int = 0
    engram_head_dim: int = 0
    engram_pad_token_id: int = 0
    engram_compressed_vocab_size: int = 0

    num_nextn_predict_layers: int = 0  # The drafter's stages.
    dspark_block_size: int = 0
    dspark_noise_token_id: int = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: int = 0
    dspark_n_routed_experts: int = 0
    dspark_num_experts_per_tok: int = 0

    vision: VisionConfig | None = None

    def role(self, layer: int) -> LayerRole:
        selects = layer in self.index_source_layer_ids
        pool = self.candidate_source_layer_id
        return LayerRole(
            ratio=self.compress_ratios[layer] if layer < self.num_hidden_layers else 0,
            writes=layer in self.kv_source_layer_ids,
            selects=selects,
            chooses_candidates=layer == pool,
            uses_candidates=selects and pool is not None and layer > pool,
        )

    def kv_source(self, layer: int) -> int | None:
        """The layer whose compressed KV this one reads."""
        earlier = [source for source in self.kv_source_layer_ids if source <= layer]
        return max(earlier) if earlier and self.role(layer).ratio else None

    @property
    def first_decoder_layer(self) -> int:
        """The encoder ends with this layer's compressor, which writes the last long-range KV."""
        return max(self.kv_source_layer_ids, default=0)

    @property
    def draft_layers(self) -> range:
        """The layer numbers of the drafter's stages, which follow those of the model's layers."""
        stages = self.num_nextn_predict_layers if self.dspark_block_size else 0
        return range(self.num_hidden_layers, self.num_hidden_layers + stages)

    @property
    def max_drafts(self) -> int:
        return self.dspark_block_size or _NGRAM_DRAFTS

    @property
    def whole_groups(self) -> int:
        """The fewest tokens that make whole groups in every layer."""
        return math.lcm(*(self.compress_ratios[layer] for layer in self.kv_source_layer_ids))

    @property
    def engram_rows_per_token(self) -> int:
        return (self.engram_max_ngram_size - 1) * self.engram_n_heads

    def check_token_ids(self, where: str, ids: Collection[int]) -> None:
        for token in min(ids, default=0), max(ids, default=0):
            if not 0 <= token < self.vocab_size:
                raise FlashjaxError(
                    f"token id {token} in {where} is outside the vocabulary; "
                    f"use ids from 0 to {self.vocab_size - 1}"
                )

    def faults(self) -> Iterator[str]:
        """The rules that these sizes break. Each check may rely on the ones before it."""
        yield from self._size_faults()
        yield from self._role_faults()
        yield from self._drafter_faults() if self.draft_layers else ()
        yield from self._vision_faults(self.vision) if self.vision else ()

    def _size_faults(self) -> Iterator[str]:
        required = (f.name for f in dataclasses.fields(self) if f.default is dataclasses.MISSING)
        positive = [name for name in required if isinstance(getattr(self, name), int | float)]
        blocked = ["hidden_size", "moe_intermediate_size", "head_dim", "index_head_dim"]
        if self.candidate_source_layer_id is not None:
            positive += ["candidate_topk_blocks", "candidate_block_size"]
        if self.engram_layer_ids:
            positive += ["engram_rows_per_token", "engram_vocab_size", "engram_head_dim"]
            blocked += ["engram_head_dim"]
        for name in positive:
            if getattr(self, name) <= 0:
                yield f"{name} must be above 0"
        for name in blocked:
            if getattr(self, name) % 32:
                yield f"{name} must be a multiple of 32, the size of a quantised block"
        if self.rope_scaling and min(dataclasses.astuple(self.rope_scaling)) <= 0:
            yield "the numbers in rope_scaling must be above 0"
        if self.num_attention_heads % self.o_groups:
            yield "o_groups must divide num_attention_heads"
        rope = self.qk_rope_head_dim
        if rope % 2 or rope > min(self.head_dim, self.index_head_dim):
            yield "qk_rope_head_dim must be even, and at most head_dim and index_head_dim"
        if self.num_experts_per_tok > self.n_routed_experts:
            yield "num_experts_per_tok must be at most n_routed_experts"
        if len(self.engram_num_embeddings) != len(self.engram_layer_ids):
            yield "engram_num_embeddings must have one entry for each of engram_layer_ids"
        special_ids = *self.eos_token_id, self.engram_pad_token_id
        if not all(0 <= token < self.vocab_size for token in special_ids):
            yield "eos_token_id and engram_pad_token_id must be inside the vocabulary"

    def _role_faults(self) -> Iterator[str]:
        layers, ratios = range(self.num_hidden_layers), self.compress_ratios
        if len(ratios) < len(layers) or min(ratios) < 0:
            yield "compress_ratios must give each layer a ratio of at least 0"
        for name in ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"):
            ids = getattr(self, name)
            if len(set(ids).intersection(layers)) != len(ids):
                yield f"{name} must name distinct layers below num_hidden_layers"
        pool = self.candidate_source_layer_id
        if pool is not None and pool not in self.index_source_layer_ids:
            yield "candidate_source_layer_id must be one of index_source_layer_ids"
        for layer in layers:
            role, source = self.role(layer), self.kv_source(layer)
            if role.writes and not role.selects:
                yield f"layer {layer} is a KV source, so it must be in index_source_layer_ids"
            if (role.ratio or role.selects) and (source is None or ratios[source] != role.ratio):
                yield f"layer {layer} must follow one of kv_source_layer_ids with its own ratio"
            if role.uses_candidates and pool is not None and ratios[pool] != role.ratio:
                yield f"layer {layer} must have the ratio of candidate_source_layer_id"

    def _drafter_faults(self) -> Iterator[str]:
        targets = list(self.dspark_target_layer_ids)
        if not targets or targets != [n for n in range(self.num_hidden_layers) if n in targets]:
            yield "dspark_target_layer_ids must name layers of the model, in ascending order"
        if not 0 < self.dspark_num_experts_per_tok <= self.dspark_n_routed_experts:
            yield "dspark_num_experts_per_tok must be from 1 to dspark_n_routed_experts"
        if min(self.dspark_block_size, self.dspark_markov_rank) <= 0:
            yield "dspark_block_size and dspark_markov_rank must be above 0"
        if not 0 <= self.dspark_noise_token_id < self.vocab_size:
            yield "dspark_noise_token_id must be inside the vocabulary"

    def _vision_faults(self, vision: VisionConfig) -> Iterator[str]:
        if min(dataclasses.astuple(vision)[:-1]) <= 0 or vision.max_image_tokens < 4:
            yield "the sizes in vision_config must be above 0, and max_image_tokens at least 4"
        if vision.hidden_size % (4 * vision.num_attention_heads):
            yield "the vision tower's heads must have a width that is a multiple of 4"
        if self.image_token_id is None or not 0 <= self.image_token_id < self.vocab_size:
            yield "image_token_id must be inside the vocabulary"


RELEASE = ModelConfig(
    vocab_size=129_280,
    hidden_size=5120,
    num_hidden_layers=40,
    max_position_embeddings=1_048_576,
    rms_norm_eps=1e-20,
    eos_token_id=(1,),
    image_token_id=129_264,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    hc_eps=1e-6,
    num_attention_heads=64,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=1280,
    o_lora_rank=1024,
    o_groups=8,
    sliding_window=128,
    rope_theta=10_000,
    compress_rope_theta=160_000,
    rope_scaling=Yarn(
        factor=16, beta_fast=32, beta_slow=1, original_max_position_embeddings=65_536
    ),
    compress_ratios=(0,) * 2 + (2,) * 18 + (1,) * 20 + (0,) * 3,  # The last 3 are the drafter's.
    kv_source_layer_ids=(2, 8, 14, 20),
    index_source_layer_ids=(2, 8, 14, 20, 24, 28, 32, 36),
    index_n_heads=32,
    index_head_dim=128,
    index_topk=512,
    candidate_source_layer_id=20,
    candidate_topk_blocks=2048,
    candidate_block_size=8,
    moe_intermediate_size=2304,
    n_routed_experts=384,
    n_shared_experts=1,
    num_experts_per_tok=6,
    routed_scaling_factor=1.5,
    swiglu_limit=10.0,
    engram_layer_ids=(1, 14),
    engram_num_embeddings=(384_006_168, 384_016_682),
    engram_max_ngram_size=4,
    engram_vocab_size=16_000_000,
    engram_n_heads=8,
    engram_head_dim=256,
    engram_pad_token_id=2,
    engram_compressed_vocab_size=99_092,
    num_nextn_predict_layers=3,
    dspark_block_size=5,
    dspark_noise_token_id=128_799,
    dspark_target_layer_ids=(37, 38, 39),
    dspark_markov_rank=256,
    dspark_n_routed_experts=128,
    dspark_num_experts_per_tok=3,
    vision=VisionConfig(
        num_hidden_layers=32,
        hidden_size=1024,
        num_attention_heads=16,
        intermediate_size=2816,
        patch_size=14,
        rope_theta=10_000,
        downsample_ratio=3,
        max_image_tokens=1024,
        min_pixels=295_936,
    ),
)
"""The config of the full DeepSeek-V4.1-Flash checkpoint."""
