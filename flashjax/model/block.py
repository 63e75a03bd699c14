"""One transformer layer, and its stages."""

from collections.abc import Iterator, Sequence

from flax import nnx

from flashjax.config import ModelConfig
from flashjax.model import stages
from flashjax.model.attention import Attention
from flashjax.model.compressor import Compressor
from flashjax.model.engram import Engram
from flashjax.model.hyper_connection import HyperConnection
from flashjax.model.indexer import Indexer
from flashjax.model.layers import RMSNorm
from flashjax.model.moe import MoE
from flashjax.model.stages import Stage


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        self.layer, self.role = layer, config.role(layer)
        self.captures_aux_hidden = layer in config.dspark_target_layer_ids
        self.has_engram = layer in config.engram_layer_ids
        if self.has_engram:
            table_rows = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
            self.engram = Engram(config, table_rows)
        self.attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if self.role.writes:
            self.compressor = Compressor(config, self.role.ratio)
        if self.role.selects:
            self.indexer = Indexer(config, self.role)
        self.attn = Attention(config, compressed=self.role.ratio > 0)
        self.hc_attn = HyperConnection(config)
        self.ffn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn = MoE(config)
        self.hc_ffn = HyperConnection(config)

    def stages(self, following: RMSNorm, first: bool) -> Iterator[Stage]:
        """The layer's stages. `following` is the norm of whatever reads the residual next."""
        if self.has_engram:
            yield Stage(stages.engram, self.engram, self.layer)
        if first or self.has_engram:
            yield Stage(stages.input_norm, self.attn_norm, self.layer)
        if self.captures_aux_hidden:
            yield Stage(stages.capture_aux_hidden, None, self.layer)
        if self.role.writes:
            yield Stage(stages.compress, (self.compressor, self.indexer), self.layer)
        if self.role.selects:
            yield Stage(stages.select, (self.attn, self.indexer), self.layer)
        yield Stage(stages.attend, self.attn, self.layer)
        yield Stage(stages.hyper_connection, (self.hc_attn, self.ffn_norm), self.layer)
        yield Stage(stages.router, self.ffn.gate, self.layer)
        yield Stage(stages.routed_experts, self.ffn.experts, self.layer)
        yield Stage(stages.shared_expert, self.ffn.shared_experts, self.layer)
        yield Stage(stages.hyper_connection, (self.hc_ffn, following), self.layer)


def stages_of(blocks: Sequence[Block], last: RMSNorm) -> list[Stage]:
    """The blocks' stages. They leave the residual, normalised by `last`, in `Carry.input`."""
    norms = [*(block.attn_norm for block in blocks), last][1:]
    pairs = enumerate(zip(blocks, norms, strict=True))
    run = [stage for index, (block, norm) in pairs for stage in block.stages(norm, index == 0)]
    end = max((i + 1 for i, stage in enumerate(run) if stage.kind is stages.compress), default=0)
    return [stage._replace(placement="encoder") for stage in run[:end]] + run[end:]
