"""Tells whether a model's files are still the ones that something was made from."""

import hashlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from nybble.errors import CheckpointError
from nybble.models.checkpoint.adapter_source import AdaptedSource, base_name
from nybble.models.checkpoint.file_names import MODULES_FILE
from nybble.models.checkpoint.hub_cache import Folder
from nybble.models.checkpoint.ollama import OllamaSource
from nybble.models.checkpoint.source import Source, open_local, open_source
from nybble.user_folders import expand_user

# What a model is loaded from. Beside these, a trainer leaves logs and its optimizer's state.
SUFFIXES = (".json", ".safetensors", ".bin", ".gguf", ".jinja", ".model", ".tiktoken", ".py")
VOCABULARIES = ("merges.txt", "vocab.txt")
NOT_LOADED = ("trainer_state.json", "training_args.bin", "optimizer.bin", "scheduler.bin")
TEMPLATES_FOLDER = "additional_chat_templates"
MODULE_FOLDERS = "[0-9]_[A-Z]*/"  # of sentence-transformers, such as 1_Pooling

Stamps = list[tuple[str, int, int, int]]


def model_files(model: str, left_out: Collection[Path] = ()) -> list[Path]:
    """There are none for a Hugging Face name."""
    with suppress(CheckpointError):  # loading it says why
        if source := open_local(model):
            name = base_name(source) if source.is_only_adapter() else None
            base = open_local(name) if name else None
            return [*_files_of(source, left_out), *(_files_of(base, left_out) if base else ())]
    return _files_of(Source(str(expand_user(model))), left_out)


def _files_of(source: Source, left_out: Collection[Path]) -> list[Path]:
    if source.gguf_name:
        manifest = [source.manifest.path] if isinstance(source, OllamaSource) else []
        files = [*map(source.path, source.listing()), *manifest]
        with suppress(CheckpointError):  # it then serves text
            if (mmproj := source.mmproj()) and mmproj.name != source.name:
                files += map(mmproj.path, mmproj.listing())
        return files
    folder = source.folder
    found: list[Path] = []
    for parent in (folder, folder / TEMPLATES_FOLDER, *_module_folders(folder)):
        with suppress(OSError):
            found += [path for path in sorted(parent.iterdir()) if _is_loaded(path.name) and path.is_file()]
    others = {os.path.realpath(path) for path in left_out}
    return [path for path in found if os.path.realpath(path) not in others]


def file_stamps(model: str, left_out: Collection[Path] = ()) -> Stamps:
    """Quick, and changes whenever a file is written or replaced."""
    stamps = []
    for path in model_files(model, left_out):
        with suppress(OSError):  # it has just gone, which shows too
            stat = path.stat()
            stamps.append((path.name, stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return stamps


def content_digest(
    model: str, left_out: Collection[Path] = (), revision: str | None = None, download_dir: Folder | None = None
) -> str:
    """The same for a copy of the model, wherever it is. It reads every byte, unless a commit or a manifest tells."""
    return source_digest(open_source(model, True, revision, download_dir), left_out)


def source_digest(source: Source, left_out: Collection[Path]) -> str:
    from nybble.models.checkpoint.hub import HubSource

    if isinstance(source, AdaptedSource):
        return _digest_of([source_digest(part, left_out) for part in (source.adapter, source.base)])
    if isinstance(source, HubSource):
        return f"{source.commit} {source.gguf_name}" if source.gguf_name else source.commit
    if isinstance(source, OllamaSource):  # people edit the small blobs in place
        return _digest_of((source.digest, source.modelfile))
    files = _files_of(source, left_out)
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(_digest, files))
    if source.gguf_name:  # its name decides nothing
        return _digest_of(digests)
    return _digest_of([(path.name, digest) for path, digest in zip(files, digests, strict=True)])


def _module_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob(MODULE_FOLDERS)) if os.path.isfile(folder / MODULES_FILE) else []  # noqa: PTH113


def _digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _is_loaded(name: str) -> bool:
    return name in VOCABULARIES or (name.endswith(SUFFIXES) and name not in NOT_LOADED and not name.startswith("."))


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
