"""A body may be large only by its images. All else in it is slow to parse, escape or tokenize."""

import re
from collections.abc import Iterator
from typing import Any

from nybble.app.chat.image_parts import image_of, is_image
from nybble.errors import RequestError

MAX_BODY_BYTES = 8 * 2**20
MAX_BYTES_WITH_IMAGES = 128 * 2**20
TOO_LARGE = (
    f"The body is too large. It may take {MAX_BODY_BYTES >> 20} MiB, "
    f"and with a chat's images {MAX_BYTES_WITH_IMAGES >> 20} MiB."
)
# Within JSON this is always a string's text, up to the next quote.
BASE64_START = re.compile(rb'"(?:data:[^"]{59}|[\w+/\\%-]{64})', re.IGNORECASE)
HOLDS_PARTS = ("messages", "input", "content", "output", "source")


def too_large() -> RequestError:
    return RequestError(TOO_LARGE, None, "request_too_large")


def check_unparsed(data: bytes) -> None:
    """Only long strings that look like base64 may be past the limit."""
    if len(data) <= MAX_BODY_BYTES:
        return
    room, start = MAX_BODY_BYTES, 0
    while found := BASE64_START.search(data, start, start + room):
        room -= found.end() - start
        if (start := data.find(b'"', found.end())) < 0:
            raise too_large()
    if len(data) - start > room:
        raise too_large()


def check_parsed(body: Any, num_bytes: int) -> None:
    """Only now is it known which of those strings are images."""
    if num_bytes > MAX_BODY_BYTES and _num_characters(body) - sum(map(len, images_in(body))) > MAX_BODY_BYTES:
        raise too_large()


def images_in(body: Any) -> Iterator[str]:
    """Their URLs or their base64, in a parsed body of any API."""
    waiting = [body]
    while waiting:
        match value := waiting.pop():
            case list():
                waiting += [item for item in value if isinstance(item, dict)]
            case dict() if is_image(value):
                yield from _texts([image_of(value)])
            case dict():
                yield from _texts(value.get("images"))  # Ollama's
                waiting += [value[key] for key in HOLDS_PARTS if key in value]


def _texts(items: object) -> list[str]:
    return [item for item in items if isinstance(item, str)] if isinstance(items, list) else []


def _num_characters(body: Any) -> int:
    total, waiting = 0, [body]
    while waiting:
        match value := waiting.pop():
            case str():
                total += len(value)
            case list():
                waiting += value
            case dict():
                waiting += [*value, *value.values()]
    return total
