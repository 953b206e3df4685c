"""From the bytes of a request to a validated body, within stated limits."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from nybble.errors import RequestError

B = TypeVar("B", bound=BaseModel)
MAX_DEPTH = 64
MAX_CONTAINERS = 200_000
NOT_AN_OBJECT = "The body must be a JSON object."
TOO_DEEP = f"The JSON is nested more than {MAX_DEPTH} levels deep."
PIECE_BYTES = 2**16
MAX_KEYS = 250_000


def parse_json(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"{NOT_AN_OBJECT} This is not valid JSON: {error}.") from None


def validate(kind: type[B], body: Any) -> B:
    if not isinstance(body, dict):
        raise RequestError(NOT_AN_OBJECT)
    _check_shape(body)
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        # Of a union's complaints, the deepest is about the member that the client meant.
        errors = error.errors(include_url=False, include_input=False)
        field = str(errors[0]["loc"][0])
        first = max((item for item in errors if item["loc"][0] == field), key=lambda item: len(item["loc"]))
        if field == "prompt" and first["type"] != "missing":
            raise RequestError("prompt must be text, a list of token ids, or a list of either.", field) from None
        path = ".".join(str(step) for step in first["loc"] if "[" not in str(step) and step != "str")
        raise RequestError(f"{path[:200]}: {first['msg']}.", field) from None


def _check_shape(body: dict[str, Any]) -> None:
    """Templates, grammars and the reply all recurse, and all need text that UTF-8 can hold."""
    num_containers = 0
    for field, value in body.items():
        level, depth = [field, value], 1
        while level:
            try:
                "".join([item for item in level if type(item) is str]).encode()
            except UnicodeEncodeError:
                name = field.encode(errors="replace").decode()[:200]
                raise RequestError(f"{name} has text with half of a surrogate pair.", name) from None
            containers = [item for item in level if isinstance(item, dict | list)]
            depth += 1
            num_containers += len(containers)
            if containers and depth > MAX_DEPTH:
                raise RequestError(TOO_DEEP, field[:200])
            if num_containers > MAX_CONTAINERS:
                raise RequestError(f"The body has more than {MAX_CONTAINERS:,} objects and lists.", field[:200])
            level = []
            for container in containers:
                level += [*container, *container.values()] if isinstance(container, dict) else container


def refuse_too_many_containers(data: bytes) -> None:
    """Before the body is parsed: parsing millions of objects, lists or keys would stop every other thread."""
    if _num_openings(data) <= MAX_CONTAINERS and data.count(b":") <= MAX_KEYS:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    num_containers = num_keys = num_quotes = 0
    for start in range(0, len(unescaped), PIECE_BYTES):
        runs = unescaped[start : start + PIECE_BYTES].split(b'"')  # every other one is within a string
        structure = b"".join(runs[num_quotes % 2 :: 2])
        num_containers += _num_openings(structure)
        num_keys += structure.count(b":")
        num_quotes += len(runs) - 1
        if num_containers > MAX_CONTAINERS + 1:  # the body itself is not counted
            raise RequestError(f"The body has more than {MAX_CONTAINERS:,} objects and lists.")
        if num_keys > MAX_KEYS:
            raise RequestError(f"The body has more than {MAX_KEYS:,} keys.")


def _num_openings(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")
