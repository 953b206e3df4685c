"""Removes a model under a running server: what is loaded from it is unloaded first, and what is needed stays."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.inventory import StoredModel, describe
from nybble.app.hosting.library import Library, short_name
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.removal import Removal, overlap, plan_removal
from nybble.app.hosting.unusable import UnusableModel
from nybble.errors import RequestError
from nybble.models.checkpoint.gguf_choice import is_gguf_name

Removable = StoredModel | UnusableModel | str  # the last is a name on the hub


class Remover:
    def __init__(self, manager: ModelManager, library: Library) -> None:
        self._manager, self._library = manager, library

    def plan(self, model: Removable) -> tuple[Removal, list[ModelEntry]]:
        """Also gives the models that cannot run without it. It reads the disk, and changes nothing."""
        catalog = self._manager.catalog
        removal = self._removal_of(model)
        paths = removal.real_paths
        local = [found.entry for found in self._library.models(with_pooling=True)]
        gone = [entry for entry in (*catalog.allowed, *local) if self._needs(entry, paths)]
        gone += [entry for entry in catalog.allowed if entry.source == removal.name == model]
        names = {removal.name, *(entry.name for entry in gone)}
        if catalog.first.name in {entry.name for entry in gone}:
            raise RequestError(
                f"The server was started with {short_name(removal.name)}. Stop it, and run `nybble rm`.", "model"
            )
        for claims in catalog.claims:
            for name, reason in claims().items():
                if name in names:
                    raise RequestError(f"{short_name(removal.name)} cannot be removed now. {reason}", "model")
        return removal, gone

    async def remove(self, model: Removable) -> int:
        """Returns the bytes that it has freed."""
        _, gone = await asyncio.to_thread(self.plan, model)
        async with self._manager.withdrawing(gone):
            removal, _ = await asyncio.to_thread(self.plan, model)  # a job may have started while answers finished
            num_bytes = await asyncio.to_thread(lambda: removal.num_bytes)
            await asyncio.to_thread(removal.carry_out)
        return num_bytes

    def _removal_of(self, model: Removable) -> Removal:
        """One name may fit a model in each place, so only the model's own place is searched."""
        catalog = self._manager.catalog
        download_dir = catalog.first.options.download_dir
        if isinstance(model, str):
            return plan_removal(model, None, download_dir)
        if model.place == "ollama":
            raise RequestError(f"{model.name} is in Ollama's store, which nybble only reads. Ask Ollama's own server.")
        if model.place == "hub":
            return plan_removal(model.name, None, download_dir)
        return plan_removal(str(model.path.absolute()), catalog.models_dir, download_dir)

    def _needs(self, entry: ModelEntry, removed: list[Path]) -> bool:
        for stored in _parts_of(entry):
            places = stored.path.resolve(), stored.path.parent.resolve() / stored.path.name
            # A GGUF file in a checkpoint's folder is another model.
            own = [path for path in removed if stored.format == "gguf" or not is_gguf_name(path.name)]
            if any(overlap(place, path) for place in places for path in own):
                return True
        return False


def _parts_of(entry: ModelEntry) -> Iterator[StoredModel]:
    """The model, and all others that it loads."""
    options = entry.options
    own = describe(entry.source, options.revision, options.download_dir)
    names = own and own.base, options.tokenizer, options.speculative_model, *(lora.lora_path for lora in entry.adapters)
    others = (describe(name, download_dir=options.download_dir) for name in names if name)
    return filter(None, (own, *others))
