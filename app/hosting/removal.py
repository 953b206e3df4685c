"""Removes a model from the models folder or the Hugging Face cache, with what the weights cache has of it.

A name is looked up, and never made into a path. A link is removed, and never followed out of those folders.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nybble.app.hosting.inventory import is_for_nybble, models_in
from nybble.display import format_names
from nybble.errors import CheckpointError, RequestError
from nybble.models.checkpoint.file_names import companion_name, gguf_parts
from nybble.models.checkpoint.gguf_choice import files_tagged, gguf_models, has_transformers_model, is_gguf_name, tag_of
from nybble.models.checkpoint.hub_cache import MAIN, CachedRepo, Folder, cached_repos, split_hub_name
from nybble.models.checkpoint.ollama import find_manifest, stores
from nybble.quant.cache_folders import folders_of
from nybble.quant.pipeline.options import GGUF_COMPANIONS
from nybble.user_folders import expand_user

# Of no use without a model, such as its mmproj file. They go if the name is the repository's own.
REMNANTS = (".gguf", ".json", ".md", ".gitattributes")


@dataclass(frozen=True)
class Removal:
    name: str
    location: Path  # its folder, file or repository, to show
    root: Path  # all of `paths` lie within it
    paths: Sequence[Path]
    converted: Sequence[Path]  # folders of the weights cache

    @property
    def num_bytes(self) -> int:
        """What it frees. A file that has another hard link frees nothing."""
        statuses = [file.lstat() for path in (*self.paths, *self.converted) for file in _files_under(path)]
        return sum(status.st_size for status in statuses if status.st_nlink == 1)

    @property
    def real_paths(self) -> list[Path]:
        """With no link on the way to them. One that is itself a link stays so."""
        return [path.parent.resolve() / path.name for path in self.paths]

    def carry_out(self) -> None:
        try:
            for path in (*self.paths, *self.converted):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(f"Cannot remove {error.filename}, of {self.name}: {error.strerror}.") from None


def plan_removal(
    name: str, models_dir: Path | None, download_dir: Folder | None = None, revision: str | None = None
) -> Removal:
    """Changes nothing. With no `revision`, it is of every cached one.

    Raises RequestError, with the code `model_not_found` if there is no such model.
    """
    removal = None if revision else _from_models_folder(name, models_dir)
    if removal is None and (manifest := find_manifest(name)) and not _is_cached_as(name, download_dir):
        raise RequestError(
            f"{manifest.name} is in Ollama's store, which nybble only reads. Run `ollama rm {manifest.name}`."
        )
    removal = removal or _from_hub_cache(name, download_dir, revision)
    if removal is None:
        if name and os.path.lexists(expand_user(name)):
            raise RequestError(
                f"{name} is not a model in the models folder or the Hugging Face cache, and nybble removes no other. "
                "`nybble list` gives the names."
            )
        at = f" at the revision {revision!r}" if revision else ""
        message = f"There is no model {name[:200]!r}{at} on this machine. `nybble list` gives the names."
        raise RequestError(message, "model", "model_not_found")
    root = removal.root.resolve()
    if outside := [path for path in removal.paths if not path.parent.resolve().is_relative_to(root)]:
        raise RequestError(
            f"{removal.name} is reached through a link, and lies in {outside[0].parent.resolve()}. "
            "nybble removes nothing there."
        )
    for store in map(Path.resolve, stores()):
        if any(overlap(store, path) for path in removal.real_paths):
            raise RequestError(
                f"{removal.name} shares its place with Ollama's store, {store}, which nybble only reads."
            )
    return removal


def overlap(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def _from_models_folder(name: str, models_dir: Path | None) -> Removal | None:
    models = models_in(models_dir)
    for stored_name, path in models.items():
        if models_dir and (name.removesuffix("/") == stored_name or expand_user(name).absolute() == path):
            others = [part for other in models.values() if other != path for part in _parts_of(other)]
            paths = [entry for part in _parts_of(path) for entry in _sparing(part, others)]
            paths += _companions_of(path)
            paths = _with_emptied_folders(paths, models_dir) if paths else []
            return Removal(stored_name, path, models_dir, paths, folders_of(str(path)))
    return None


def _parts_of(model: Path) -> list[Path]:
    return [path for path in map(model.with_name, gguf_parts(model.name)) if os.path.lexists(path)]


def _companions_of(model: Path) -> list[Path]:
    """What `nybble quantize` wrote beside a GGUF file. A Modelfile with no report may be somebody's own."""
    paths = [model.with_name(companion_name(model.name, file_name)) for file_name in GGUF_COMPANIONS]
    if not is_gguf_name(model.name) or not os.path.isfile(paths[0]):  # noqa: PTH113
        return []
    with suppress(OSError, UnicodeError):
        if f"FROM ./{model.name}" in (first := model.with_name("Modelfile")).read_text("utf-8").splitlines():
            paths.append(first)
    return list(filter(os.path.lexists, paths))


def _sparing(path: Path, kept: Sequence[Path]) -> list[Path]:
    """The path, or all in it that is not kept. A checkpoint's folder may hold GGUF files, which are other models."""
    if path.is_symlink() or not any(other.is_relative_to(path) for other in kept):
        return [path]
    entries = [entry for entry in sorted(path.iterdir()) if entry not in kept and not is_gguf_name(entry.name)]
    return [inner for entry in entries for inner in _sparing(entry, kept)]


def _is_cached_as(name: str, download_dir: Folder | None) -> bool:
    """Then the name means the hub's model, as it does to `open_source`."""
    return split_hub_name(name) == (name, None) and CachedRepo(name, download_dir).has_model()


def _from_hub_cache(name: str, download_dir: Folder | None, revision: str | None) -> Removal | None:
    repository, tag = split_hub_name(name) or ("", None)
    repos = [repo for repo in cached_repos(download_dir) if repo.name.lower() == repository.lower()]
    if not repos:
        return None
    repo = min(repos, key=lambda repo: repo.name != repository)
    commits = [commit for commit in repo.commits() if revision is None or commit == repo.commit_of(revision)]
    held = {commit: held_files(repo, commit) for commit in repo.commits()}
    found = _files_of_model(repo, commits, {file_name for commit in commits for file_name in held[commit]}, tag)
    if found is None:
        return None
    label, chosen = found
    entries = [repo.snapshot(commit) / file_name for commit in commits for file_name in sorted(chosen & held[commit])]
    left = {file_name for commit in held for file_name in held[commit] - (chosen if commit in commits else set())}
    remnants = REMNANTS if tag is None and revision is None else ()
    if gguf_models(left) or not all(file_name.endswith(remnants) for file_name in left):
        paths = _own_files(repo, entries) + [path for file_name in chosen for path in repo.unfinished(file_name)]
        blobs = [path for path in paths if path.parent == repo.blobs]
    else:
        paths = [repo.folder]
        blobs = [] if repo.folder.is_symlink() else list(repo.blobs.glob("*"))
    is_main = revision is None or repo.commit_of(MAIN) in commits
    converted = folders_of(label) if is_main else []
    return Removal(label, repo.folder, repo.cache, [*paths, *_shared_blobs(repo, blobs)], converted)


def _files_of_model(
    repo: CachedRepo, commits: Sequence[str], held: set[str], tag: str | None
) -> tuple[str, set[str]] | None:
    """The full name of the model that the tag means among the held files, and the names of its files."""
    cached = gguf_models(held)
    if tag is None and (not cached or has_transformers_model(held)):
        are_remnants = any(map(is_gguf_name, held)) and all(file_name.endswith(REMNANTS) for file_name in held)
        if not are_remnants and not any(is_for_nybble(repo.snapshot(commit)) for commit in commits):
            return None
        return repo.name, {file_name for file_name in held if not is_gguf_name(file_name)}
    models = gguf_models(held.union(*map(repo.known_files, commits)))
    fitting = [first for first in files_tagged(tag, models) if first in cached] if tag else cached
    names = [f"{repo.name}:{tag_of(first, models)}" for first in fitting]
    if len(fitting) > 1:
        raise RequestError(f"That name may mean {format_names(names)}. Give one of them.")
    return (names[0], set(gguf_parts(fitting[0]))) if fitting else None


def held_files(repo: CachedRepo, commit: str) -> set[str]:
    """Also those whose download was interrupted, and those whose blob has gone."""
    snapshot = repo.snapshot(commit)
    linked = {path.relative_to(snapshot).as_posix() for path in _files_under(snapshot)}
    return linked | {file_name for file_name in repo.known_files(commit) if repo.unfinished(file_name)}


def _own_files(repo: CachedRepo, entries: Sequence[Path]) -> list[Path]:
    """These entries of snapshots, and the blobs that no other entry links to."""
    entries = [entry for entry in entries if os.path.lexists(entry)]
    kept = {_target(entry) for entry in _files_under(repo.folder / "snapshots") if entry not in entries}
    blobs = {_target(entry) for entry in entries} - kept
    return [*entries, *sorted(blob for blob in blobs if blob.parent == repo.blobs and os.path.lexists(blob))]


def _shared_blobs(repo: CachedRepo, blobs: Sequence[Path]) -> list[Path]:
    """A blob may itself link to a file that all repositories share. Those that no other blob links to."""
    kept = {_target(blob) for blob in repo.cache.glob("*--*/blobs/*") if blob not in blobs}
    shared = [path for path in {*map(_target, blobs)} - kept if path.parent.parent == repo.cache / "blobs"]
    return [file for path in sorted(shared) for file in (path, path.with_suffix(".refs")) if file.is_file()]


def _target(path: Path) -> Path:
    """One step along a link."""
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else path


def _with_emptied_folders(paths: list[Path], root: Path) -> list[Path]:
    """Where the paths are all that a folder below the root holds, that folder instead."""
    with suppress(OSError):
        folder = paths[0].parent
        if folder != root and not folder.is_symlink() and set(folder.iterdir()) == set(paths):
            return _with_emptied_folders([folder], root)
    return paths


def _files_under(path: Path) -> Iterator[Path]:
    """A link to a folder is not entered."""
    if path.is_symlink() or path.is_file():
        yield path
        return
    for folder, _, names in os.walk(path):
        yield from (Path(folder, name) for name in names)
