"""Where a checkpoint's files come from: a folder, or the Hugging Face Hub."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from flashjax.checkpoint.manifest import check_names
from flashjax.checkpoint.orbax_format import HEADERS, MANIFEST, WEIGHTS
from flashjax.checkpoint.shards import INDEX, read_index, shard_names
from flashjax.checkpoint.tensors import AnyTensor, is_converted, open_tensors
from flashjax.errors import FlashjaxError, first_line, require
from flashjax.options import DEMO, RELEASE_ID
from flashjax.report import logger

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
INCOMPLETE = "INCOMPLETE"  # A folder has this file while it is being converted into.
SMALL_FILES = (TOKENIZER, "tokenizer_config.json", "generation_config.json", CONFIG)
_DEMO_FOLDER = Path(__file__).parents[1] / "demo"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source:
    """The small files come first, so a model that cannot run is refused before its download."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        require(
            isinstance(model, str | os.PathLike) and model, "model", model, "a folder or a Hub id"
        )
        self.name = os.fspath(model)
        self.folder = _DEMO_FOLDER if model == DEMO else Path(os.path.expanduser(self.name))
        self.on_hub = isinstance(model, str) and bool(_HUB_ID.fullmatch(model))
        if os.path.isdir(self.folder):
            self.on_hub = False
        elif os.path.exists(self.folder):
            raise FlashjaxError(f"{self.name} is a file; name the checkpoint's folder")
        elif self.on_hub:
            self.folder = self._download([*SMALL_FILES, INDEX, MANIFEST], revision=None)
        else:
            raise FlashjaxError(
                f"there is no folder {self.name[:200]!r}; name a checkpoint's folder, "
                f"or a Hub id such as {RELEASE_ID}"
            )
        if (self.folder / INCOMPLETE).exists():
            raise FlashjaxError(
                f"{self.name} is only partly converted; run the same `flashjax convert` again"
            )
        if model == DEMO:
            logger.info(
                "the demo is a toy that knows only products of numbers up to 20, colours of "
                "pictures, code words, a weather tool and JSON; for the real model, use "
                "--model %s or LLM(%r)",
                RELEASE_ID,
                RELEASE_ID,
            )
        if not (self.folder / CONFIG).is_file():
            raise FlashjaxError(f"{self.name} has no {CONFIG}; name the checkpoint's own folder")

    def small_files(self) -> dict[str, bytes]:
        paths = (self.folder / name for name in SMALL_FILES)
        return {path.name: path.read_bytes() for path in paths if path.is_file()}

    def tensors(self, expected: Collection[str]) -> Mapping[str, AnyTensor]:
        if self.on_hub:
            if (self.folder / INDEX).exists():
                check_names(expected, read_index(self.folder))
            converted = is_converted(self.folder)
            files = [f"{WEIGHTS}/*", f"{HEADERS}/*"] if converted else shard_names(self.folder)
            # A snapshot's folder is named after its commit, so both downloads are of one revision.
            self._download(files, revision=self.folder.name)
        return open_tensors(self.folder)

    def _download(self, files: list[str], revision: str | None) -> Path:
        import huggingface_hub  # Slow to import, and a folder does not need it.

        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=revision, allow_patterns=files
            )
        except Exception as error:  # HTTP, connection and disk errors have no common base.
            raise FlashjaxError(
                f"{self.name} is not a folder, and fetching it from the Hub failed "
                f"({first_line(error)}); check the name, the connection and `hf auth login`"
            ) from error
        return Path(str(folder))
