"""How a caller names a LoRA adapter. The command line imports this, so it imports no torch."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nybble.errors import OptionError, RequestError

JSON_KEYS = {"name", "path", "base_model_name"}
FORMS = """NAME=PATH, or JSON such as '{"name": "sql", "path": "./adapter"}'"""


@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM. An adapter is told from others by what its files hold, so ids and names may be used again."""

    lora_name: str
    lora_int_id: int
    lora_path: str  # a folder, a Hugging Face name or a GGUF file
    base_model_name: str | None = None
    load_inplace: bool = False  # files that have changed are always read again

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise RequestError(f"lora_path must name an adapter's folder, and is {self.lora_path!r}.", "lora_request")
        object.__setattr__(self, "lora_path", os.fspath(self.lora_path))


def parse_lora_modules(given: Any) -> tuple[LoRARequest, ...]:
    """Of --lora-modules: one or a list, or a dict of paths by name."""
    if isinstance(given, Mapping) and set(given) - JSON_KEYS:
        given = [{"name": name, "path": path} for name, path in given.items()]
    listed = given if isinstance(given, list | tuple) else [given]
    modules = tuple(_parse(module, number) for number, module in enumerate(listed, 1))
    # Ollama's clients ignore case, and add the tag.
    names = Counter(plain_name(module.lora_name) for module in modules)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise OptionError(f"--lora-modules has several adapters called {repeated[0]!r}. Give each its own name.")
    return modules


def plain_name(name: str) -> str:
    return name.lower().removesuffix(":latest")


def _parse(given: Any, number: int) -> LoRARequest:
    if isinstance(given, LoRARequest):
        return given
    fields = given
    if isinstance(given, str) and given.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            fields = json.loads(given)
    elif isinstance(given, str):
        before, _, after = given.partition("=")
        fields = {"name": before.strip(), "path": after.strip()}
    match fields:
        case {"name": str(name), "path": str() | os.PathLike() as path} if name and path and set(fields) <= JSON_KEYS:
            return LoRARequest(name, number, os.fspath(path), fields.get("base_model_name"))
    raise OptionError(f"--lora-modules takes {FORMS}, not {given!r:.200}.")
