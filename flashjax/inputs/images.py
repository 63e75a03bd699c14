"""Reading images, fitting them to the vision tower's grid, and placing them in a prompt."""

import base64
import dataclasses
import hashlib
import io
import math
import os
import urllib.parse
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import BFloat16, UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from flashjax.config import VisionConfig
from flashjax.errors import FlashjaxError, first_line

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_GREY = (127, 127, 127)

type ImageSource = str | os.PathLike[str] | bytes | Image.Image


class Grid(NamedTuple):
    """An image's size in patches, and in the cells of patches that become tokens."""

    patch_rows: int
    patch_columns: int
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        """The image's token count, with a start, an end, and a newline after each row."""
        return self.rows * (self.columns + 1) + 2


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """An image, and the positions that it fills in a sequence."""

    start: int
    grid: Grid
    pixels: UInt8[np.ndarray, "height width 3"]
    digest: bytes

    @property
    def end(self) -> int:
        return self.start + self.grid.tokens

    def patches(self) -> BFloat16[np.ndarray, "patches channels*size*size"]:
        rows, columns = self.grid.patch_rows, self.grid.patch_columns
        values = (self.pixels.astype(np.float32) / 127.5 - 1).astype(ml_dtypes.bfloat16)
        cut = values.reshape(rows, len(values) // rows, columns, -1, 3)
        return cut.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)


def spans_in(spans: Sequence[Span], start: int, end: int) -> list[Span]:
    return [span for span in spans if span.start < end and start < span.end]


def plan_grid(width: int, height: int, config: VisionConfig) -> Grid:
    patch, ratio, budget = config.patch_size, config.downsample_ratio, config.max_image_tokens

    def grid(patch_rows: int, patch_columns: int) -> Grid:
        cells = (math.ceil(patches / ratio) for patches in (patch_rows, patch_columns))
        return Grid(patch_rows, patch_columns, *cells)

    if width * height < config.min_pixels:
        growth = math.sqrt(config.min_pixels / (width * height))
        width, height = max(int(width * growth), 1), max(int(height * growth), 1)
    if (whole := grid(math.ceil(height / patch), math.ceil(width / patch))).tokens <= budget:
        return whole
    aspect = height / width
    across = math.sqrt((budget - 2) / aspect + 0.25) - 0.5  # The most cells in a row.
    if across < 1:
        return grid((budget - 2) // 2 * ratio, ratio)
    if across * aspect < 1:
        return grid(ratio, (budget - 3) * ratio)
    cell = patch * ratio
    shrink = min(math.floor(across) * cell / width, math.floor(across * aspect) * cell / height)
    return grid(*(max(math.floor(side * shrink / patch), 1) for side in (height, width)))


def place_images(
    token_ids: Sequence[int],
    sources: Sequence[ImageSource],
    placeholder: int,
    config: VisionConfig,
    limit: int,
) -> tuple[list[int], list[Span]]:
    """Expand each placeholder to its image's span, up to the first that starts past `limit`."""
    if (count := token_ids.count(placeholder)) != len(sources):
        raise FlashjaxError(
            f"the prompt has {count} image placeholders (id {placeholder}) for {len(sources)} "
            "images; give one for each"
        )
    ids: list[int] = []
    spans: list[Span] = []
    for token in token_ids:
        if token != placeholder or len(ids) > limit:
            ids.append(token)
            continue
        picture = _read(sources[len(spans)], f"image {len(spans) + 1}")
        grid = plan_grid(*picture.size, config)
        size = config.patch_size
        pixels = _fit(picture, grid.patch_columns * size, grid.patch_rows * size)
        digest = hashlib.sha256(repr(grid).encode() + pixels.tobytes()).digest()
        spans.append(Span(len(ids), grid, pixels, digest))
        ids += [placeholder] * grid.tokens
    return ids, spans


def decode_data_url(url: str) -> bytes:
    header, _, body = url.partition(",")
    data = urllib.parse.unquote_to_bytes(body)
    return base64.b64decode(data) if header.lower().endswith(";base64") else data


def _read(source: ImageSource, name: str) -> Image.Image:
    """Decode to upright RGB. Alpha is dropped, and an animation gives its first frame."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(source, Image.Image):
                return _upright_rgb(source, name)
            with Image.open(_file(source, name), formats=_FORMATS) as picture:
                return _upright_rgb(picture, name)
    except FlashjaxError:
        raise
    except UnidentifiedImageError:
        raise FlashjaxError(f"cannot read {name}; give a PNG, JPEG, WebP or GIF") from None
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise FlashjaxError(
            f"cannot read {name} ({first_line(error)[:200]}); give a whole PNG, JPEG, WebP or GIF"
        ) from error


def _file(source: str | os.PathLike[str] | bytes, name: str) -> io.BytesIO | str:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    location = os.fspath(source)
    if location.startswith("data:"):
        return io.BytesIO(decode_data_url(location))
    if location.startswith(("http://", "https://")):
        raise FlashjaxError(
            f"{name} is a web address, which is not fetched; give a file or a data URL"
        )
    if location.startswith("file://"):
        location = urllib.parse.unquote(urllib.parse.urlparse(location).path)
    return os.path.expanduser(location)


def _upright_rgb(picture: Image.Image, name: str) -> Image.Image:
    if picture.width * picture.height > MAX_PIXELS:  # Known from the header, before any decoding.
        raise _too_large(name)
    if not picture.width * picture.height:
        raise FlashjaxError(f"{name} has no pixels; give one of at least 1 by 1")
    picture.load()
    try:
        picture = ImageOps.exif_transpose(picture)
    except Exception:  # The pixels are sound, and viewers too show them as they are.
        picture = picture.copy()
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    picture.info.pop("transparency", None)
    return picture.convert("RGB")


def _too_large(name: str) -> FlashjaxError:
    return FlashjaxError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels; shrink it")


def _fit(picture: Image.Image, width: int, height: int) -> UInt8[np.ndarray, "height width 3"]:
    """Resize, keeping the aspect, and pad with grey. `ImageOps.pad` rounds thin images to 0."""
    if picture.width / picture.height > width / height:
        size = width, max(round(picture.height / picture.width * width), 1)
    else:
        size = max(round(picture.width / picture.height * height), 1), height
    canvas = Image.new("RGB", (width, height), _GREY)
    corner = round((width - size[0]) / 2), round((height - size[1]) / 2)
    canvas.paste(picture.resize(size, Image.Resampling.BICUBIC), corner)
    return np.asarray(canvas)
