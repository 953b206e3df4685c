"""A PEFT adapter that is given in place of a model. Its files and its base model's are seen as one folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from nybble.errors import CheckpointError
from nybble.models.checkpoint.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MORE_TEMPLATES,
    VOCABULARY_FILES,
    is_tokenizer_file,
)
from nybble.models.checkpoint.hub_cache import Folder
from nybble.models.checkpoint.source import ModelNotFoundError, Source, open_alone, open_local
from nybble.user_folders import expand_user

BASE_KEY = "base_model_name_or_path"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
# For generating, for images, and for pooling.
OWN_SETTINGS = re.compile(
    r"(generation|\w*processor|sentence_\w+)_config\.json|config_sentence_\w+\.json|modules\.json|\d+_\w+/.+"
)


class AdaptedSource(Source):
    """A fine-tune may have a tokenizer, a chat template and other settings of its own, which then come first."""

    adapter: Source

    def __init__(self, adapter: Source, base: Source) -> None:
        super().__init__(adapter.name, base.gguf_name)
        self.adapter, self.base, self.modelfile = adapter, base, base.modelfile
        self._tokenizer_home = adapter if adapter.first_of(VOCABULARY_FILES) else base
        settings = (adapter.read_json("tokenizer_config.json") or {}) if self._tokenizer_home is adapter else {}
        has_template = adapter.first_of(TEMPLATE_FILES) or settings.get("chat_template")
        self._template_home = adapter if has_template else base

    @property
    def folder(self) -> Path:
        return self._tokenizer_home.folder

    def describe(self, file_name: str) -> str:
        return self._home(file_name).describe(file_name)

    def first_of(self, file_names: Sequence[str]) -> str | None:
        if all(self._home(name) is self.base for name in file_names):
            return self.base.first_of(file_names)
        return next((name for name in file_names if self._home(name).has(name)), None)

    def path(self, file_name: str) -> Path:
        return self._home(file_name).path(file_name)

    def is_local(self, file_name: str) -> bool:
        return self._home(file_name).is_local(file_name)

    def discard(self, file_name: str) -> bool:
        return self._home(file_name).discard(file_name)

    def listing(self) -> list[str]:
        homes = self.adapter, self.base
        return sorted(name for home in homes for name in home.listing() if self._home(name) is home)

    def size(self, file_name: str) -> int:
        return self._home(file_name).size(file_name)

    def read_into(self, file_name: str, offset: int, buffer: memoryview) -> None:
        self._home(file_name).read_into(file_name, offset, buffer)

    def read_text(self, file_name: str) -> str:
        return self._home(file_name).read_text(file_name)

    def mmproj(self, named: str | None = None) -> Source | None:
        return self.base.mmproj(named)

    def lacks(self, what: str) -> CheckpointError:
        return self.base.lacks(what)

    def _home(self, file_name: str) -> Source:
        if file_name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
            return self.adapter
        if file_name in TEMPLATE_FILES or file_name.startswith(f"{MORE_TEMPLATES}/"):
            return self._template_home
        if is_tokenizer_file(file_name):
            return self._tokenizer_home
        return self.adapter if OWN_SETTINGS.fullmatch(file_name) and self.adapter.has(file_name) else self.base


def open_adapter(path: str, download_dir: Folder | None) -> Source:
    """Without its base. A folder may hold a GGUF file of the merged model too."""
    folder = Source(str(expand_user(path)))
    try:
        return folder if folder.has(ADAPTER_CONFIG) else open_alone(path, download_dir=download_dir)
    except ModelNotFoundError as error:
        raise CheckpointError(f"The adapter {path} was not found. {error}") from None


def base_name(adapter: Source) -> str | None:
    """What it was trained on. A relative path counts from here, as in peft, or else from the adapter's own folder."""
    name = (adapter.read_json(ADAPTER_CONFIG) or {}).get(BASE_KEY)
    if not isinstance(name, str) or not name.strip():
        return None
    candidates = Path(name), adapter.folder / name, adapter.folder.absolute().parent / name
    return next((str(path) for path in candidates if Source(str(path)).has("config.json")), name)


def base_revision(adapter: Source) -> str | None:
    revision = (adapter.read_json(ADAPTER_CONFIG) or {}).get("revision")
    return str(revision) if revision else None


def with_base(adapter: Source, download_weights: bool, download_dir: Folder | None) -> AdaptedSource:
    advice = f"Set {BASE_KEY} in its {ADAPTER_CONFIG} to the model that it was trained on."
    if (name := base_name(adapter)) is None:
        raise CheckpointError(f"{adapter.name} is a LoRA adapter that names no base model. {advice}")
    try:
        base = open_local(name, None, download_dir)
        base = base or open_alone(name, download_weights, base_revision(adapter), download_dir)
    except ModelNotFoundError as error:
        raise CheckpointError(f"{adapter.name} is a LoRA adapter of {name}. {error} {advice}") from None
    if base.adapter or base.has(ADAPTER_CONFIG):
        raise CheckpointError(f"{adapter.name} is a LoRA adapter of {name}, which has an adapter itself. {advice}")
    return AdaptedSource(adapter, base)
