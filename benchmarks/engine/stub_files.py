"""The stub device's library and checkpoint, which are made once in the user's cache folder.

The checkpoint has the release's layers, so a step passes as many arrays. Only its sizes are tiny.
"""

import dataclasses
import hashlib
import json
import os
import shlex
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from checkpoints_convert.synthesize import write_random_checkpoint
from checkpoints_convert.synthetic_tokenizer import BOS, CHAT_TOKENS, EOS, PAD
from flashjax.config import RELEASE, VisionConfig
from flashjax.utils.paths import cache_folder

SOURCE = Path(__file__).with_name("stub_device.cc")
NARROW = dataclasses.replace(
    RELEASE,
    hidden_size=32,
    num_attention_heads=2,
    head_dim=32,
    qk_rope_head_dim=16,
    q_lora_rank=32,
    o_lora_rank=32,
    o_groups=1,
    index_n_heads=1,
    index_head_dim=32,
    index_topk=8,
    candidate_topk_blocks=4,
    moe_intermediate_size=32,
    n_routed_experts=2,
    num_experts_per_tok=1,
    engram_vocab_size=100,
    engram_head_dim=32,
    dspark_noise_token_id=2,
    dspark_markov_rank=32,
    dspark_n_routed_experts=2,
    dspark_num_experts_per_tok=1,
    vision=VisionConfig(1, 32, 2, 32, 4, 10_000, 2, 8, 528),
)


def stub_folder() -> Path:
    """It holds `library.so` and `model`, and is named after all that they are made from."""
    sources = SOURCE.read_bytes() + Path(__file__).read_bytes() + jax.__version__.encode()
    folder = cache_folder() / f"stub-{hashlib.sha256(sources).hexdigest()[:12]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "stub")).mkdir()
            _build_library(made / "library.so")
            _write_model(made / "model")
            made.rename(folder)
    return folder


def _build_library(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++17", "-O2", "-w", "-fPIC", "-shared", f"-I{jax.ffi.include_dir()}"]
    flags += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    subprocess.run([*compiler, *flags, SOURCE, "-o", target], check=True)


def _write_model(folder: Path) -> None:
    """The stubbed stages pass embeddings on, so a constant in those gives each head a bias."""
    tokenizer, file = _tokenizer(), folder.with_name("tokenizer.json")
    tokenizer.save(str(file))
    write_random_checkpoint(NARROW, folder, file)
    _tensor(folder, "embed.weight")[:, 0] = 1
    head = _tensor(folder, "head.weight")
    head[:, 0] = 0
    head[list(tokenizer.get_added_tokens_decoder()), 0] = -1000  # Replies are ordinary text.
    # A sure drafter has all its drafts verified.
    confidence = _tensor(folder, ".confidence_head.proj.weight")
    confidence[:], confidence[0, 0] = 0, 6


def _tokenizer() -> Tokenizer:
    """Only 64 tokens, since the sampler is real and a CPU must fit it inside a step."""
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    tokens = [BOS, EOS, PAD, "Ġ", *string.ascii_lowercase, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, PAD])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in CHAT_TOKENS])
    return tokenizer


def _tensor(folder: Path, name: str) -> np.ndarray:
    """Map a bfloat16 tensor for writing. A name that starts with a dot is the end of one."""
    (path,) = folder.glob("*.safetensors")
    with path.open("rb") as file:
        header = json.loads(file.read(size := int.from_bytes(file.read(8), "little")))
    (key,) = (key for key in header if key.endswith(name)) if name[0] == "." else [name]
    offset, shape = 8 + size + header[key]["data_offsets"][0], tuple(header[key]["shape"])
    return np.memmap(path, ml_dtypes.bfloat16, "r+", offset, shape)
