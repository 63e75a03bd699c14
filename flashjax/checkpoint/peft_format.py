"""LoRA adapters in PEFT's layout, under the checkpoint's tensor names."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from flashjax.checkpoint.config_file import read_json
from flashjax.checkpoint.safetensors_format import (
    Tensor,
    TensorSpec,
    corrupt_file_error,
    read_header,
)
from flashjax.checkpoint.tensors import AnyTensor, read_piece
from flashjax.checkpoint.writer import encode_header
from flashjax.errors import FlashjaxError, explaining, require
from flashjax.model.adapters import (
    Adapter,
    adapters_of,
    check_alpha,
    check_rank,
    linears_of,
    shapes_for,
)
from flashjax.model.transformer import CheckpointAssets, Transformer
from flashjax.utils.log import logger

FORMAT = 1
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE = "flashjax_adapter.json"  # Apart from the config, in which PEFT warns of unknown keys.
_KEY = re.compile(r"(?:base_model\.)?(?:model\.)*(.+)\.lora_([AB])(?:\.default)?\.weight")
_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# PEFT's variants of LoRA, each of which changes what the tensors mean.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "fan_in_fan_out", "lora_bias", "modules_to_save", "rank_pattern"),
    *("alpha_pattern", "layer_replication", "target_parameters", "trainable_token_indices"),
    "alora_invocation_tokens",
)
_SAMPLE = 2**12  # Bytes. Adapters store the hash, so this is part of their format.


def base_fingerprint(layers: int, tensors: Mapping[str, AnyTensor]) -> str:
    """Tells a checkpoint from a fine-tune of it, wherever it lies and in either format."""
    parts = "attn.wq_a", "ffn.gate"
    names = ["head", *(f"layers.{layer}.{part}" for layer in range(layers) for part in parts)]
    digest = hashlib.sha256()
    for name in names:
        digest.update(read_piece(tensors[f"{name}.weight"], 0, _SAMPLE).data)
    return digest.hexdigest()[:32]


class SavedAdapter(NamedTuple):
    folder: Path
    adapters: dict[str, Adapter]
    rank: int
    base_name: str
    base_fingerprint: str | None  # None if another program wrote it.

    @classmethod
    def read(cls, name: str | os.PathLike[str]) -> Self:
        folder = _folder(name)
        if not (folder / CONFIG).is_file():
            raise FlashjaxError(f"there is no {folder / CONFIG}; name an adapter's folder")
        if not (folder / WEIGHTS).exists():
            raise FlashjaxError(f"{folder} has no {WEIGHTS}; save the adapter as safetensors")
        config = read_json(folder / CONFIG)
        rank, alpha = _rank_and_alpha(config, folder / CONFIG)
        halves: dict[str, dict[str, np.ndarray]] = {}
        for key, tensor in read_header(folder / WEIGHTS).items():
            if not (found := _KEY.fullmatch(key)):
                raise FlashjaxError(
                    f"{folder / WEIGHTS} has the tensor {key[:200]!r}, which is no lora_A or "
                    "lora_B weight; save a plain LoRA adapter"
                )
            halves.setdefault(found[1], {})[found[2]] = _values(key, tensor)
        if not halves or any(len(own) < 2 for own in halves.values()):
            raise corrupt_file_error(folder / WEIGHTS, "lacks a lora_A or a lora_B")
        adapters = {key: Adapter(own["A"], own["B"], alpha) for key, own in halves.items()}
        base = str(config.get("base_model_name_or_path"))[:200]
        return cls(folder, adapters, rank, base, _stored_fingerprint(folder / BASE))

    def digest(self) -> str:
        """Of what it computes."""
        digest = hashlib.sha256()
        for name, adapter in sorted(self.adapters.items()):
            digest.update(name.encode() + b"".join(array.tobytes() for array in adapter))
        return digest.hexdigest()

    def check_shapes(self, model: Transformer) -> None:
        linears = linears_of(model)
        fix = f"use the model that it was made for, {self.base_name!r}"
        for name, (a, b, _) in self.adapters.items():
            if name not in linears:
                raise FlashjaxError(
                    f"the adapter in {self.folder} is for {name[:200]!r}, which is not among this "
                    f"model's layers that can have one; {fix}"
                )
            if (found := (a.shape, b.shape)) != (wanted := shapes_for(linears[name], self.rank)):
                raise FlashjaxError(
                    f"the adapter in {self.folder} has the wrong shape for {name}: A and B are "
                    f"{found[0]} and {found[1]}, but at rank {self.rank} this model calls for "
                    f"{wanted[0]} and {wanted[1]}; {fix}"
                )

    def check_base(self, name: str, fingerprint: str) -> None:
        if self.base_fingerprint not in (None, fingerprint):
            raise FlashjaxError(
                f"the adapter in {self.folder} was made for another base model, then named "
                f"{self.base_name!r}, whose weights are not those of {name}; use that model, or "
                f"delete {BASE} to apply it all the same"
            )
        if self.base_fingerprint is None and self.base_name != name:
            logger.warning(
                "the adapter names %r as its base model, and %s may be another",
                self.base_name,
                name,
            )


def save_adapter(
    model: Transformer, assets: CheckpointAssets, name: str | os.PathLike[str]
) -> None:
    """An adapter that is already there is replaced, once the new one has been written whole."""
    folder, adapters = _folder(name), adapters_of(model)
    if not adapters:
        raise FlashjaxError("the module has no adapter; call add_lora or load_lora first")
    arrays = {
        f"base_model.model.{key}.lora_{half}.weight": np.asarray(array, np.float32)
        for key, adapter in adapters.items()
        for half, array in zip("AB", adapter[:2], strict=True)
    }
    if bad := next((key for key, array in arrays.items() if not np.isfinite(array).all()), None):
        raise FlashjaxError(
            f"{bad} holds NaN or infinity; save the adapter as it was before training diverged"
        )
    settings = {(len(a), float(str(np.asarray(alpha)))) for a, _, alpha in adapters.values()}
    require(len(settings) == 1, "the adapters' (rank, alpha)", settings, "the same for all")
    ((rank, alpha),) = settings
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": assets.name,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(model, adapters),
        "inference_mode": True,
    }
    header = encode_header({key: TensorSpec("F32", array.shape) for key, array in arrays.items()})
    base = {"format": FORMAT, "base_fingerprint": assets.fingerprint}
    files = {
        WEIGHTS: b"".join([header, *(array.tobytes() for array in arrays.values())]),
        BASE: json.dumps(base, indent=2).encode(),
        CONFIG: json.dumps(config, indent=2).encode(),
    }
    with explaining(f"cannot write to {folder}", "choose another place", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        partial = {file: folder / f".{file}.partial" for file in files}
        try:
            for file, content in files.items():
                partial[file].write_bytes(content)
            for file, path in partial.items():
                path.replace(folder / file)
        finally:
            for path in partial.values():
                path.unlink(missing_ok=True)


def _target_modules(model: Transformer, adapters: Mapping[str, Adapter]) -> list[str]:
    """A name leaves out its layer if that makes it match no other."""
    lacking = {name.split(".", 2)[2] for name in linears_of(model) if name not in adapters}
    ends = ((name, name.split(".", 2)[2]) for name in adapters)
    return sorted({name if end in lacking else end for name, end in ends})


def _folder(name: Any) -> Path:
    is_path = isinstance(name, str | os.PathLike) and name and "\0" not in str(name)
    require(is_path, "the adapter's folder", name, "a path")
    return Path(name).expanduser()


def _rank_and_alpha(config: Mapping[str, Any], path: Path) -> tuple[int, np.float32]:
    given: list[Any] = [config.get(key) for key in ("peft_type", "r", "lora_alpha")]
    kind, rank, alpha = given
    require(str(kind).upper() == "LORA", f"peft_type in {path}", kind, "LORA")
    for key in _UNSUPPORTED:
        require(not config.get(key), f"{key} in {path}", config.get(key), "unset, for plain LoRA")
    check_rank(f"r in {path}", rank)
    check_alpha(f"lora_alpha in {path}", alpha)
    return rank, np.float32(alpha * (math.sqrt(rank) if config.get("use_rslora") else 1))


def _values(key: str, tensor: Tensor) -> np.ndarray:
    kind, shape = tensor.spec
    require(kind in _TYPES, f"the type of {key[:200]!r}", kind, f"one of {', '.join(_TYPES)}")
    data = np.empty(max(tensor.end - tensor.start, 0), np.uint8)
    tensor.read_into(data)
    try:
        values = data.view(_TYPES[kind]).reshape(shape).astype(np.float32)
    except (ValueError, TypeError) as error:
        raise corrupt_file_error(tensor.path, "has a damaged header") from error
    if not np.isfinite(values).all():
        raise FlashjaxError(f"{key[:200]!r} in {tensor.path} holds NaN or infinity; train it again")
    return values


def _stored_fingerprint(path: Path) -> str | None:
    if not path.exists():
        return None
    if (version := (content := read_json(path)).get("format")) != FORMAT:
        raise FlashjaxError(
            f"{path} has format {version!r}, and this flashjax reads {FORMAT}; upgrade it"
        )
    return str(content.get("base_fingerprint"))
