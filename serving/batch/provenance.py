"""Which model wrote a batch's results, so that one file never holds the answers of two."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flashjax.checkpoint.peft_format import SavedAdapter
from flashjax.checkpoint.quick_fingerprint import QuickFingerprint, quick_fingerprint
from flashjax.checkpoint.source import local_folder
from flashjax.errors import FlashjaxError
from flashjax.utils.log import logger

FORMAT = 1
_TAG = re.compile(r"_model(\d{1,9})_(\w*)\Z")


def model_tag(fingerprint: QuickFingerprint) -> str:
    """Ends each `request_id`, so that the results name their model with no file beside them."""
    return f"_model{FORMAT}_{'_'.join(filter(None, fingerprint))}"


def local_fingerprint(name: str) -> QuickFingerprint | None:
    """None for a Hub id, or for a folder that does not hold a checkpoint."""
    with contextlib.suppress(FlashjaxError):
        if folder := local_folder(name):
            return quick_fingerprint(folder)
    return None


def with_adapter(lora: str | Path | None) -> Callable[[QuickFingerprint], QuickFingerprint]:
    """A function from a base model's fingerprint to that of the model with this adapter."""
    if lora is None:
        return lambda base: base
    digest = SavedAdapter.read(lora).digest()[:16]
    return lambda base: base._replace(content=base.content + digest)


class Provenance:
    """What the records that a run has found say about their model."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.name: str | None = None  # As the latest record has it.
        self._fingerprints: set[QuickFingerprint] = set()
        self._bare_names: set[str] = set()  # Version 0.1.0 wrote no tags.

    def __bool__(self) -> bool:
        return bool(self._fingerprints or self._bare_names)

    def add_record(self, record: dict[str, Any]) -> None:
        match record:
            case {"response": {"request_id": str(request_id), "body": {"model": str(name)}}}:
                self.name = name
                self._bare_names.add(name)
                self.add_tag(request_id)

    def add_tag(self, text: str) -> None:
        if tag := _TAG.search(text):
            if int(tag[1]) != FORMAT:
                raise FlashjaxError(
                    f"{self._path} names its model in format {tag[1]}, and this flashjax reads "
                    f"{FORMAT}; upgrade it"
                )
            self._fingerprints.add(QuickFingerprint(*tag[2].split("_", 1)))
            self._bare_names.clear()  # The run that wrote the tag has checked them.

    def require(self, name: str, fingerprint: QuickFingerprint) -> None:
        """Refuse the model unless it wrote the records, as far as they can tell."""
        others = (local_fingerprint(other) for other in self._bare_names - {name})
        for found in (*self._fingerprints, *others):
            if found is None or found.content != fingerprint.content:
                known_as = f", then named {self.name}," if self.name else ""
                raise FlashjaxError(
                    f"{self._path} was begun by a model{known_as} that does not match the one "
                    f"now in {name}; resume with that model, or name a new file for the results"
                )

    def warn_if_unsure(self, name: str, fingerprint: QuickFingerprint) -> None:
        if self._fingerprints and fingerprint not in self._fingerprints:
            logger.warning(
                f"the files of {name} are not those that began {self._path}, but a sample of "
                "each tensor agrees; if a few rows were edited, name a new file for the results"
            )
