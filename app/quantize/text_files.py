"""A user's text or JSON file as samples: plain text, conversations, or token ids."""

import codecs
import gzip
import json
import logging
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

from nybble.errors import OptionError

log = logging.getLogger(__name__)

Sample = str | list[dict[str, Any]] | list[int]

LARGEST_READ_BYTES = 2**26  # far more than any calibration uses; a corpus is read only this far
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TEXT_KEYS = ("text", "content", "body", "document", "code")
MESSAGE_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("instruction", "prompt", "question", "input", "context")
ANSWER_KEYS = ("output", "response", "completion", "answer")
CONTENT_KEYS = ("content", "value", "text")  # of a message
ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]|(?:```|//|#).*)*+")  # with comments and Markdown fences
CONTROL_CHARACTERS = re.compile(r"[\0-\x08\x0e-\x1f]")
OTHER_KINDS = {b"PAR1": "Parquet", b"%PDF": "PDF", b"PK\x03\x04": "zip or Office", b"ARROW1": "Arrow", b"{\\rtf": "RTF"}
OTHER_COMPRESSIONS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2"}


def read_samples(path: Path) -> list[Sample]:
    """Plain text is one sample. JSON has one for each record."""
    text, is_whole = _read_text(path)
    found: list[Sample] = [text]
    if path.name.lower().removesuffix(".gz").endswith(JSON_SUFFIXES) or _starts_as_json(text):
        found = [_sample(record, f"{path}, {place},") for place, record in _records(text, path, is_whole)]
    samples = [sample for sample in found if (sample.strip() if isinstance(sample, str) else sample)]
    if not samples:
        raise OptionError(f"{path} is empty. Give a file of text, or JSONL with `text` or `messages` on each line.")
    if len(samples) < len(found):
        log.info("%d of the %d records in %s are empty.", len(found) - len(samples), len(found), path)
    return samples


def _read_text(path: Path) -> tuple[str, bool]:
    try:
        with path.expanduser().open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(LARGEST_READ_BYTES)
    except (OSError, EOFError, RuntimeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise OptionError(f"Cannot read {path}: {reason}. Give a text or JSONL file.") from None
    if kind := next((kind for magic, kind in OTHER_KINDS.items() if data.startswith(magic)), None):
        raise OptionError(f"{path} is a {kind} file. Export it as plain text or JSONL.")
    if kind := next((kind for magic, kind in OTHER_COMPRESSIONS.items() if data.startswith(magic)), None):
        raise OptionError(f"{path} is compressed with {kind}. Unpack it, or use gzip.")
    if not (is_whole := len(data) < LARGEST_READ_BYTES):
        log.info("Reading only the first %d MB of %s.", LARGEST_READ_BYTES // 10**6, path)
    try:
        text = codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data, final=is_whole)
    except UnicodeDecodeError as error:
        text = data.decode("cp1252", errors="replace")
        # In Western text, letters outside ASCII are few. Anything else could be any of a dozen encodings.
        if "\ufffd" in text or sum(map(str.isascii, text)) < 0.9 * len(text) or _has_utf8(data):
            raise OptionError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
        warnings.warn(f"{path} is not UTF-8, and was read as Windows-1252.", stacklevel=2)
    text = text.rstrip("\0\x1a")
    if "\0" in text and len(CONTROL_CHARACTERS.findall(text, 0, 10**5)) > max(min(len(text), 10**5) / 100, 1):
        raise OptionError(f"{path} is a binary file. Give plain text or JSONL.")
    return re.sub(r"\r\r?\n|\r", "\n", text.replace("\0", "").lstrip("\ufeff")), is_whole


def _has_utf8(data: bytes) -> bool:
    return not data.decode("utf-8", errors="ignore").isascii()


def _starts_as_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:', text))


def _records(text: str, path: Path, is_whole: bool) -> Iterator[tuple[str, Any]]:
    """Values one after another, on one line each or not, or the items of one list."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    # A list too long to be read whole is taken item by item, as if it had no brackets.
    if not is_whole and (opening := re.match(r"\s*\[(?=\s*\{)", text)):
        position = opening.end()
    counted = 0
    while (position := BETWEEN_RECORDS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if not is_whole and len(text) - position < LARGEST_READ_BYTES // 16:
                return
            where = f"line {error.lineno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else f"line {line}"
            raise OptionError(f"{path} is not valid JSON at {where}. Repair or remove that record.") from None
        if isinstance(value, dict) and list(value) in (["data"], ["rows"], ["samples"]):
            [value] = value.values()
        if isinstance(value, list) and not _is_bare_conversation(value) and not _is_tokens(value):
            yield from ((f"item {number} from line {line}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _sample(record: Any, place: str) -> Sample:
    if isinstance(record, str) or _is_tokens(record):
        return record
    if _is_conversation(record):
        return [*map(_message, record)]
    fields = _fields(record)
    if _is_tokens(fields.get("input_ids")):
        return _without_padding(fields["input_ids"], fields.get("attention_mask"))
    strings = {key: value for key, value in fields.items() if isinstance(value, str) and value.strip()}
    for value in (fields[key] for key in MESSAGE_KEYS if fields.get(key)):
        if not _is_conversation(value):
            raise OptionError(f"{place} needs a list of messages, each with a `role` and its `content`.")
        system = [{"role": "system", "content": strings["system"]}] if "system" in strings else []
        return [*system * (_role(value[0]) != "system"), *map(_message, value)]
    if text := next((strings[key] for key in TEXT_KEYS if key in strings), None):
        return text
    turns = {"system": ("system",), "user": QUESTION_KEYS, "assistant": ANSWER_KEYS}
    contents = {role: "\n\n".join(strings[key] for key in keys if key in strings) for role, keys in turns.items()}
    if contents["user"]:
        return [{"role": role, "content": content} for role, content in contents.items() if content]
    blank = (key for key, value in fields.items() if not value or isinstance(value, str))
    if record in (None, {}) or {*blank} & {*TEXT_KEYS, *MESSAGE_KEYS}:
        return ""
    has = f"the keys {', '.join(fields)}" if fields else json.dumps(record)[:40]
    raise OptionError(f"{place} has {has}. Each record needs a string in `text`, or a list in `messages`.")


def _fields(record: Any) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


def _without_padding(token_ids: list[int], mask: Any) -> list[int]:
    if not isinstance(mask, list) or len(mask) != len(token_ids):
        return token_ids
    return list(compress(token_ids, mask))


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_bare_conversation(value: Any) -> bool:
    """A list of letters or posts has a `from` or a `role` in each record too, but no user or assistant."""
    return _is_conversation(value) and any(_role(each) in ("user", "assistant") for each in value)


def _is_message(record: Any) -> bool:
    return bool(_role(record) and {*CONTENT_KEYS, "tool_calls", "function_call"} & set(_fields(record)))


def _role(record: Any) -> str:
    fields = _fields(record)
    role = str(fields.get("role") or fields.get("from") or "").strip().lower()
    return ROLES.get(role, role)


def _message(record: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's form, from that or from ShareGPT's."""
    fields = _fields(record)
    content = next((fields[key] for key in CONTENT_KEYS if fields.get(key) is not None), None)
    others = {key: value for key, value in fields.items() if key not in (*CONTENT_KEYS, "from")}
    return {**others, "role": _role(record), "content": content}
