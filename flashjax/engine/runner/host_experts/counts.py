"""How often each expert has been chosen lately, and the file that keeps that for the next start."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float64, Int32

from flashjax.errors import first_line
from flashjax.utils.log import logger
from flashjax.utils.paths import cache_folder

FORMAT = 1
_HALF_LIFE = 4096  # Tokens.
_MOST_IN_A_STEP = 512  # Tokens. A long prompt would otherwise undo all that replies have shown.


def counts_file(fingerprint: str) -> Path:
    return cache_folder() / "experts" / f"{fingerprint}.json"


class ExpertCounts:
    """Picks by layer and expert, of which the older weigh less."""

    def __init__(self, experts: Mapping[int, int], path: Path | None) -> None:
        """`experts` is how many each layer has."""
        self.by_layer: dict[int, Float64[np.ndarray, " experts"]] = {}
        self._path, self._has_changed = path, False
        if path:
            self._load(path, experts)
        for layer in experts.keys() - self.by_layer.keys():
            self.by_layer[layer] = np.zeros(experts[layer])

    def add(self, layer: int, ids: Int32[np.ndarray, "tokens top_k"]) -> float:
        """Count some tokens' picks, and return what they weigh together."""
        if not len(ids):
            return 0
        counts, tokens = self.by_layer[layer], min(len(ids), _MOST_IN_A_STEP)
        counts *= 0.5 ** (tokens / _HALF_LIFE)
        counts += np.bincount(ids.reshape(-1), minlength=len(counts)) * (tokens / len(ids))
        self._has_changed = True
        return tokens * ids.shape[1]

    def ranked(self, layer: int) -> Int32[np.ndarray, " experts"]:
        """The most used first."""
        return np.argsort(-self.by_layer[layer], kind="stable").astype(np.int32)

    def save(self) -> None:
        if not (self._path and self._has_changed):
            return
        self._has_changed = False
        counts = {layer: own.round(2).tolist() for layer, own in sorted(self.by_layer.items())}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as beside:
                new = Path(beside, "new")
                new.write_text(json.dumps({"format": FORMAT, "counts": counts}))
                os.replace(new, self._path)
        except OSError as error:
            logger.warning("the experts' counts will not be kept (%s)", first_line(error))
            self._path = None

    def _load(self, path: Path, experts: Mapping[int, int]) -> None:
        """It keeps the layers that this engine does not load, such as the drafter's."""
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                logger.warning("%s has a newer format, so it is neither used nor replaced", path)
                self._path = None
                return
            found = {int(key): np.array(own, np.float64) for key, own in content["counts"].items()}
            for layer, own in found.items():
                fits = own.shape == (experts.get(layer, own.size),)
                if not (fits and np.isfinite(own).all() and (own >= 0).all()):
                    raise ValueError(f"layer {layer} has no count for each expert")
            self.by_layer = found
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            logger.warning("%s is damaged (%s), so counting starts anew", path, first_line(error))
