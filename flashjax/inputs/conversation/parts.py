"""Content parts, from any of the protocols and from MCP, as texts and images."""

import json
import mimetypes
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image

from flashjax.errors import FlashjaxError, explaining, require
from flashjax.inputs.conversation.types import Object, Part, object_field, text_field, type_of
from flashjax.inputs.images import ChatImage, decode_data_url

IMAGE_NOTICE = "[Unsupported Image]"  # DeepSeek's API gives the model the same.
_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_IMAGES = ("image_url", "image", "image_pil", "input_image", "output_image", "computer_screenshot")
_FILES = ("document", "file", "input_file", "resource")
_RECORDINGS = ("audio", "input_audio", "output_audio", "audio_url", "video", "video_url")
_PAYLOADS = ("source", "image_url", "data", "base64", "blob", "file_data", "file_id", "file_url")
_IMAGE_MEDIA = re.compile(r"data:image/(png|jpe?g|webp|gif)[;,]", re.I)
_TEXT_MEDIA = ("text/", "application/json", "application/xml", "application/yaml")
_LOCAL_IMAGE = (os.PathLike, bytes, Image.Image)


class UnreadablePart(FlashjaxError):
    """A part that the model cannot take. `notice` stands for it in a tool's result."""

    def __init__(self, kind: str, notice: str) -> None:
        super().__init__(f"a part of type {kind[:60]!a} cannot be read; send text or images")
        self.notice = notice


def as_parts(content: Any) -> list[Any]:
    if content is None:
        return []
    return list(content) if isinstance(content, list | tuple) else [content]


def read_part(part: Any, where: str) -> Iterator[Part]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, _LOCAL_IMAGE):
        yield ChatImage(part, where)
    elif part is not None:
        require(isinstance(part, Mapping), "a content part", part, "text, an image or an object")
        yield from _read_object(part, type_of(part), where)


def read_result_part(part: Any, where: str) -> list[Part]:
    """A tool may return anything. Data is shown as JSON, and what cannot be read gets a notice."""
    if part is None or isinstance(part, (str, *_LOCAL_IMAGE)):
        return list(read_part(part, where))
    if is_part(part):
        try:
            return list(read_part(part, where))
        except UnreadablePart as unreadable:
            return [unreadable.notice]
        except FlashjaxError:
            return [f"[Unsupported content: {part['type']}]"]
    with explaining("a tool's result is not JSON", "give it as text", TypeError, ValueError):
        return [json.dumps(part, ensure_ascii=False)]


def is_part(value: Any) -> bool:
    """It has a part's type and its payload too. A tool's own data may have a `type` of "file"."""
    if not isinstance(value, Mapping):
        return False
    if (kind := value.get("type")) in _TEXTS:
        return isinstance(value.get("text", value.get("value")), str)
    if kind == "search_result":
        return "content" in value
    is_media = kind in (*_IMAGES, *_FILES, *_RECORDINGS)
    return is_media and (kind == "input_file" or not {kind, *_PAYLOADS}.isdisjoint(value))


def _read_object(part: Object, kind: str, where: str) -> Iterator[Part]:
    if kind in _TEXTS:
        yield text_field(object_field(part, "text"), "text", "value", "content")
    elif kind == "resource_link":
        yield from filter(None, (text_field(part, name) for name in ("name", "uri", "description")))
    elif kind in _IMAGES or (not kind and "image_url" in part):
        yield _image(part, kind or "image_url", where)
    elif kind in _FILES:
        yield from _file(part, kind, where)
    elif kind == "search_result":
        yield from filter(None, (text_field(part, "title"), text_field(part, "source")))
        for inner in as_parts(part.get("content")):
            yield from read_part(inner, where)
    else:  # Such as a refusal, or a summary of earlier turns.
        texts = (part.get(name) for name in ("text", kind, "content") if "encrypted" not in kind)
        text = next((text for text in texts if isinstance(text, str)), None)
        if text is None or kind in _RECORDINGS:
            raise UnreadablePart(kind or "none", f"[Unsupported content: {kind}]")
        yield text


def _image(part: Object, kind: str, where: str) -> ChatImage:
    inner = object_field(part, kind, "image_url", "source")
    data = next((inner[name] for name in ("url", "image_url", kind) if inner.get(name)), None)
    if data is None and (encoded := text_field(inner, "data", "base64")):
        data = f"data:{_media_of(inner)};base64,{encoded}"
    if isinstance(data, str) and data.startswith("data:image/svg"):
        raise UnreadablePart("image/svg+xml", IMAGE_NOTICE)
    if data is None and inner.get("file_id"):
        raise FlashjaxError(
            "an image's file_id is not supported, as nothing is stored; send its data"
        )
    wanted = "a path, a data URL, bytes or a Pillow image"
    require(isinstance(data, (str, *_LOCAL_IMAGE)), "an image in the chat", data, wanted)
    return ChatImage(data, where)  # type: ignore[arg-type]


def _media_of(source: Object) -> str:
    named = text_field(source, "media_type", "mediaType", "mimeType", "mime_type")
    return named or mimetypes.guess_type(text_field(source, "filename")[-99:])[0] or ""


def _file(part: Object, kind: str, where: str) -> Iterator[Part]:
    """A file that is text, or an image, is read as that."""
    source = object_field(part, "source", kind)
    media, data = _media_of(source), text_field(source, "file_data", "data", "blob", "base64")
    url = data if data.startswith("data:") else f"data:{media};base64,{data}"
    if data and _IMAGE_MEDIA.match(url):
        yield ChatImage(url, where)
        return
    if source.get("type") == "content":
        body = [
            each for inner in as_parts(source.get("content")) for each in read_part(inner, where)
        ]
    elif "text" in (source.get("type"), source.get("source_type")) or "text" in source:
        body = [text_field(source, "text", "data")]
    elif data and url.removeprefix("data:").startswith(_TEXT_MEDIA):
        with explaining(f"cannot read the {kind}", "send UTF-8 in base64", ValueError):
            body = [decode_data_url(url).decode("utf-8-sig")]
    else:  # These two notices are the ones that DeepSeek's API gives the model.
        described = f"[Unsupported document type: {media or 'unknown'}]"
        raise UnreadablePart(kind, "[Unsupported Document]" if kind == "input_file" else described)
    labels = text_field(part, "title"), text_field(source, "filename"), text_field(part, "context")
    yield from (*filter(None, labels), *body)
