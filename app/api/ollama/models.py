"""The models that Ollama's clients can name, pull and delete. They have the rights of the web UI's visitors."""

import asyncio
import hashlib
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import NamedTuple

from nybble.app.api.protocol import Json
from nybble.app.hosting.catalog import LATEST, ModelEntry
from nybble.app.hosting.download import MAX_PULLS, pull
from nybble.app.hosting.inventory import StoredModel, describe
from nybble.app.hosting.library import NEEDS_KEY, Library
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.remover import Remover
from nybble.display import format_names
from nybble.errors import CheckpointError, RequestError
from nybble.models.checkpoint.hub_cache import hub_name_in, split_hub_name
from nybble.models.checkpoint.ollama import find_manifest, short_form
from nybble.models.checkpoint.source import ModelNotFoundError

MAX_NAME_LENGTH = 1024
NO_REGISTRY = (
    "This server pulls only from Hugging Face, as in hf.co/owner/repo:Q4_K_M. "
    "A model of Ollama's registry is served once Ollama itself has pulled it."
)


class ListedModel(NamedTuple):
    name: str
    entry: ModelEntry
    stored: StoredModel | None  # None for an allowed model that has yet to be downloaded

    @property
    def digest(self) -> str:
        return self.stored.digest if self.stored else _digest(self.entry.source)


def tagged(name: str) -> str:
    """Open WebUI finds only names that have a tag."""
    return name if ":" in name.rpartition("/")[2] else name + LATEST


class OllamaModels:
    def __init__(self, manager: ModelManager, may_manage: bool) -> None:
        self._manager, self._may_manage = manager, may_manage
        self._library = Library(manager.catalog, shows_hub_cache=may_manage)
        self._pulls = asyncio.Semaphore(MAX_PULLS)

    async def listed(self) -> list[ListedModel]:
        """The current one is first."""
        families = await self._manager.families()
        local = await asyncio.to_thread(self._library.models, with_pooling=True)
        stored = {model.name: model.stored for model in local}
        # Ollama's store also has whatever else Ollama runs.
        others = [model.entry for model in local if model.stored.family in families]
        by_name: dict[str, ListedModel] = {}
        running = [self._manager.entry, *(hosted.entry for hosted in self._manager.loaded())]
        for entry in (*running, *self._manager.catalog.entries(), *others):
            if entry.name in stored or entry in running or split_hub_name(entry.source):
                for name in map(tagged, entry.listed_names):
                    by_name.setdefault(name, ListedModel(name, entry, stored.get(entry.name)))
        return list(by_name.values())

    async def entry_named(self, name: str | None) -> ModelEntry:
        current = self._manager.entry
        if not name or tagged(name) in map(tagged, current.listed_names):
            return current
        return (await self.find(name)).entry

    async def entry_in_store(self, name: str | None) -> ModelEntry | None:
        """For OpenAI's routes, on which Ollama's clients name its models too. The catalog's names come first there."""
        try:
            self._manager.entry_named(name)
        except RequestError:
            manifest = await asyncio.to_thread(find_manifest, name or "")
            if manifest and self._may_manage:
                return await self.entry_named(name)
        return None

    async def find(self, name: str, takes_short_names: bool = True) -> ListedModel:
        """A name is looked up, and never made into a path. A listed one comes before the catalog's short names."""
        listed = await self.listed()
        if found := await asyncio.to_thread(self._match, name[:MAX_NAME_LENGTH], listed):
            return found
        if takes_short_names:
            with suppress(RequestError):
                entry = await asyncio.to_thread(self._manager.entry_named, name)
                own = (model for model in listed if model.name == tagged(entry.name))
                return next(own, ListedModel(tagged(entry.name), entry, None))
        names = format_names([model.name for model in listed])
        # Ollama's command looks for the words "not found".
        raise RequestError(
            f"The model {name[:200]!r} was not found. This server has {names}.", "model", "model_not_found"
        )

    async def start_pull(self, name: str) -> AsyncGenerator[Json, None]:
        """Refuses what it can at once. Closing the result cancels the download, which can be resumed."""
        self._check_may_manage()
        with suppress(RequestError):
            _, entry, stored = await self.find(name)
            is_on_hub = stored.place == "hub" if stored else split_hub_name(entry.source) is not None
            return self._progress(entry if is_on_hub and entry.options.revision is None else None)
        source = hub_name_in(name[:MAX_NAME_LENGTH])
        if source is None or "/" not in source or os.path.lexists(source):
            raise RequestError(f"The model {name[:200]!r} was not found. {NO_REGISTRY}", "model", "model_not_found")
        return self._progress(self._manager.catalog.entry(source.removesuffix(LATEST), source))

    async def delete(self, name: str) -> None:
        self._check_may_manage()
        _, entry, stored = await self.find(name, takes_short_names=False)
        await Remover(self._manager, self._library).remove(stored or entry.source)

    def _check_may_manage(self) -> None:
        if not self._may_manage:
            raise RequestError(NEEDS_KEY, None, "permission_denied")

    def _match(self, name: str, listed: list[ListedModel]) -> ListedModel | None:
        """By Ollama's rules, or as another spelling of a model of the hub."""
        spellings = (tagged(name).lower(), (short_form(name) or "").lower())
        if fitting := [model for model in listed if model.name.lower() in spellings]:
            return min(fitting, key=lambda model: model.name != tagged(name))
        repository, tag = split_hub_name(name) or ("", None)
        if "/" not in repository:
            return None
        source = f"hf.co/{repository}:{tag or 'latest'}"
        stored = describe(source, download_dir=self._manager.catalog.first.options.download_dir)
        return next((model for model in listed if stored and model.digest == stored.digest), None)

    async def _progress(self, entry: ModelEntry | None) -> AsyncGenerator[Json, None]:
        yield {"status": "pulling manifest"}
        if entry:
            digest = _digest(entry.source)  # clients draw one bar for each
            layer = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
            try:
                async with self._pulls, aclosing(pull(entry.source, entry.options)) as reports:
                    async for num_bytes, total_bytes in reports:
                        yield layer | {"total": total_bytes, "completed": num_bytes}
            except CheckpointError as error:
                code = "model_not_found" if isinstance(error, ModelNotFoundError) else None
                raise RequestError(str(error), "model", code) from None
            self._manager.catalog.allow(entry)
        yield {"status": "success"}


def _digest(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()
