"""The file of tiles that `flashjax bench kernels --tune` has found, by kind of GPU."""

import fcntl
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flashjax.errors import FlashjaxError, first_line, is_integer
from flashjax.utils.log import logger
from flashjax.utils.paths import cache_folder
from pallas_kernels.tuning import Tile, TuningKey

FORMAT = 1
type _ByDevice = dict[str, dict[TuningKey, Tile]]


class _Damaged(FlashjaxError):
    pass


def tiles_file() -> Path:
    return cache_folder() / "tiles.json"


def load_tiles(device_kind: str) -> dict[TuningKey, Tile]:
    try:
        found = _read().get(device_kind, {})
    except FlashjaxError as error:
        logger.warning("the default tiles are in use, as %s", error)
        return {}
    if found:
        logger.info("using %d tuned tiles for %s from %s", len(found), device_kind, tiles_file())
    return found


def save_tiles(device_kind: str, tiles: Mapping[TuningKey, Tile]) -> None:
    """Merge tiles into the file. A damaged file is replaced, but a newer one is refused."""
    path = tiles_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Each GPU of a host may be tuning other sizes.
            try:
                saved = _read()
            except _Damaged:
                logger.warning("%s is damaged, and is replaced", path)
                saved = {}
            saved.setdefault(device_kind, {}).update(tiles)
            devices = {
                kind: [key._asdict() | {"tile": tile._asdict()} for key, tile in own.items()]
                for kind, own in saved.items()
            }
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps({"format": FORMAT, "devices": devices}, indent=1))
            partial.replace(path)
    except OSError as error:
        raise FlashjaxError(
            f"cannot write {path} ({error.strerror}); set XDG_CACHE_HOME to another folder"
        ) from error


def _read() -> _ByDevice:
    path = tiles_file()
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format"]) == FORMAT:
            return {kind: dict(map(_entry, own)) for kind, own in content["devices"].items()}
        if not version > FORMAT:
            raise ValueError(f"its format is {version}")
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise FlashjaxError(f"{path} cannot be read ({error.strerror})") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _Damaged(f"{path} is damaged ({first_line(error)}); delete it") from error
    raise FlashjaxError(f"{path} has the newer format {version}; upgrade flashjax or delete it")


def _entry(entry: dict[str, Any]) -> tuple[TuningKey, Tile]:
    key = TuningKey(entry["kernel"], entry["tokens"], tuple(entry["shape"]), entry["dtype"])
    tile = Tile._make(entry["tile"][name] for name in Tile._fields)
    for name, size in tile._asdict().items():
        if not is_integer(size) or size < 1 or (name != "stages" and size.bit_count() > 1):
            raise ValueError(f"a tile's {name} is {size!r}")
    return key, tile
