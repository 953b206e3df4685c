"""The images in a chat's messages, from whichever form they came in to the one that `render_request` takes."""

from __future__ import annotations

import binascii
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nybble.app.chat.image_prompts import ImagePrompts, PromptImage
from nybble.app.chat.image_urls import read_urls
from nybble.app.chat.images import FORMAT_NAMES, ImageFile, as_shown
from nybble.engine.options import EngineOptions
from nybble.errors import RequestError
from nybble.models.cancellation import check_cancelled

IMAGE_TYPES = ("image", "image_url", "image_pil", "input_image", "computer_screenshot")
URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,20}://|\s*file:", re.IGNORECASE)
DATA_URL = re.compile(r"(?:\s*data:([^,]{0,200}),){1,2}", re.IGNORECASE)  # some clients put a second around the first
URL_SAFE, WHITESPACE = bytes.maketrans(b"-_", b"+/"), b" \t\r\n"
ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"", b"%0D": b""}


def is_image(part: object) -> bool:
    """In the form of any API, of vLLM or of transformers."""
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in IMAGE_TYPES or str(_file_data(part))[:11].lower() == "data:image/"


def image_of(part: Mapping[str, Any]) -> object:
    """Its URL, its base64 or a PIL image. None if it only has the id of a file."""
    source = part.get("source")
    if isinstance(source, Mapping):
        return source.get("url" if source.get("type") == "url" else "data")
    keys = (key for key in ("image_url", "image", "image_pil", "url") if part.get(key) is not None)
    given = part.get(next(keys, "")) if part.get("type") in IMAGE_TYPES else _file_data(part)
    return given.get("url") if isinstance(given, Mapping) else given


def parts_of(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else []


def with_images_read(messages: Any, prompts: ImagePrompts, options: EngineOptions) -> Any:
    """Each image part as {"type": "image", "image": a `PromptImage`}. It judges nothing else."""
    listed = messages if isinstance(messages, list | tuple) else ()
    given = [image_of(part) for message in listed for part in parts_of(message) if is_image(part)]
    if not given:
        return messages
    images = iter(read_images(given, prompts, options, "messages"))

    def read(part: object) -> object:
        return {"type": "image", "image": next(images)} if is_image(part) else part

    return [
        {**message, "content": [*map(read, parts)]} if (parts := parts_of(message)) else message for message in listed
    ]


def read_images(
    given: Sequence[object], prompts: ImagePrompts, options: EngineOptions, param: str
) -> list[PromptImage]:
    """It fetches what the options allow, and reads the files' headers. Nothing is decoded."""
    prompts.check_count(len(given), param)
    names = [f"Image {number}" if len(given) > 1 else "The image" for number in range(1, len(given) + 1)]
    urls = {url: name for url, name in zip(given, names, strict=True) if isinstance(url, str) and URL.match(url)}
    fetched = read_urls(urls, options, param)
    images: list[PromptImage] = []
    for source, name in zip(given, names, strict=True):
        check_cancelled()
        if isinstance(source, str):
            source = fetched[source] if source in fetched else _from_base64(source, name, param)
        images.append(ImageFile(source, name, param) if isinstance(source, bytes) else _from_pil(source, name, param))
    return images


def _file_data(part: Mapping[str, Any]) -> str | None:
    file = part.get("file") if part.get("type") == "file" else part if part.get("type") == "input_file" else None
    data = file.get("file_data") if isinstance(file, Mapping) else None
    return data if isinstance(data, str) else None


def _from_base64(text: str, name: str, param: str) -> bytes:
    """Bare, or in a data URL. The bytes tell the format, whatever type the URL states."""
    head = DATA_URL.match(text)
    if head and not head[1].strip().lower().endswith("base64"):
        raise RequestError(f"{name} is a data URL of {head[1]!r}, not in base64. Send {FORMAT_NAMES} in base64.", param)
    encoded = text[head.end() if head else 0 :].encode(errors="replace")
    if b"%" in encoded:
        for escape, character in ESCAPES.items():
            encoded = encoded.replace(escape, character).replace(escape.lower(), character)
    encoded = encoded.translate(URL_SAFE, WHITESPACE).rstrip(b"=")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except binascii.Error:
        cause = "has base64 that is truncated or damaged" if head else "is not valid base64, and no path is opened"
        raise RequestError(f"{name} {cause}. Send the file's bytes, as in data:image/png;base64,….", param) from None


def _from_pil(given: object, name: str, param: str) -> PromptImage:
    from PIL.Image import Image

    if given is None:
        raise RequestError(
            f"{name} needs a URL or base64 data. No path is opened and no files are stored, so a file_id names none.",
            param,
        )
    if not isinstance(given, Image):
        raise RequestError(f"{name} must be a URL, base64 or a PIL image, not of type {type(given).__name__}.", param)
    try:
        return as_shown(given.copy(), name, param)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise RequestError(f"{name} cannot be read: {error}.", param) from None
