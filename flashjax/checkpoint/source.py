"""Where a checkpoint's files come from: a folder, or the Hugging Face Hub."""

import os
import re
from pathlib import Path

from flashjax.errors import FlashjaxError, first_line, require
from flashjax.options import DEMO
from flashjax.report import logger

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
INDEX, SINGLE_SHARD = "model.safetensors.index.json", "model.safetensors"
SMALL_FILES = (TOKENIZER, "tokenizer_config.json", "generation_config.json", CONFIG)
_RELEASE_ID = "deepseek-ai/DeepSeek-V4.1-Flash"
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
            self.folder = self._download([*SMALL_FILES, INDEX], revision=None)
        else:
            raise FlashjaxError(
                f"there is no folder {self.name[:200]!r}; name a checkpoint's folder, "
                f"or a Hub id such as {_RELEASE_ID}"
            )
        if model == DEMO:
            logger.info(
                "the demo is a toy that knows only products of numbers up to 20, colours of "
                "pictures, code words, a weather tool and JSON; for the real model, use "
                "--model %s or LLM(%r)",
                _RELEASE_ID,
                _RELEASE_ID,
            )
        if not (self.folder / CONFIG).is_file():
            raise FlashjaxError(f"{self.name} has no {CONFIG}; name the checkpoint's own folder")

    def small_files(self) -> dict[str, bytes]:
        paths = (self.folder / name for name in SMALL_FILES)
        return {path.name: path.read_bytes() for path in paths if path.is_file()}

    def fetch(self, files: list[str]) -> None:
        if self.on_hub:
            # A snapshot's folder is named after its commit, so both downloads are of one revision.
            self._download(files, revision=self.folder.name)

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
