"""A Hugging Face repository, fetched by file name. The cache comes first, so a cached model needs no network."""

import io
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id
from tqdm import tqdm

from nybble.errors import CheckpointError
from nybble.quant.checkpoint.source import Source

log = logging.getLogger(__name__)

# How long a model that is already cached waits to hear about a file that it may not even have.
OPTIONAL_FILE_TIMEOUT_S = 2
ANNOUNCED_BYTES = 10**7

OnDownload = Callable[[str, int, int], None]  # a file's name, its bytes so far, and its size


def is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def hub_name_in(text: str) -> str | None:
    """Of a name, or of the address of a model's page."""
    name = text.strip()
    if name.startswith(site := f"{constants.ENDPOINT}/"):
        name = "/".join(name.removeprefix(site).partition("?")[0].split("/")[:2])
    return name if is_hub_name(name) else None


def cached_snapshots() -> dict[str, Path]:
    """By name, the folder of each model whose config is in the cache. Its weights may not be."""
    found = {}
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        name = folder.name.removeprefix("models--").replace("--", "/")
        with suppress(OSError, HFValidationError):  # another user's, or not the hub's at all
            if isinstance(config := hub.try_to_load_from_cache(name, "config.json"), str):
                found[name] = Path(config).parent
    return found


class HubSource(Source):
    def __init__(self, name: str, download_weights: bool, on_download: OnDownload | None = None) -> None:
        super().__init__(name)
        self._download_weights, self._on_download = download_weights, on_download
        self._sizes: dict[str, int] = {}  # of files that the hub has confirmed
        self._unreachable: str | None = None
        self._is_cached = self._cached("config.json", "main") is not None
        self._commit = "main"
        self._paths: dict[str, Path] = {}
        if not self.has("config.json"):
            raise self.lacks("config.json")
        # Every other file comes from the same commit, whatever is pushed meanwhile.
        self._snapshot = self.path("config.json").parent
        self._commit = self._snapshot.name
        self._is_cached = any(each.endswith((".safetensors", ".bin")) for each in self.listing())

    def first_of(self, file_names: Sequence[str]) -> str | None:
        cached = next((each for each in file_names if self._cached(each, self._commit)), None)
        return cached or next((each for each in file_names if self._is_on_hub(each)), None)

    def path(self, file_name: str) -> Path:
        if file_name not in self._paths:
            self._paths[file_name] = self._cached(file_name, self._commit) or self._download(file_name)
        return self._paths[file_name]

    def is_local(self, file_name: str) -> bool:
        return self._download_weights or self.is_cached(file_name)

    def is_cached(self, file_name: str) -> bool:
        return self._cached(file_name, self._commit) is not None

    def listing(self) -> list[str]:
        return [] if self._commit == "main" else sorted(each.name for each in self._snapshot.iterdir())

    def size(self, file_name: str) -> int:
        return super().size(file_name) if self.is_local(file_name) else self._sizes[file_name]

    def read_into(self, file_name: str, offset: int, buffer: memoryview) -> None:
        if self.is_local(file_name):
            return super().read_into(file_name, offset, buffer)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + len(buffer) - 1}"}
        try:
            with get_session().stream("GET", self._url(file_name), headers=headers, follow_redirects=True) as reply:
                hf_raise_for_status(reply)
                if reply.status_code == 206:
                    buffer[:] = reply.read()
                    return None
        except Exception as error:
            raise CheckpointError(f"Cannot read {file_name} of {self.name}: {_first_line(error)}") from None
        log.info("The hub does not serve parts of files.")
        self._download_weights = True
        return super().read_into(file_name, offset, buffer)

    def lacks(self, what: str) -> CheckpointError:
        if self._unreachable is None:
            return super().lacks(what)
        return CheckpointError(
            f"{self.name} is not a folder, its {what} is not in the cache, and the hub cannot be reached: "
            f"{self._unreachable} Check the name and the network."
        )

    def _download(self, file_name: str) -> Path:
        if (num_bytes := self._sizes.get(file_name, 0)) > ANNOUNCED_BYTES:
            log.info("Downloading %s of %s (%.0f MB)", file_name, self.name, num_bytes / 1e6)
        bar: Any = self._on_download and _reporting_bar(file_name, num_bytes, self._on_download)
        try:
            return Path(hub.hf_hub_download(self.name, file_name, revision=self._commit, tqdm_class=bar))
        except Exception as error:
            raise CheckpointError(
                f"Downloading {file_name} of {self.name} failed: {_first_line(error)} "
                "Check the network and the free disk space, and try again."
            ) from None

    def _url(self, file_name: str) -> str:
        return hub.hf_hub_url(self.name, file_name, revision=self._commit)

    def _cached(self, file_name: str, revision: str) -> Path | None:
        found = hub.try_to_load_from_cache(self.name, file_name, revision=revision)
        return Path(found) if isinstance(found, str) else None

    def _is_on_hub(self, file_name: str) -> bool:
        if file_name in self._sizes:
            return True
        known_absent = hub.try_to_load_from_cache(self.name, file_name, revision=self._commit) is not None
        if known_absent or self._unreachable:
            return False
        timeout_s = OPTIONAL_FILE_TIMEOUT_S if self._is_cached else constants.HF_HUB_ETAG_TIMEOUT
        try:
            self._sizes[file_name] = hub.get_hf_file_metadata(self._url(file_name), timeout=timeout_s).size or 0
        except Exception as error:
            self._explain(file_name, error)
            return False
        return True

    def _explain(self, file_name: str, error: Exception) -> None:
        """Returns if loading may go on without the file."""
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status == 404 and not isinstance(error, RepositoryNotFoundError):
            return self._remember_absent(file_name)
        if self._is_cached:
            log.info("The hub gave no answer for %s, so only its cached files are used.", self.name)
        elif isinstance(error, GatedRepoError):
            raise CheckpointError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then log in with `hf auth login` or set HF_TOKEN."
            ) from None
        elif status in (401, 403, 404):
            raise CheckpointError(
                f"Model {self.name} was not found: it is not a folder, and the hub has no such model (HTTP {status}). "
                "Check the name. If the model is private, log in with `hf auth login` or set HF_TOKEN."
            ) from None
        self._unreachable = _first_line(error)
        if not self._is_cached:  # going on could mistake a file that did not arrive for one that does not exist
            raise self.lacks(file_name) from None
        return None

    def _remember_absent(self, file_name: str) -> None:
        """Leave the marker that huggingface_hub leaves, so that the next start asks nothing."""
        if self._commit != "main":
            marker = self._snapshot.parent.parent / ".no_exist" / self._commit / file_name
            with suppress(OSError):  # a read-only cache only costs the question again
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def _reporting_bar(file_name: str, size: int, on_download: OnDownload) -> type[tqdm]:
    class Reporting(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            keywords["file"] = io.StringIO()
            super().__init__(*arguments, **keywords)

        def display(self, *_: object, **__: object) -> None:
            on_download(file_name, int(self.n), size)

    return Reporting


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".") + "."
