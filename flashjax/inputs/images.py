"""Reading images, fitting them to the vision tower's grid, and placing them in a prompt."""

import base64
import contextlib
import dataclasses
import functools
import hashlib
import io
import math
import os
import urllib.parse
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import BFloat16, UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from flashjax.config import VisionConfig
from flashjax.errors import FlashjaxError, first_line
from flashjax.inputs.costly_work import run_costly

MAX_PIXELS = 64_000_000
MAX_SIDE = 250_000  # Resizing takes memory by the length of a side, however thin the image.
_SECONDS_PER_IMAGE, _SECONDS_PER_PIXEL = 0.02, 20e-9
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_GREY = (127, 127, 127)

type ImageData = str | os.PathLike[str] | bytes | Image.Image
type ImageSource = ImageData | ChatImage


class ChatImage(NamedTuple):
    """An image, and the message that holds it, for errors to name."""

    data: ImageData
    where: str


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
    _check_placeholders(token_ids, sources, placeholder)
    ids: list[int] = []
    spans: list[Span] = []
    for token in token_ids:
        if token != placeholder or len(ids) > limit:
            ids.append(token)
            continue
        spans.append(span := _span(sources, len(spans), len(ids), config))
        ids += [placeholder] * span.grid.tokens
    return ids, spans


def place_last_images(
    token_ids: Sequence[int],
    sources: Sequence[ImageSource],
    placeholder: int,
    config: VisionConfig,
    limit: int,
) -> tuple[list[int], list[Span]]:
    """As `place_images`, for at most the last `limit` tokens. No image is kept in part."""
    _check_placeholders(token_ids, sources, placeholder)
    backwards: list[int] = []
    spans: list[Span] = []  # Each starts at minus its distance from the end.
    for token in reversed(token_ids):
        if len(backwards) == limit:
            break
        if token != placeholder:
            backwards.append(token)
            continue
        span = _span(sources, len(sources) - 1 - len(spans), 0, config)
        if len(backwards) + span.grid.tokens > limit:
            break
        backwards += [placeholder] * span.grid.tokens
        spans.append(dataclasses.replace(span, start=-len(backwards)))
    if not backwards:
        raise FlashjaxError("truncate_prompt_tokens is less than the last image's tokens; raise it")
    moved = [dataclasses.replace(span, start=span.start + len(backwards)) for span in spans]
    return backwards[::-1], moved[::-1]


def decode_data_url(url: str) -> bytes:
    header, _, body = url.partition(",")
    data = urllib.parse.unquote_to_bytes(body)
    return base64.b64decode(data) if header.lower().endswith(";base64") else data


def _check_placeholders(ids: Sequence[int], sources: Sequence[ImageSource], token: int) -> None:
    if (count := ids.count(token)) != len(sources):
        raise FlashjaxError(
            f"the prompt has {count} image placeholders (id {token}) for {len(sources)} "
            "images; give one for each"
        )


def _span(sources: Sequence[ImageSource], index: int, start: int, config: VisionConfig) -> Span:
    source, name = sources[index], f"image {index + 1}"
    data = source.data if isinstance(source, ChatImage) else source
    name += f" (in {source.where})" if isinstance(source, ChatImage) else ""
    with contextlib.ExitStack() as stack:
        with _reading(name):
            is_own = not isinstance(data, Image.Image)
            if not isinstance(data, Image.Image):
                data = stack.enter_context(Image.open(_file(data, name), formats=_FORMATS))
        _check_size(*data.size, name)  # Known from the header, before any decoding.
        work = functools.partial(_decode, data, is_own, name, start, config)
        return run_costly(work, _SECONDS_PER_IMAGE + data.width * data.height * _SECONDS_PER_PIXEL)


def _decode(
    picture: Image.Image, is_own: bool, name: str, start: int, config: VisionConfig
) -> Span:
    with _reading(name):
        picture = _upright_rgb(picture if is_own else picture.copy())
    grid, size = plan_grid(*picture.size, config), config.patch_size
    pixels = _fit(picture, grid.patch_columns * size, grid.patch_rows * size)
    return Span(
        start, grid, pixels, hashlib.sha256(repr(grid).encode() + pixels.tobytes()).digest()
    )


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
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


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(name)
    if max(width, height) > MAX_SIDE:
        raise FlashjaxError(f"{name} has a side over the limit of {MAX_SIDE:,} pixels; shrink it")
    if not width * height:
        raise FlashjaxError(f"{name} has no pixels; give one of at least 1 by 1")


def _upright_rgb(picture: Image.Image) -> Image.Image:
    """As a viewer shows it on a white page. An animation gives its first frame."""
    picture.load()
    with contextlib.suppress(Exception):  # The pixels are sound, and are shown as they are.
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        values = np.asarray(picture)
        grey = (values.clip(0, 65535) >> 8).astype(np.uint8)
        grey[values == picture.info.get("transparency", -1)] = 255
        picture = Image.fromarray(grey)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    page = Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    return page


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
