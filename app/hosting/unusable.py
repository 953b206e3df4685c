"""What lies where models do, and that the inventory leaves out: damaged files, unfinished downloads, stray folders."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nybble.app.hosting.catalog import NOT_UTF8
from nybble.app.hosting.inventory import Place, describe_path, is_for_nybble, models_in, models_of_repo, ollama_models
from nybble.app.hosting.removal import held_files
from nybble.errors import CheckpointError
from nybble.models.checkpoint.file_names import WEIGHTS_SUFFIXES, gguf_parts
from nybble.models.checkpoint.gguf_choice import gguf_models, tag_of
from nybble.models.checkpoint.hub_cache import MAIN, CachedRepo, Folder, cached_repos
from nybble.models.checkpoint.ollama import stores
from nybble.models.checkpoint.source import Source

PARTIAL = ".partial"  # where `nybble quantize` works
NO_MODEL = "Not a model"
INCOMPLETE = "Some of its files are missing: its download was interrupted, or they were deleted."


@dataclass(frozen=True)
class UnusableModel:
    name: str
    place: Place
    path: Path
    problem: str
    state: str = "Damaged"

    @property
    def is_model(self) -> bool:
        """A folder that holds something else is not ours to remove."""
        return self.state != NO_MODEL


def unusable_models(models_dir: Path | None, download_dir: Folder | None) -> list[UnusableModel]:
    in_folder = _in_folder(models_dir) if models_dir else ()
    in_cache = [model for repo in cached_repos(download_dir) for model in _in_repo(repo)]
    problems: list[str] = []
    ollama_models(problems.append)
    in_store = [UnusableModel("Ollama's store", "ollama", stores()[0], problem) for problem in problems]
    return [
        model for model in (*in_folder, *in_cache, *in_store) if not NOT_UTF8.search(f"{model.path}{model.problem}")
    ]


def _in_folder(models_dir: Path) -> Iterator[UnusableModel]:
    models = models_in(models_dir)
    for name, path in models.items():
        yield from _if_damaged(name, "folder", path)
    holders = {folder for path in models.values() for folder in path.parents}
    organizations = [folder for folder in holders - {*models.values()} if folder.parent == models_dir]
    for folder in sorted(folder for parent in (models_dir, *organizations) for folder in parent.glob("*/")):
        is_hidden = folder.name.startswith(".") or folder.name.endswith(PARTIAL)
        if not is_hidden and folder not in holders and folder not in models.values():
            name = folder.relative_to(models_dir).as_posix()
            lacking = "weights" if os.path.lexists(folder / "config.json") else "config.json and no GGUF model"
            try:
                problem = Source(str(folder)).lacks(lacking)
            except CheckpointError as error:
                problem = error
            yield UnusableModel(name, "folder", folder, str(problem), NO_MODEL)


def _in_repo(repo: CachedRepo) -> list[UnusableModel]:
    whole = models_of_repo(repo)
    found = {}
    for model in whole:
        problem = f"Only its revision {model.revision} is here, which a server loads with --revision."
        found[model.name] = UnusableModel(model.name, "hub", model.path, problem, "Another revision")
    with suppress(OSError):  # another user's
        if commit := repo.commit_of(MAIN):
            for name, path in _begun(repo, commit):
                found |= {model.name: model for model in _unless_whole(name, path)}
    usable = {model.name for model in whole if model.revision is None}
    return [model for name, model in found.items() if name not in usable]


def _begun(repo: CachedRepo, commit: str) -> Iterator[tuple[str, Path]]:
    """The models of which some weights have come. `nybble inspect` alone leaves only a config and a tokenizer."""
    snapshot, held = repo.snapshot(commit), held_files(repo, commit)
    if is_for_nybble(snapshot) and any(file_name.endswith(WEIGHTS_SUFFIXES) for file_name in held):
        yield repo.name, snapshot
    for first in gguf_models(held):
        yield f"{repo.name}:{tag_of(first, gguf_models(held.union(repo.known_files(commit))))}", snapshot / first


def _unless_whole(name: str, path: Path) -> Iterator[UnusableModel]:
    """A whole GGUF file that the inventory leaves out is another program's."""
    if path.is_dir() or not all(path.with_name(part).is_file() for part in gguf_parts(path.name)):
        yield UnusableModel(name, "hub", path, INCOMPLETE, "Incomplete")
    else:
        yield from _if_damaged(name, "hub", path)


def _if_damaged(name: str, place: Place, path: Path) -> Iterator[UnusableModel]:
    try:
        describe_path(name, path)
    except CheckpointError as error:
        yield UnusableModel(name, place, path, str(error))
