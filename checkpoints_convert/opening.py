"""Opening a checkpoint to copy or compare it, with no device."""

import hashlib
import os
from pathlib import Path

from flashjax.checkpoint.config_file import read_config
from flashjax.checkpoint.manifest import check_tensors, tensor_specs
from flashjax.checkpoint.orbax_format import MANIFEST
from flashjax.checkpoint.source import CONFIG, Source
from flashjax.checkpoint.tensors import is_converted
from flashjax.model.transformer import Transformer

_LARGEST_SIDE_FILE = 2**26


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        source = Source(name)
        self.folder, self.model = source.folder, Transformer(read_config(source.folder / CONFIG))
        expected = tensor_specs(self.model)
        self.tensors = source.tensors(expected)
        check_tensors(expected, self.tensors)
        self.converted = is_converted(self.folder)
        self.size = sum(tensor.spec.size for tensor in self.tensors.values())

    def side_files(self) -> dict[str, Path]:
        """The config, the tokenizer, the licence and whatever else lies beside the weights."""
        return {
            path.name: path
            for path in sorted(self.folder.iterdir())
            if path.is_file()
            and ".safetensors" not in path.name
            and path.name != MANIFEST
            and path.stat().st_size <= _LARGEST_SIDE_FILE
        }

    def identity(self) -> str:
        """Changes if any file does, so that a resumed conversion cannot mix two checkpoints."""
        digest = hashlib.sha256()
        for path in sorted(self.folder.rglob("*") if self.converted else self.folder.iterdir()):
            if path.is_file():
                stat = path.stat()
                digest.update(f"{path.name} {stat.st_size} {stat.st_mtime_ns}\n".encode())
        return digest.hexdigest()
