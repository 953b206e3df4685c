"""The input file: one request a line."""

import codecs
import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble.app.api.service import ALL_REPLIES
from nybble.app.api.validation import parse_json
from nybble.app.batch.results import FORMAT_VERSION, ID_PREFIX
from nybble.errors import OptionError, RequestError
from nybble.files import decode_text

# In the order that templates write them, so that sorting by these brings shared prefixes together.
PROMPT_FIELDS = ("cache_salt", "user", "tools", "system", "instructions", "messages", "input", "prompt")
PADDING = b" \t\x00\x1a"


@dataclass
class Line:
    number: int
    digest: bytes  # of its text
    repeat: int  # counts the lines with that text
    custom_id: Any = None
    url: str = ""
    body: Any = None
    error: RequestError | None = None

    def result_id(self, model_key: str, version: int = FORMAT_VERSION) -> str:
        """The same line for the same model always has the same one."""
        key = hashlib.sha256(f"{model_key!a}\n{self.repeat}\n".encode() + self.digest).hexdigest()[:32]
        return f"{ID_PREFIX}{version}_{key}"

    def prefix_order(self) -> str:
        prompt = [self.body.get(key) for key in PROMPT_FIELDS] if isinstance(self.body, dict) else None
        with suppress(RecursionError):
            return json.dumps(prompt, sort_keys=True)
        return ""


def read_lines(path: Path) -> list[Line]:
    try:
        # As UTF-8 again: result ids hash those bytes, and a str would also be split at U+2028.
        data = decode_text(path.read_bytes(), path).encode()
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    if _is_one_value(data.strip()):
        raise OptionError(f"{path} is one JSON value, not JSONL. Write one request on each line, as `jq -c` does.")
    lines = []
    repeats = Counter[bytes]()
    first_lines: dict[str, int] = {}  # by custom_id
    for number, padded in enumerate(data.splitlines(), 1):
        text = padded.removeprefix(codecs.BOM_UTF8).strip(PADDING)  # files that were joined have a mark in the middle
        if not text:
            continue
        digest = hashlib.sha256(text).digest()
        repeats[digest] += 1
        line = Line(number, digest, repeats[digest])
        try:
            _fill(line, parse_json(text.decode()), first_lines)
        except RequestError as error:
            line.error = error
        lines.append(line)
    if not lines:
        raise OptionError(f"{path} has no requests. Give a JSONL file with one on each line.")
    return lines


def _is_one_value(data: bytes) -> bool:
    """A list of requests, or one request over several lines."""
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(data), list) or b"\n" in data
    return False


def _fill(line: Line, request: object, first_lines: dict[str, int]) -> None:
    if not isinstance(request, dict):
        raise RequestError("It must be a JSON object with custom_id, url and body.")
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str | int):
        raise RequestError("It needs a custom_id, as text.", "custom_id")
    line.custom_id, line.url, line.body = custom_id, str(request.get("url")), request.get("body")
    first = first_lines.setdefault(repr(custom_id), line.number)
    if first != line.number:
        raise RequestError(f"Line {first} already has this custom_id.", "custom_id")
    method = str(request.get("method") or "POST")
    if method.upper() != "POST":
        raise RequestError(f"The method must be POST, not {method[:80]!a}.", "method")
    if line.url not in ALL_REPLIES:
        raise RequestError(f"The url must be one of {', '.join(ALL_REPLIES)}, not {line.url[:80]!a}.", "url")
    if isinstance(line.body, dict) and line.body.get("stream"):
        raise RequestError("A batch cannot stream. Leave stream out.", "stream")
