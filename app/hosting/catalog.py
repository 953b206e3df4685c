"""The models that a request may name."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from nybble.app.hosting.inventory import models_in
from nybble.engine.lora_request import LoRARequest, plain_name
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError, RequestError
from nybble.models.checkpoint.gguf_choice import is_gguf_name, stem_of
from nybble.models.checkpoint.ollama import short_form

LATEST = ":latest"  # Ollama's clients add it to a name that has no tag
NOT_UTF8 = re.compile("[\udc80-\udcff]")  # a file's name with such bytes cannot be written as JSON


@dataclass(frozen=True)
class ModelEntry:
    """What to load, and its name in the API."""

    name: str
    source: str  # whatever `open_source` takes
    options: EngineOptions
    chat_template: str | None = None
    aliases: tuple[str, ...] = ()  # requests may use these names too

    @property
    def adapters(self) -> tuple[LoRARequest, ...]:
        return self.options.lora_modules or ()

    @property
    def listed_names(self) -> list[str]:
        """A request for one of its adapters is one for this model, too."""
        return [self.name, *self.aliases, *(adapter.lora_name for adapter in self.adapters)]

    def adapter_called(self, name: str | None) -> LoRARequest | None:
        """In any spelling of Ollama's."""
        if not (name and self.adapters):
            return None
        spellings = plain_name(name), plain_name(short_form(name) or name)
        return next((adapter for adapter in self.adapters if plain_name(adapter.lora_name) in spellings), None)

    def is_called(self, name: str) -> bool:
        return name in (self.name, PurePath(self.name).name)

    def may_be_called(self, name: str) -> bool:
        """Names that another model may fit too: any spelling of Ollama's, and a GGUF file's stem or folder."""
        if is_gguf_name(self.name):
            path = PurePath(stem_of(self.name))
            return name in (str(path), path.name, str(path.parent))
        own, asked = short_form(self.name), short_form(name)
        return own is not None and asked is not None and own.lower() == asked.lower()


class Catalog:
    def __init__(self, first: ModelEntry, models_dir: Path | None = None, allowed: Sequence[str] = ()) -> None:
        self.first, self.models_dir = first, models_dir
        # Each gives the models that some work needs, by their names, with why they cannot be removed now.
        self.claims: list[Callable[[], Mapping[str, str]]] = []
        self._added = {source: self.entry(source, source) for source in allowed} | {first.name: first}
        for name in filter(first.adapter_called, (*self._added, *first.aliases)):
            raise OptionError(f"--lora-modules has an adapter called {name!r}, as a model is. Give it another name.")

    def entry(self, name: str, source: str, quantization: str | None = None) -> ModelEntry:
        """With the server's options, less those that were chosen for its first model."""
        options = replace(self.first.options, quantization=quantization, max_model_len=None)
        if source != self.first.source:
            options = options.without_adapters()
            options = replace(options, revision=None, tokenizer=None, tokenizer_revision=None, hf_overrides=None)
            options = replace(options, mmproj=None, mm_processor_kwargs=None)
            options = replace(options, runner="auto", convert="auto", pooler_config=None)
        if options.generation_config != "vllm":  # a folder's may name token ids
            options = replace(options, generation_config="auto")
        if options.speculative_model not in ("ngram", "none"):
            options = replace(options, speculative_model=None, num_speculative_tokens=None)
        return ModelEntry(name, source, options)

    @property
    def allowed(self) -> list[ModelEntry]:
        """Those that were asked for by name, as against those that only lie in the models folder."""
        return list(self._added.values())

    def allow(self, entry: ModelEntry) -> None:
        """From now on its name means this entry."""
        self._added[entry.name] = entry

    def withdraw(self, entry: ModelEntry) -> None:
        self._added.pop(entry.name, None)

    def entries(self) -> list[ModelEntry]:
        taken = {os.path.realpath(entry.source) for entry in self._added.values()}
        stored = [self.entry(name, str(folder)) for name, folder in self.folders().items()]
        others = [
            entry for entry in stored if entry.name not in self._added and os.path.realpath(entry.source) not in taken
        ]
        return [*self._added.values(), *others]

    def find(self, name: str) -> ModelEntry:
        """A name is looked up and never made into a path, so no request can reach another folder."""
        name = name if name in self._added else name.removesuffix(LATEST)
        if name in self._added:
            return self._added[name]
        if name in self.first.aliases or self.first.adapter_called(name):
            return self._added[self.first.name]
        if folder := self.folders().get(name):
            same = (
                entry for entry in self._added.values() if os.path.realpath(entry.source) == os.path.realpath(folder)
            )
            return next(same, None) or self.entry(name, str(folder))
        entries = self.entries()
        if found := next((entry for entry in entries if entry.is_called(name)), None):
            return found
        fitting = [entry for entry in entries if entry.may_be_called(name)]
        if len(fitting) == 1:
            return fitting[0]
        names = ", ".join(repr(listed) for entry in entries for listed in entry.listed_names)
        message = f"The model {name[:200]!r} is not served here. This server has {names}."
        raise RequestError(message, "model", "model_not_found")

    def folders(self) -> dict[str, Path]:
        """The checkpoints in the models folder, as `model` or `org/model`, and its GGUF files."""
        return {name: path for name, path in models_in(self.models_dir).items() if not NOT_UTF8.search(name)}
