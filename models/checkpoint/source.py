"""Where a checkpoint's files come from."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nybble.errors import CheckpointError, OptionError
from nybble.files import decode_text
from nybble.models.checkpoint.file_names import (
    ADAPTER_CONFIG,
    GGUF_MAGIC,
    MORE_TEMPLATES,
    companion_name,
    gguf_parts,
    is_model_weights,
)
from nybble.models.checkpoint.gguf_choice import (
    GGUF_GLOB,
    choose_in_folder,
    gguf_models,
    has_transformers_model,
    is_gguf_name,
    means_gguf,
)
from nybble.models.checkpoint.mmproj_choice import choose_mmproj
from nybble.user_folders import expand_user

if TYPE_CHECKING:
    from nybble.models.checkpoint.gguf.header import Header
    from nybble.models.checkpoint.ollama import Modelfile

WEIGHTS = ("model.safetensors", "model.safetensors.index.json")  # a mirror of the hub may give no listing
LFS_POINTER = b"version https://git-lfs"


class DamagedFileError(CheckpointError):
    """A fresh copy of the file may be sound."""


class ModelNotFoundError(CheckpointError):
    """No folder, file, store or repository has that name, as far as can be told."""


class Source:
    """A folder. `HubSource` is the same over a repository, and `OllamaSource` over Ollama's blobs."""

    modelfile: "Modelfile | None" = None  # of a model in Ollama's store
    adapter: "Source | None" = None  # one that belongs to the model, and whose files are elsewhere

    def __init__(self, name: str, gguf_name: str | None = None) -> None:
        self.name = name
        self.gguf_name = gguf_name  # the GGUF file that is the model, or its first part

    @cached_property
    def gguf(self) -> "Header":
        from nybble.models.checkpoint.gguf.header import read_header

        assert self.gguf_name is not None
        return read_header(self, self.gguf_name)

    def describe(self, file_name: str) -> str:
        """The file, as an error names it."""
        return f"{file_name} of {self.name}"

    @property
    def folder(self) -> Path:
        """Has every tokenizer and template file, so transformers can load the tokenizer from it."""
        return Path(self.name)

    def first_of(self, file_names: Sequence[str]) -> str | None:
        """The first of these files that the checkpoint has."""
        # Path.is_file raises for a name that is too long, and in a folder that may not be read.
        return next((name for name in file_names if os.path.isfile(self.path(name))), None)  # noqa: PTH113

    def has(self, file_name: str) -> bool:
        return self.first_of([file_name]) is not None

    def path(self, file_name: str) -> Path:
        return self.folder / file_name

    def mmproj(self, named: str | None = None) -> "Source | None":
        """Of a GGUF model: the file with its vision tower, if it has one. `named` picks one of a repository's."""
        return None

    def companion(self, file_name: str) -> tuple["Source", str]:
        """Where one of the files is that `nybble quantize` adds to a model, and its name there."""
        return self, file_name

    def is_local(self, file_name: str) -> bool:
        """Whether reading the file stays on this machine."""
        return True

    def discard(self, file_name: str) -> bool:
        """Of a file that was found damaged: whether reading it again will read a fresh copy."""
        return False

    def listing(self) -> list[str]:
        """The names in the folder, and the named chat templates below it."""
        try:
            paths = [*self.folder.iterdir(), *self.folder.glob(f"{MORE_TEMPLATES}/*")]
            return sorted(path.relative_to(self.folder).as_posix() for path in paths)
        except OSError as error:
            raise CheckpointError(f"Cannot read the folder {self.name}: {error.strerror}.") from None

    def size(self, file_name: str) -> int:
        return self.path(file_name).stat().st_size

    def read_into(self, file_name: str, offset: int, buffer: memoryview) -> None:
        # Read, not mapped: the pages of a mapped file would count as this process's memory.
        try:
            with self.path(file_name).open("rb") as file:
                file.seek(offset)
                count = file.readinto(buffer)
        except OSError as error:
            raise CheckpointError(f"Cannot read {file_name} of {self.name}: {error.strerror}.") from None
        if count != len(buffer):
            raise CheckpointError(f"{file_name} of {self.name} ends early. Download it again.")

    def read_bytes(self, file_name: str, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(file_name, offset, memoryview(buffer))
        return bytes(buffer)

    def refuse_pointer(self, file_name: str, start: bytes) -> None:
        if start.startswith(LFS_POINTER):
            raise CheckpointError(
                f"{file_name} of {self.name} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in that folder."
            )

    def read_text(self, file_name: str) -> str:
        self.path(file_name)  # a small file is worth keeping, so a hub source downloads it whole
        data = self.read_bytes(file_name, 0, self.size(file_name))
        self.refuse_pointer(file_name, data)
        return decode_text(data, f"{file_name} of {self.name}", raises=CheckpointError).replace("\r\n", "\n")

    def read_json(self, file_name: str) -> dict[str, Any] | None:
        if not self.has(file_name):
            return None
        try:
            content = json.loads(self.read_text(file_name))
        except json.JSONDecodeError as error:
            raise CheckpointError(
                f"{file_name} of {self.name} is not valid JSON ({error}). Repair it, or download it again."
            ) from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{file_name} of {self.name} must hold a JSON object. Download it again.")
        return content

    def is_only_adapter(self) -> bool:
        """Some trainers save the base model's config.json beside it."""
        if not self.has(ADAPTER_CONFIG):
            return False
        return not self.has("config.json") or not (any(map(is_model_weights, self.listing())) or self.first_of(WEIGHTS))

    def lacks(self, what: str) -> CheckpointError:
        """The error for an essential file that is not there, with a guess at what this is instead."""
        files = self.listing()
        shown = [*files[:12], "..."] if len(files) > 12 else files
        holds = f" It holds: {', '.join(shown)}." if files else ""
        return CheckpointError(
            f"{self.name} has no {what}.{holds} Give a model in the Hugging Face layout, or download this one again."
        )


class GgufFileSource(Source):
    """A GGUF file, or the parts of a split one. Whatever else lies in its folder is no part of the model."""

    def __init__(self, path: Path) -> None:
        self._parts = gguf_parts(path.name)
        super().__init__(str(path), self._parts[0])
        if not self.has(self._parts[0]):
            raise CheckpointError(f"{path} is one part of a model, and {self._parts[0]} is not beside it. Download it.")

    @property
    def folder(self) -> Path:
        return Path(self.name).parent

    def describe(self, file_name: str) -> str:
        return str(self.path(file_name))

    def first_of(self, file_names: Sequence[str]) -> str | None:
        return super().first_of([name for name in file_names if name in self._parts])

    def listing(self) -> list[str]:
        return [name for name in self._parts if self.has(name)]

    def companion(self, file_name: str) -> tuple[Source, str]:
        return Source(str(self.folder)), companion_name(self._parts[0], file_name)

    def mmproj(self, named: str | None = None) -> Source | None:
        if named or not is_gguf_name(self.name):  # such as a blob of Ollama's
            return None
        name = choose_mmproj(self._parts[0], [path.name for path in self.folder.glob(GGUF_GLOB)])
        return GgufFileSource(self.path(name)) if name else None


def _is_gguf(path: Path) -> bool:
    """Ollama's blobs have no suffix."""
    if is_gguf_name(path.name):
        return True
    folder = Source(str(path.parent))
    return folder.read_bytes(path.name, 0, min(folder.size(path.name), len(GGUF_MAGIC))) == GGUF_MAGIC


def open_source(
    model: str | os.PathLike[str],
    download_weights: bool = True,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
) -> Source:
    """`model` is a folder, a GGUF file, a name in Ollama's store, or a hub name with or without `:QUANT`.

    The rest is for the hub. Without `download_weights`, its weights are read in place. `revision` is a branch, a tag
    or a commit, and `download_dir` stands in for the Hugging Face cache. An adapter comes with its base model.
    """
    source = open_alone(model, download_weights, revision, download_dir)
    if not source.is_only_adapter():
        return source
    from nybble.models.checkpoint.adapter_source import with_base

    return with_base(source, download_weights, download_dir)


def open_alone(
    model: str | os.PathLike[str],
    download_weights: bool = True,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
) -> Source:
    name = os.fspath(model)
    if source := open_local(name, revision, download_dir):
        return source
    from nybble.models.checkpoint.hub import HubSource
    from nybble.models.checkpoint.ollama import explaining_store

    with explaining_store(name):
        return HubSource(name, download_weights, revision=revision, download_dir=download_dir)


def open_local(
    name: str, revision: str | None = None, download_dir: str | os.PathLike[str] | None = None
) -> Source | None:
    """None for a name that is left to the hub. It uses no network."""
    path = expand_user(name)
    is_pinned = revision not in (None, "main")
    if name and os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        source = _open_folder(path)
    elif os.path.isfile(path):  # noqa: PTH113
        if not _is_gguf(path):
            raise CheckpointError(
                f"{name} is a file, not GGUF. Give the folder that holds config.json and the weights."
            )
        source = GgufFileSource(path)
    else:
        from nybble.models.checkpoint.hub_cache import CachedRepo, split_hub_name
        from nybble.models.checkpoint.ollama import OllamaSource, explaining_store, find_manifest

        on_hub, manifest = split_hub_name(name), find_manifest(name)
        # Ollama may have a model that is called like one that was served from the hub before.
        if on_hub and (is_pinned or not manifest or (on_hub[0] == name and CachedRepo(name, download_dir).has_model())):
            return None
        if manifest is None:
            with explaining_store(name):
                raise _no_such_model(name)
        source = OllamaSource(manifest)
    if is_pinned:
        raise OptionError(f"--revision is for models on Hugging Face, and {name} is on this machine. Leave it out.")
    return source


def _open_folder(folder: Path) -> Source:
    file_names: list[str] = []
    with suppress(OSError):  # reading its config then says why
        file_names += [path.name for path in folder.iterdir()]
        if not has_transformers_model(file_names):
            file_names += [path.relative_to(folder).as_posix() for path in folder.glob(f"*/{GGUF_GLOB}")]
    if means_gguf(file_names):
        return GgufFileSource(folder / choose_in_folder(str(folder), gguf_models(file_names)))
    return Source(str(folder))


def _no_such_model(name: str) -> ModelNotFoundError:
    if is_gguf_name(name):
        return ModelNotFoundError(f"There is no file {name!r}. Give the path of a GGUF file.")
    if ":" in name:
        return ModelNotFoundError(
            f"There is no model {name!r} on this machine. nybble does not download from Ollama's registry: "
            "get the model with `ollama pull`, or name a GGUF repository on Hugging Face, as in org/model:Q4_K_M."
        )
    return ModelNotFoundError(
        f"There is no folder {name!r}. Give a model's folder, a GGUF file, or a Hugging Face name: org/model."
    )
