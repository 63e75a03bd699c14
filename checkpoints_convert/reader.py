"""Opening a checkpoint to copy or compare it, with no device."""

import hashlib
import os
from pathlib import Path

from flashjax.checkpoint.config_file import read_config
from flashjax.checkpoint.manifest import check_tensors, tensor_specs
from flashjax.checkpoint.orbax_format import HEADERS, MANIFEST, WEIGHTS
from flashjax.checkpoint.source import CONFIG, Source
from flashjax.checkpoint.tensors import is_converted
from flashjax.model.transformer import Transformer

_LARGEST_SIDE_FILE = 2**26


class Checkpoint:
    """A checkpoint's folder, abstract model and tensors, checked against its config."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        source = Source(name, revision)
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

    def other_files(self) -> list[str]:
        """List the entries that are neither weights nor side files."""
        own = {*self.side_files(), MANIFEST, *((WEIGHTS, HEADERS) if self.converted else ())}
        names = (path.name for path in sorted(self.folder.iterdir()))
        return [n for n in names if n not in own and ".safetensors" not in n and n[0] != "."]

    def fingerprint(self) -> str:
        """Hash the files' metadata, so that a resumed conversion cannot mix two checkpoints."""
        digest = hashlib.sha256()
        for path in sorted(self.folder.rglob("*") if self.converted else self.folder.iterdir()):
            if path.is_file():
                stat = path.stat()
                digest.update(f"{path.name} {stat.st_size} {stat.st_mtime_ns}\n".encode())
        return digest.hexdigest()


def digests(folder: Path) -> dict[str, str]:
    """Hash the files that say how to read a converted checkpoint's chunks."""
    patterns = f"{HEADERS}/*.gz", f"{WEIGHTS}/_*METADATA", f"{WEIGHTS}/*/.zarray"
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {
        p.relative_to(folder).as_posix(): hashlib.sha256(p.read_bytes()).hexdigest() for p in paths
    }
