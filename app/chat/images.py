"""An image as a client sends it, as an upright RGB image."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nybble.app.chat.image_prompts import ImagePrompts
from nybble.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_PARTS = ("image", "image_url", "image_pil")  # each holds its image under the key of the same name


def read_image(given: object, param: str) -> Image:
    """Of a data URL, or of a PIL image in any mode."""
    from PIL import Image

    if isinstance(given, Image.Image):
        return given if given.mode == "RGB" else given.convert("RGB")
    head, _, encoded = str(given).partition(";base64,")
    if not head.startswith("data:"):
        raise RequestError("An image must be a data URL, as in data:image/png;base64,….", param)
    try:
        return Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    except (ValueError, OSError):
        raise RequestError("An image's data is no image that can be read.", param) from None


def with_decoded_images(messages: Any, prompts: ImagePrompts) -> Any:
    """Each image part as {"type": "image", "image": PIL.Image}, which is what `render_request` takes."""
    if not isinstance(messages, list | tuple):
        return messages
    prompts.check_count(sum(_is_image(part) for message in messages for part in _parts(message)))
    return [
        {**message, "content": [*map(_decoded, parts)]} if (parts := _parts(message)) else message
        for message in messages
    ]


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else []


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _decoded(part: Any) -> Any:
    if not _is_image(part):
        return part
    given = part.get(part["type"])
    return {"type": "image", "image": read_image(given.get("url") if isinstance(given, Mapping) else given, "messages")}
