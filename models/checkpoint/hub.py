"""A Hugging Face repository at one commit. huggingface_hub caches its files and their list, and retries requests.

A file is absent only if the hub has said so. A cached model needs no network.
"""

import copy
import io
import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import jinja2
from huggingface_hub import constants
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff
from huggingface_hub.utils import tqdm as hub_tqdm
from tqdm import tqdm

from nybble.display import format_bytes, load_reporter, progress_bar
from nybble.errors import CheckpointError
from nybble.models.checkpoint.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODULES_FILE,
    PROCESSOR_FILES,
    SPARE_TOKENIZER_FILES,
    USUAL_TOKENIZER_FILES,
    VOCABULARY_FILES,
    WEIGHTS_SUFFIXES,
    gguf_parts,
    is_tokenizer_file,
)
from nybble.models.checkpoint.gguf_choice import (
    choose_tagged,
    gguf_models,
    has_transformers_model,
    is_gguf_name,
    means_gguf,
    tag_of,
)
from nybble.models.checkpoint.hub_cache import MAIN, CachedRepo, Folder, files_in, split_hub_name
from nybble.models.checkpoint.hub_transfer import fetch_blob, has_checksum
from nybble.models.checkpoint.mmproj_choice import choose_mmproj
from nybble.models.checkpoint.source import ModelNotFoundError, Source

log = logging.getLogger(__name__)
# Only `snapshot_download` caches a list of files, and it warns when it is asked for no more than that.
logging.getLogger(hub.snapshot_download.__module__).addFilter(lambda record: "No files matched" not in str(record.msg))

# How long a cached model that looks whole waits for the hub, while its list of files is not cached.
CONFIRMATION_TIMEOUT_S = 5
# Before version 2, huggingface_hub retries every request but that for a listing.
LISTING_RETRIES = 3 if hub.__version__.startswith("1.") else 0
RETRY_PAUSE_S = 2
ANNOUNCED_BYTES = 10**7
SETTINGS_FILES = ("generation_config.json", MODULES_FILE, ADAPTER_CONFIG)

OnDownload = Callable[[str, int, int], None]  # a file's name, its bytes so far, and its size


class HubSource(Source):
    """Brings the settings, the tokenizer and the templates at once, and any other file when it is read.

    Of a repository of GGUF files it has only the chosen model's.
    """

    def __init__(
        self,
        name: str,
        download_weights: bool,
        on_download: OnDownload | None = None,
        revision: str | None = None,
        download_dir: Folder | None = None,
    ) -> None:
        """`on_download` makes it a pull: the revision is looked up again, and downloads can be resumed."""
        parts = split_hub_name(name)
        assert parts is not None
        repository, tag = parts
        super().__init__(repository)
        self.repo, self._revision = CachedRepo(repository, download_dir), revision or MAIN
        self._download_weights, self._on_download = download_weights, on_download
        self._sizes: dict[str, int] = {}  # of files that the hub has confirmed
        self._is_listed = False  # `_sizes` has every file
        self._unasked: str | None = None  # why the hub has not said which files there are
        self._damaged: set[str] = set()
        self._fetched: set[str] = set()
        # Every file comes from the same commit, whatever is pushed meanwhile.
        self.commit = self._choose_commit()
        self._learn_files(wants_gguf=tag is not None)
        self._all_files = self.listing()
        if means_gguf(self.listing(), tag):
            self._choose_gguf(gguf_models(self.listing()), tag)
        elif self.first_of(["config.json", ADAPTER_CONFIG]):
            self._fetch_small_files()
            self._fetch_processor_files()
        else:
            raise self.lacks("config.json")

    @property
    def folder(self) -> Path:
        return self.repo.snapshot(self.commit)

    def describe(self, file_name: str) -> str:
        return f"{file_name} of {self.repo.name}"

    def first_of(self, file_names: Sequence[str]) -> str | None:
        if self.gguf_name:
            file_names = [name for name in file_names if name in gguf_parts(self.gguf_name)]
        found = next(filter(self._exists, file_names), None)
        if found is None and self._unasked and any(map(_holds_weights, file_names)):
            raise self._not_cached(file_names[0], self._unasked)
        return found

    def path(self, file_name: str) -> Path:
        path = self._cached(file_name) or self._download(file_name, again=False)
        return path if self.is_cached(file_name) else self._download(file_name, again=True)

    def mmproj(self, named: str | None = None) -> Source | None:
        name = self.gguf_name and (named or choose_mmproj(self.gguf_name, self._all_files, is_one_model=True))
        if not name or name not in self._all_files:
            return None
        self._check_at_hand(name)
        other = copy.copy(self)
        other.gguf_name = name
        vars(other).pop("gguf", None)  # the model's header
        return other

    def is_local(self, file_name: str) -> bool:
        return self._download_weights or self.is_cached(file_name)

    def is_cached(self, file_name: str) -> bool:
        path = self._cached(file_name)
        if path is None or file_name in self._damaged:
            return False
        return file_name in self._fetched or path.stat().st_size >= self._sizes.get(file_name, 0) or _was_edited(path)

    def discard(self, file_name: str) -> bool:
        if file_name in self._fetched or not self.is_cached(file_name):
            return False
        self._damaged.add(file_name)
        return True

    def listing(self) -> list[str]:
        if self.gguf_name:
            return gguf_parts(self.gguf_name)
        return sorted(self._sizes) if self._is_listed else files_in(self.folder)

    def size(self, file_name: str) -> int:
        if self.is_local(file_name):
            return super().size(file_name)
        if file_name not in self._sizes:
            try:
                self._sizes[file_name] = hub.get_hf_file_metadata(self._url(file_name), retry_on_errors=True).size or 0
            except Exception as error:
                raise self._failure(file_name, error) from None
        return self._sizes[file_name]

    def read_into(self, file_name: str, offset: int, buffer: memoryview) -> None:
        if not self.is_local(file_name):
            if self.read_in_place(file_name, offset, buffer):
                return
            log.info("The hub does not serve parts of files.")
            self._download_weights = True
        super().read_into(file_name, offset, buffer)

    def read_in_place(self, file_name: str, offset: int, buffer: memoryview) -> bool:
        """False if the hub would send the whole file."""
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + len(buffer) - 1}"}
        timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with http_stream_backoff("GET", self._url(file_name), headers=headers, timeout=timeout_s) as reply:
                hf_raise_for_status(reply)
                if reply.status_code == 206:
                    buffer[:] = reply.read()
                return reply.status_code == 206
        except Exception as error:
            raise self._failure(file_name, error) from None

    def num_arrived(self, file_name: str) -> int:
        """The bytes that need not be downloaded."""
        if self.is_cached(file_name) or self._has_blob(file_name):
            return self.size(file_name)
        return min(self.size(file_name), sum(path.stat().st_size for path in self.repo.unfinished(file_name)))

    def check_cached_files(self) -> None:
        """Reads every byte. A file that lacks its checksum is fetched again when it is next read."""
        for file_name in filter(self.is_cached, self.listing()):
            path = self.folder / file_name
            if path.is_symlink() and not has_checksum(path, path.readlink().name) and not _was_edited(path):
                self._damaged.add(file_name)

    def finish_pull(self) -> None:
        """Only now does the revision mean the new commit, so an interrupted update leaves the old one working."""
        before = self.repo.commit_of(self._revision)
        if before is not None and before != self.commit:
            # The other quantizations stay cached, unless the new commit has changed them.
            for file_name in filter(is_gguf_name, files_in(self.repo.snapshot(before))):
                if file_name in self._sizes and self._has_blob(file_name):
                    self._download(file_name, again=False)
        self.repo.record(self._revision, self.commit)

    def _has_blob(self, file_name: str) -> bool:
        """Of another commit, so that the file only has to be linked."""
        if self._cached(file_name):
            return False
        try:
            etag = hub.get_hf_file_metadata(self._url(file_name), retry_on_errors=True).etag
        except Exception as error:
            raise self._failure(file_name, error) from None
        return bool(etag) and (self.repo.blobs / str(etag)).is_file()

    def _choose_commit(self) -> str:
        cached = self.repo.commit_of(self._revision) if self.repo.has_model(self._revision) else None
        if cached and self._on_download is None:
            return cached
        try:
            commit = self._ask_for_commit()
        except Exception as error:
            if refusal := self._refusal(error):
                raise refusal from None
            if cached is None:
                raise ModelNotFoundError(
                    f"{self.name} is not a folder, it is not in the cache, and the hub cannot be reached: "
                    f"{_first_line(error)} Check the name and the network."
                ) from None
            log.warning("The hub cannot be asked for a newer %s: %s", self.name, _first_line(error))
            return cached
        try:
            self.repo.record(commit if cached else self._revision, commit)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to {self.repo.cache}: {error.strerror}. Choose another place with --download-dir."
            ) from None
        return commit

    def _ask_for_commit(self) -> str:
        def commit_with(file_name: str) -> str | None:
            url = hub.hf_hub_url(self.repo.name, file_name, revision=self._revision)
            return hub.get_hf_file_metadata(url, retry_on_errors=True).commit_hash

        self._check_connection(constants.HF_HUB_ETAG_TIMEOUT)
        try:
            commit = commit_with("config.json")
        except RemoteEntryNotFoundError as error:
            commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
        except HfHubHTTPError as error:
            if error.response.status_code != 404 or self._refusal(error):
                raise
            commit = None
        if commit is None:  # a mirror may name it only for a file that is there
            entries = hub.list_repo_tree(self.repo.name, revision=self._revision, recursive=True)
            commit = next((commit_with(entry.path) for entry in entries if isinstance(entry, hub.RepoFile)), None)
        if commit is None or not commit.isalnum():
            raise OSError("Its answer names no commit.")
        return commit

    def _choose_gguf(self, models: list[str], tag: str | None) -> None:
        try:
            self.gguf_name = choose_tagged(self.repo.name, models, tag)
        except CheckpointError as error:
            if self._unasked:
                raise CheckpointError(f"{error} That is by the cache, as the hub did not answer.") from None
            if self._on_download is None and self.repo.has_model(self._revision):
                raise CheckpointError(f"{error} `nybble pull` also looks for newer files.") from None
            raise
        self.name = f"{self.repo.name}:{tag_of(self.gguf_name, models)}"

    def _learn_files(self, wants_gguf: bool) -> None:
        """A cache that was filled file by file has no list of them, so the hub is asked for it once."""
        with suppress(CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(self.repo.name, revision=self.commit, cache_dir=self.repo.cache)
            return self._take_listing(tree)
        has_adapter = self._cached(ADAPTER_CONFIG) and any(map(self._cached, ADAPTER_WEIGHTS))
        has_weights = not wants_gguf and bool(has_transformers_model(self.listing()) or has_adapter)
        if has_weights and all(map(self._is_known, (*SETTINGS_FILES, *USUAL_TOKENIZER_FILES))):
            return None
        doubtful = self._doubtful_file() if self._cached("config.json") and not wants_gguf else None
        looks_whole = doubtful is None if has_weights else bool(gguf_models(self.listing()))
        if looks_whole and has_weights and not self._download_weights and self._on_download is None:
            self._unasked = "A cached model is inspected without it."
            return None
        try:
            self._check_connection(CONFIRMATION_TIMEOUT_S if looks_whole else constants.HF_HUB_ETAG_TIMEOUT)
            self._fetch_listing()
        except Exception as error:
            self._unasked = _first_line(error)
            if not looks_whole:
                raise self._refusal(error) or self._not_cached(doubtful or "weights file", self._unasked) from None
            log.warning(
                "The hub did not list the files of %s, so the cached ones are used: %s", self.name, self._unasked
            )
        return None

    def _fetch_small_files(self) -> None:
        if self.has("config.json"):
            self.path("config.json")
        candidates = dict.fromkeys((*SETTINGS_FILES, *USUAL_TOKENIZER_FILES, *self.listing()))
        wanted = [name for name in candidates if (name in SETTINGS_FILES or is_tokenizer_file(name)) and self.has(name)]
        missing = [name for name in wanted if not self.is_cached(name)]
        # Other programs leave these out where tokenizer.json will do, and the model must still start offline.
        if missing and "tokenizer.json" in wanted and all(map(SPARE_TOKENIZER_FILES.fullmatch, missing)):
            try:
                self._check_connection(CONFIRMATION_TIMEOUT_S)
            except Exception as error:
                log.info("Going on without %s of %s: %s", ", ".join(missing), self.name, _first_line(error))
                self._sizes = {name: size for name, size in self._sizes.items() if name not in missing}
                return
        for file_name in missing:
            self.path(file_name)

    def _fetch_processor_files(self) -> None:
        """Without them a model still serves text."""
        for file_name in filter(self._all_files.__contains__, PROCESSOR_FILES):
            try:
                self._check_at_hand(file_name)
                self.path(file_name)
            except CheckpointError as error:
                log.info("Going on without %s: %s", file_name, error)
                self._sizes = {name: size for name, size in self._sizes.items() if name not in PROCESSOR_FILES}
                return

    def _check_at_hand(self, file_name: str) -> None:
        """Of a file that is not worth a long wait for the network."""
        if not self.is_cached(file_name):
            try:
                self._check_connection(CONFIRMATION_TIMEOUT_S)
            except Exception as error:
                raise self._not_cached(file_name, _first_line(error)) from None

    def _check_connection(self, timeout_s: float) -> None:
        """One try: with no network the library would retry for half a minute. Any answer will do."""
        with suppress(HfHubHTTPError):
            url = hub.hf_hub_url(self.repo.name, "config.json", revision=self._revision)
            hub.get_hf_file_metadata(url, timeout=timeout_s)

    def _fetch_listing(self, num_retries: int = LISTING_RETRIES) -> None:
        try:
            self._take_listing(hub.list_repo_tree(self.repo.name, revision=self.commit, recursive=True))
        except HfHubHTTPError as error:
            if error.response.status_code in (429, 500, 502, 503, 504) and num_retries:
                time.sleep(RETRY_PAUSE_S)
                self._fetch_listing(num_retries - 1)
            elif error.response.status_code == 404:
                # A mirror may serve only files. If it has this model, each is asked for by name.
                hub.get_hf_file_metadata(self._url("config.json"), retry_on_errors=True)
            else:
                raise
            return
        with suppress(OSError):  # this caches the list. A read-only cache only costs the question again
            silent = _reporting_bar("config.json", 0, None)
            hub.snapshot_download(
                self.repo.name, revision=self.commit, cache_dir=self.repo.cache, ignore_patterns="*", tqdm_class=silent
            )

    def _take_listing(self, entries: Iterable[object]) -> None:
        self._sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
        self._is_listed = True

    def _doubtful_file(self) -> str | None:
        """A file that models usually have, that is not cached, and that the hub has not said this one lacks."""
        wanted = ["tokenizer_config.json", "generation_config.json"]
        if self._cached("vocab.json") and not self._cached("tokenizer.json"):
            wanted.append("merges.txt")
        elif not any(map(self._cached, VOCABULARY_FILES)):
            wanted += ["tokenizer.json", "tokenizer.model", "vocab.json"]
        settings = self._cached("tokenizer_config.json")
        has_template = settings and b'"chat_template"' in settings.read_bytes()
        if not has_template and not self._cached("chat_template.json"):
            wanted.append("chat_template.jinja")
        return next((file_name for file_name in wanted if not self._is_known(file_name)), None)

    def _exists(self, file_name: str) -> bool:
        if self._cached(file_name) or file_name in self._sizes:
            return True
        if self._is_listed or self._unasked or self._is_known(file_name):
            return False
        try:
            described = hub.hf_hub_download(
                self.repo.name, file_name, revision=self.commit, cache_dir=self.repo.cache, dry_run=True
            )
        except RemoteEntryNotFoundError:  # which the library remembers
            return False
        except Exception as error:
            raise self._refusal(error) or self._not_cached(file_name, _first_line(error)) from None
        self._sizes[file_name] = described.file_size or 0
        return True

    def _download(self, file_name: str, again: bool) -> Path:
        num_bytes, is_pull = self._sizes.get(file_name, 0), self._on_download is not None
        is_shown = not is_pull and num_bytes > ANNOUNCED_BYTES
        if again:
            log.warning("The cached %s is damaged, so it is fetched again.", self.describe(file_name))
        elif is_shown:
            log.info("Downloading %s (%s)", self.describe(file_name), format_bytes(num_bytes))
        # Otherwise the library's download is the better one: it uses several connections, and has no limit of size.
        is_resumable = _holds_weights(file_name) and (is_pull or bool(self.repo.unfinished(file_name)))
        try:
            if is_resumable and num_bytes <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                self._fetch_resumably(file_name, num_bytes, is_shown)
                path = self._library_download(file_name, False, None)
            else:
                if again:  # a forced download would not wait out a rate limit
                    hub.get_hf_file_metadata(self._url(file_name), retry_on_errors=True)
                bar = (
                    _shown_bar(file_name, num_bytes)
                    if is_shown
                    else _reporting_bar(file_name, num_bytes, self._on_download)
                )
                path = self._library_download(file_name, again, bar)
        except Exception as error:
            raise self._failure(file_name, error) from None
        if again:
            self._damaged.discard(file_name)
            self._fetched.add(file_name)
        return path

    def _fetch_resumably(self, file_name: str, num_bytes: int, is_shown: bool) -> None:
        report_load = load_reporter(f"Downloading {file_name}", num_bytes)
        with progress_bar(num_bytes, "B", disable=not is_shown) as bar:

            def report(num_arrived: int) -> None:
                bar.update(num_arrived - bar.n)
                report_load(num_arrived)
                if self._on_download:
                    self._on_download(file_name, num_arrived, num_bytes)

            fetch_blob(self.repo, file_name, self._url(file_name), report)
        if not (self.folder / file_name).is_symlink():  # a copy, where the file system has no links
            (self.folder / file_name).unlink(missing_ok=True)

    def _library_download(self, file_name: str, again: bool, bar: Any) -> Path:
        place: dict[str, Any] = {"revision": self.commit, "cache_dir": self.repo.cache}
        return Path(hub.hf_hub_download(self.repo.name, file_name, **place, force_download=again, tqdm_class=bar))

    def _url(self, file_name: str) -> str:
        return hub.hf_hub_url(self.repo.name, file_name, revision=self.commit)

    def _cached(self, file_name: str) -> Path | None:
        found = self._look_up(file_name)
        return Path(found) if isinstance(found, str) else None

    def _is_known(self, file_name: str) -> bool:
        """Cached, or remembered as absent."""
        return self._look_up(file_name) is not None

    def _look_up(self, file_name: str) -> object:
        return hub.try_to_load_from_cache(self.repo.name, file_name, self.repo.cache, self.commit)

    def _refusal(self, error: Exception) -> CheckpointError | None:
        if isinstance(error, GatedRepoError):
            return CheckpointError(
                f"{self.repo.name} is gated. Accept its terms at https://huggingface.co/{self.repo.name}, "
                "then log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, RevisionNotFoundError):
            return CheckpointError(
                f"{self.repo.name} has no revision {self._revision!r}. Give --revision a branch, a tag or a commit."
            )
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if isinstance(error, RepositoryNotFoundError) or status in (401, 403):
            return ModelNotFoundError(
                f"Model {self.name} was not found: it is not a folder, and the hub has no such model (HTTP {status}). "
                "Check the name. If the model is private, log in with `hf auth login` or set HF_TOKEN."
            )
        return None

    def _not_cached(self, what: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is not a folder, its {what} is not in the cache, and the hub cannot be reached: "
            f"{reason} Start it once with a network. If the model has no such file, give its folder: {self.folder}"
        )

    def _failure(self, file_name: str, error: Exception) -> CheckpointError:
        state = "is damaged in the cache" if self._cached(file_name) else "is not in the cache"
        return self._refusal(error) or CheckpointError(
            f"{self.describe(file_name)} {state}, and downloading it failed: {_first_line(error)} "
            "Check the network and the free disk space, and try again."
        )


class HubRepository(HubSource):
    """Before one of its GGUF models is chosen."""

    def __init__(self, name: str, download_dir: Folder | None = None) -> None:
        self.gguf_models: list[str] = []  # none, if its name means a model in transformers' layout
        super().__init__(name, download_weights=False, on_download=lambda *_: None, download_dir=download_dir)

    def _choose_gguf(self, models: list[str], tag: str | None) -> None:
        self.gguf_models = models


def _holds_weights(file_name: str) -> bool:
    return file_name.endswith(WEIGHTS_SUFFIXES) or is_gguf_name(file_name)


def _was_edited(path: Path) -> bool:
    """Of a file that differs from the hub's. People edit cached settings and templates, and keep them valid."""
    with suppress(ValueError, jinja2.TemplateSyntaxError):
        if path.suffix == ".json":
            return json.loads(path.read_bytes()) is not None
        if path.suffix == ".jinja":
            return bool(jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(path.read_text("utf-8")).body)
    return False


def _shown_bar(file_name: str, size: int) -> Any:
    """The library's own progress bar, which counts nothing where it is not drawn."""
    report = load_reporter(f"Downloading {file_name}", size)

    class Shown(hub_tqdm):
        num_arrived = 0.0

        def update(self, n: float | None = 1) -> bool | None:
            self.num_arrived += n or 0
            report(self.num_arrived)
            return super().update(n or 0)

    return Shown


def _reporting_bar(file_name: str, size: int, on_download: OnDownload | None) -> Any:
    """A progress bar that draws nothing."""

    class Reporting(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords["file"] = io.StringIO()
            super().__init__(*arguments, **keywords)

        def display(self, *_: object, **__: object) -> None:
            if on_download:
                on_download(file_name, int(self.n), size)

    return Reporting


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".") + "."
