"""Checkpoints with random weights, in DeepSeek's format."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer

from checkpoints_convert.synthetic_tokenizer import BOS, EOS, generate_tokenizer
from flashjax.checkpoint.config_file import config_to_json
from flashjax.checkpoint.manifest import tensor_specs
from flashjax.checkpoint.safetensors_format import ITEM_SIZES, TensorSpec
from flashjax.checkpoint.source import CONFIG, TOKENIZER
from flashjax.checkpoint.writer import require_empty, write_checkpoint
from flashjax.config import RELEASE, ModelConfig
from flashjax.errors import FlashjaxError, require_integer
from flashjax.inputs.engram import bucket_primes, token_classes
from flashjax.inputs.tokenizer import IMAGE_TOKEN, read_tokenizer
from flashjax.model.transformer import Transformer
from flashjax.utils.log import logger, size_text

SLICE = dataclasses.replace(
    RELEASE,
    vocab_size=32_256,
    num_hidden_layers=8,
    compress_ratios=(0, 0, 2, 2, 1, 1, 1, 1),
    kv_source_layer_ids=(2, 4),
    index_source_layer_ids=(2, 4, 6),
    candidate_source_layer_id=4,
    n_routed_experts=32,
    engram_layer_ids=(1,),
    engram_vocab_size=20_000,
    num_nextn_predict_layers=0,
    dspark_block_size=0,
    dspark_noise_token_id=0,
    dspark_target_layer_ids=(),
    vision=None,
)
"""The 8-layer benchmark model. `fit_to_tokenizer` completes it."""

_PIECE = 2**22  # Elements drawn at a time.
_RANDOM_CODE_RMS = 2.9  # Of E2M1's codes, and roughly of the E4M3 codes that are drawn.
_GAINS = "norm.weight", "norm1.weight", "norm2.weight", "_scale", "q_weight", "k_weight"


def fit_to_tokenizer(config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """Set the sizes and ids that follow from the tokenizer."""
    bos, eos = tokenizer.token_to_id(BOS), tokenizer.token_to_id(EOS)
    if eos is None:
        raise FlashjaxError(f"the tokenizer has no end token {EOS}; use a DeepSeek tokenizer.json")
    return dataclasses.replace(
        config,
        vocab_size=tokenizer.get_vocab_size(),
        bos_token_id=eos if bos is None else bos,
        eos_token_id=(eos,),
        image_token_id=tokenizer.token_to_id(IMAGE_TOKEN),
        engram_compressed_vocab_size=int(token_classes(tokenizer).max()) + 1,
        engram_num_embeddings=tuple(bucket_primes(config).sum((1, 2)).tolist()),
    )


def write_random_checkpoint(
    config: ModelConfig,
    folder: Path,
    tokenizer_file: Path | None = None,
    seed: int = 0,
    sparse: bool = False,
) -> None:
    require_integer("the seed", seed, 0)
    require_empty(folder)
    tokenizer = (
        read_tokenizer(tokenizer_file) if tokenizer_file else generate_tokenizer(config.vocab_size)
    )
    config = fit_to_tokenizer(config, tokenizer)
    specs, rng = tensor_specs(Transformer(config)), np.random.default_rng(seed)
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    files = {
        TOKENIZER: tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(names, indent=2).encode(),
        CONFIG: json.dumps(config_to_json(config), indent=2).encode(),
    }
    pieces = _far_ends if sparse else _random_pieces
    write_checkpoint(folder, specs, lambda name, _: pieces(name, specs, rng), files, sparse)
    size = sum(spec.size for spec in specs.values())
    kind = "sparse" if sparse else "random"
    logger.info("wrote %s of %s weights to %s", size_text(size), kind, folder)


def _far_ends(
    name: str, specs: Mapping[str, TensorSpec], rng: np.random.Generator
) -> Iterator[np.ndarray | int]:
    """Yield a sparse hole and a last row of values. Of a layer's experts, only the last has one."""
    spec = specs[name]
    following = re.sub(r"(?<=experts\.)\d+", lambda number: str(int(number[0]) + 1), name)
    if following != name and following in specs:
        yield spec.size
        return
    yield spec.size - spec.shape[-1] * ITEM_SIZES[spec.dtype]
    yield from _random_pieces(name, specs, rng, spec.shape[-1])


def _random_pieces(
    name: str, specs: Mapping[str, TensorSpec], rng: np.random.Generator, total: int | None = None
) -> Iterator[np.ndarray]:
    spec, (offset, divisor) = specs[name], weight_scale(name, specs)
    total = total or math.prod(spec.shape)
    for count in (min(_PIECE, total - start) for start in range(0, total, _PIECE)):
        if spec.dtype == "F8_E8M0":
            yield rng.integers(0, 2, count, np.uint8) + np.uint8(offset)
        elif spec.dtype in ("I8", "F8_E4M3"):
            codes = rng.bit_generator.random_raw(math.ceil(count / 8)).view(np.uint8)[:count]
            # Any sign and mantissa, with a magnitude from 1/2 to 8.
            yield codes if spec.dtype == "I8" else (codes & 0x9F) + np.uint8(0x30)
        else:
            values = rng.standard_normal(count, np.float32) / divisor
            values = values + offset if offset else values  # Adding 0 would change -0.0.
            yield values.astype(ml_dtypes.bfloat16 if spec.dtype == "BF16" else np.float32)


def weight_scale(name: str, specs: Mapping[str, TensorSpec]) -> tuple[int, float]:
    """The offset and divisor of a tensor's noise, such that matmuls keep their input's scale."""
    if (spec := specs[name]).dtype == "F8_E8M0":  # Block scales are biased exponents.
        weight = specs[name.removesuffix("scale") + "weight"]
        inner = weight.shape[-1] * (2 if weight.dtype == "I8" else 1)
        gain = _RANDOM_CODE_RMS * (1 if ".embed." in name else math.sqrt(inner))
        return 126 - round(math.log2(gain)), 1
    if name.endswith(_GAINS):
        return 1, 8
    if name.endswith(("bias", "bias_vl")):
        return 0, 64
    return 0, math.sqrt(spec.shape[1]) if len(spec.shape) == 2 and name != "embed.weight" else 1
