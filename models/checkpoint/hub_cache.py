"""Names on Hugging Face, and a repository's folder in its cache. Nothing here uses the network.

The folder has `blobs` named by their checksums, `snapshots` that link to them under a commit, and `refs` that give
each branch's commit. The library's slow imports wait until they are needed, which for a model given by path is never.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from nybble.errors import OptionError
from nybble.files import atomic_write
from nybble.models.checkpoint.file_names import ADAPTER_CONFIG
from nybble.models.checkpoint.gguf_choice import choose_tagged, gguf_models, is_gguf_name, means_gguf
from nybble.user_folders import expand_user

SITE = re.compile(r"(https?://)?(hf\.co|huggingface\.co)/(?=.+/)", re.IGNORECASE)
COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
MAIN = "main"

Folder = str | os.PathLike[str]


def split_hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and the tag of `[hf.co/]owner/repo[:TAG]`. None if it is no such name."""
    site = SITE.match(name)
    repository, colon, tag = name[site.end() if site else 0 :].partition(":")
    if not _is_repository(repository):
        return None
    if not colon:
        is_missing_file = is_gguf_name(repository) and not site
        return None if is_missing_file else (repository, None)
    if "/" not in repository or not tag or not tag.isprintable():  # name:tag is Ollama's
        return None
    return repository, None if tag.lower() == "latest" else tag


def _is_repository(name: str) -> bool:
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def hub_name_in(text: str) -> str | None:
    """Of a name, or of the address of a model's page or of a GGUF file in it."""
    name = text.strip()
    address = re.match(rf"({re.escape(constants.ENDPOINT)}|https?://(hf|huggingface)\.co)/([^?#]*)", name)
    if address:
        parts = address[3].split("/")
        name = "/".join(parts[:2])
        if len(parts) > 4 and is_gguf_name(parts[-1]):  # after blob/main
            name += ":" + "/".join(parts[4:])
    return name if split_hub_name(name) else None


def cache_of(download_dir: Folder | None) -> Path:
    return expand_user(download_dir or constants.HF_HUB_CACHE).absolute()


def cached_repos(download_dir: Folder | None = None) -> list["CachedRepo"]:
    folders = sorted(cache_of(download_dir).glob("models--*"))
    names = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    return [CachedRepo(name, download_dir) for name in names if _is_repository(name)]


def files_in(snapshot: Path) -> list[str]:
    """Those whose blobs are there."""
    paths = (Path(folder, name) for folder, _, names in os.walk(snapshot) for name in names)
    return sorted(path.relative_to(snapshot).as_posix() for path in paths if os.path.isfile(path))  # noqa: PTH113


class CachedRepo:
    """It need not be there yet."""

    def __init__(self, name: str, download_dir: Folder | None = None) -> None:
        self.name, self.cache = name, cache_of(download_dir)
        self.folder = self.cache / f"models--{name.replace('/', '--')}"
        self.blobs = self.folder / "blobs"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def commits(self) -> list[str]:
        """Of the snapshots, starting with the main branch's."""
        main = self.commit_of(MAIN)
        return sorted((path.name for path in self.folder.glob("snapshots/*/")), key=lambda name: (name != main, name))

    def commit_of(self, revision: str) -> str | None:
        """As the hub last gave it."""
        if COMMIT.fullmatch(revision):
            return revision
        with suppress(OSError, UnicodeError):
            commit = self.ref(revision).read_text().strip()
            return commit if commit.isalnum() else None
        return None

    def revisions_of(self, commit: str) -> list[str]:
        """The branches and tags that are at it."""
        return [revision for revision in files_in(self.folder / "refs") if self.commit_of(revision) == commit]

    def ref(self, revision: str) -> Path:
        if any(part in ("", ".", "..") for part in revision.split("/")) or not revision.isprintable():
            raise OptionError(f"--revision takes a branch, a tag or a commit, not {revision!r}.")
        return self.folder / "refs" / revision

    def record(self, revision: str, commit: str) -> None:
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        if self.commit_of(revision) != commit:
            self.ref(revision).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.ref(revision)) as file:
                file.write(commit.encode())

    def has_model(self, revision: str = MAIN) -> bool:
        """A config, an adapter's, or a GGUF file. The rest may be missing."""
        commit = self.commit_of(revision)
        file_names = files_in(self.snapshot(commit)) if commit else []
        return "config.json" in file_names or ADAPTER_CONFIG in file_names or bool(gguf_models(file_names))

    def known_files(self, commit: str) -> list[str]:
        """All that the commit has, if its list is cached. Otherwise the cached ones."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(self.name, revision=commit, cache_dir=self.cache)]
        return files_in(self.snapshot(commit))

    def path_of_model(self, commit: str, tag: str | None) -> Path:
        """The snapshot, or the GGUF file in it, that a name with this tag means. It need not be there."""
        file_names = self.known_files(commit)
        if not means_gguf(file_names, tag):
            return self.snapshot(commit)
        return self.snapshot(commit) / choose_tagged(self.name, gguf_models(file_names), tag)

    def unfinished_path(self, file_name: str, etag: str) -> Path:
        """Named like the library's own, so that its tools tidy it up, but the same for every attempt."""
        return self.blobs / f"{etag}.{hashlib.sha256(file_name.encode()).hexdigest()[:8]}.incomplete"

    def unfinished(self, file_name: str) -> list[Path]:
        """What interrupted downloads of this file have left, of any revision."""
        return sorted(self.blobs.glob(self.unfinished_path(file_name, "*").name))
