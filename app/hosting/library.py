"""The models that a server can load. The web UI finds a model only by looking its name up here."""

import os
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.inventory import StoredModel, describe, hub_models, ollama_models
from nybble.errors import RequestError

STORED = "stored"  # a precision, beside these values of --quantization
QUANTIZATIONS = {"int8": "8-bit", "int4": "4-bit", "fp8": "FP8", "nf4": "NF4"}
NEEDS_KEY = (
    "This server is open to the network and has no key, so visitors may chat but not manage its models. "
    "Start it with --api-key, or on 127.0.0.1."
)


@dataclass(frozen=True)
class LocalModel:
    entry: ModelEntry
    stored: StoredModel

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def folder(self) -> Path:
        """For a GGUF model, its file."""
        return self.stored.path

    @property
    def is_quantized(self) -> bool:
        return self.stored.is_quantized

    def precision_in(self, entry: ModelEntry) -> str:
        """The inverse of `at`. The entry's --quantization may only name the stored format."""
        asked = entry.options.quantization
        precision = "nf4" if asked == "bitsandbytes" else asked or STORED
        return precision if precision in QUANTIZATIONS and not self.is_quantized else STORED

    def at(self, precision: str) -> ModelEntry:
        if precision not in (STORED, *QUANTIZATIONS):
            raise RequestError(f"Choose a precision: {', '.join((STORED, *QUANTIZATIONS))}.")
        if self.is_quantized and precision != STORED:
            raise RequestError(f"{short_name(self.name)} is already quantized, so it runs only as stored.")
        options = replace(self.entry.options, quantization=None if precision == STORED else precision)
        return replace(self.entry, options=options)


class Library:
    """Its methods read the disk. With `shows_hub_cache` it also has the hub cache's models, and Ollama's."""

    def __init__(self, catalog: Catalog, shows_hub_cache: bool) -> None:
        self._catalog, self._shows_hub_cache = catalog, shows_hub_cache
        self._download_dir = catalog.first.options.download_dir

    def models(self, with_pooling: bool = False) -> list[LocalModel]:
        """Embedding models and rerankers from those two places come only `with_pooling`."""
        found = []
        for entry in self._catalog.entries():
            if stored := describe(entry.source, entry.options.revision, self._download_dir):
                found.append(LocalModel(entry, stored))
        if not self._shows_hub_cache:
            return found
        names = {name for model in found for name in (model.name, model.stored.name)}
        for stored in (*hub_models(self._download_dir), *ollama_models()):
            if stored.pools and not with_pooling:
                continue
            # The engine would take a folder of that name for the model.
            if stored.name not in names and stored.revision is None and not os.path.isdir(stored.name):  # noqa: PTH112
                found.append(LocalModel(self._catalog.entry(stored.name, stored.source), stored))
        return found

    def find(self, name: object) -> LocalModel:
        if found := next((model for model in self.models(with_pooling=True) if model.name == name), None):
            return found
        message = f"There is no model {str(name)[:200]!r} on this machine." if name else "Choose a model."
        raise RequestError(message, "model", "model_not_found")


def short_name(name: str) -> str:
    """A model that was given by its folder goes by the last part."""
    return PurePath(name).name or name if name.startswith(("/", "~", ".")) else name
