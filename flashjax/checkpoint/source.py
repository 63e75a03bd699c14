"""Where a checkpoint's files come from: a folder, or the Hugging Face Hub."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from flashjax.checkpoint.manifest import check_names
from flashjax.checkpoint.orbax_format import HEADERS, MANIFEST, WEIGHTS
from flashjax.checkpoint.safetensors_format import INDEX, read_index, shard_names
from flashjax.checkpoint.tensors import AnyTensor, is_converted, open_tensors
from flashjax.errors import FlashjaxError, require
from flashjax.options import DEMO, HUB_ID, RELEASE_ID
from flashjax.utils.log import logger
from flashjax.utils.terminal import printable

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
INCOMPLETE = "INCOMPLETE"  # A folder has this file while it is being converted into.
SMALL_FILES = (TOKENIZER, "tokenizer_config.json", "generation_config.json", CONFIG)
_DEMO_FOLDER = Path(__file__).parents[1] / "demo"


class Source:
    """A checkpoint's folder, and its Hub repository if it has one. The loader owns it.

    The small files are fetched first, so a model that cannot run is refused before its weights are.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        download_dir: str | Path | None = None,
    ) -> None:
        folder, self._hub = local_folder(model), None
        self.name = printable(os.fspath(model))  # Reports print it. A Hub id has nothing to escape.
        if folder is None:
            from flashjax.checkpoint.hub import Repository  # Slow to import.

            self._hub = Repository(self.name, revision, download_dir)
            folder = self._hub.fetch_small_files([*SMALL_FILES, INDEX, MANIFEST])
        elif revision is not None:
            logger.warning("revision has no effect, as %s is a folder and not a Hub id", self.name)
        self.folder, self.commit = folder, folder.name if self._hub else None
        if (self.folder / INCOMPLETE).exists():
            raise FlashjaxError(
                f"{self.name} is only partly converted; run the same `flashjax convert` again"
            )
        if model == DEMO:
            logger.info(
                "the demo is a toy that knows only products of numbers up to 20, colours of "
                "pictures, code words, a weather tool and JSON; for the real model, use "
                f"--model {RELEASE_ID} or LLM({RELEASE_ID!r})"
            )
        if not (self.folder / CONFIG).is_file():
            raise FlashjaxError(f"{self.name} has no {CONFIG}; name the checkpoint's own folder")

    def small_files(self) -> dict[str, bytes]:
        paths = (self.folder / name for name in SMALL_FILES)
        return {path.name: path.read_bytes() for path in paths if path.is_file()}

    def tensors(self, expected: Collection[str]) -> Mapping[str, AnyTensor]:
        if self._hub:
            if (self.folder / INDEX).exists():
                check_names(expected, read_index(self.folder))
            converted = is_converted(self.folder)
            files = [f"{WEIGHTS}/*", f"{HEADERS}/*"] if converted else shard_names(self.folder)
            self._hub.fetch_weights(self.folder, files)
        return open_tensors(self.folder)


def local_folder(model: str | os.PathLike[str]) -> Path | None:
    """The model's folder, or None for a Hub id."""
    require(isinstance(model, str | os.PathLike) and model, "model", model, "a folder or a Hub id")
    name = os.fspath(model)
    folder = _DEMO_FOLDER if model == DEMO else Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        return folder
    if os.path.exists(folder):
        raise FlashjaxError(f"{name} is a file; name the checkpoint's folder")
    if isinstance(model, str) and HUB_ID.fullmatch(model):
        return None
    raise FlashjaxError(
        f"there is no folder {name[:200]!r}; name a checkpoint's folder, "
        f"or a Hub id such as {RELEASE_ID}"
    )
