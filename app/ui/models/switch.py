"""Loads, unloads and removes models, and remembers how that went."""

import asyncio

from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.inventory import StoredModel
from nybble.app.hosting.library import STORED, Library, LocalModel, short_name
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.remover import Remover
from nybble.app.hosting.unusable import UnusableModel
from nybble.app.ui.background import Background
from nybble.app.ui.models.sizes import AUTOMATIC, SizeEstimator
from nybble.display import format_bytes
from nybble.errors import CheckpointError, NybbleError, RequestError


class Switch:
    def __init__(self, manager: ModelManager, library: Library, sizes: SizeEstimator) -> None:
        self._manager, self._library, self._sizes = manager, library, sizes
        self._change: Background | None = None
        self._activity = ""
        self.outcome: str | None = None  # of a removal, which leaves no row to say it

    @property
    def activity(self) -> str | None:
        return self._activity if self._change and self._change.is_running else None

    @property
    def failure(self) -> str | None:
        return self._change.failure if self._change else None

    async def load(self, name: str, precision: str) -> None:
        """A precision is for unquantized models that write text. Others load as stored."""
        model = await asyncio.to_thread(self._library.find, name)
        self._check_idle()
        self._activity = f"Loading {short_name(name)}"
        self._change = Background(self._load(model, STORED if model.is_quantized or model.stored.pools else precision))

    async def serve(self, name: str) -> None:
        """Loads it at the precision that fits, for a caller who waits, and to whom it raises what went wrong."""
        model = await asyncio.to_thread(self._library.find, name)
        await self._load(model, STORED if model.is_quantized else AUTOMATIC)

    def unload(self, name: str) -> None:
        self._check_idle()
        self._activity = "Unloading"
        self._change = Background(self._unload(name))

    def remove(self, remover: Remover, model: StoredModel | UnusableModel) -> None:
        async def remove() -> None:
            self.outcome = f"Removed {short_name(model.name)}, which freed {format_bytes(await remover.remove(model))}."

        self._check_idle()
        self._activity = f"Removing {short_name(model.name)}"
        self._change = Background(remove())

    def dismiss_failure(self) -> None:
        self.outcome = None
        if self.failure:
            self._change = None

    def _check_idle(self) -> None:
        if self.activity:
            raise RequestError(f"{self.activity} is still under way. Try again when it is done.")
        self.outcome = None

    async def _load(self, model: LocalModel, precision: str) -> None:
        manager = self._manager
        try:
            entry = await self._entry_at(model, precision)
            async with manager.use(entry):
                manager.catalog.allow(entry)
        except NybbleError as error:
            if manager.current.state != "ready":
                raise
            raise NybbleError(f"{error} {short_name(manager.entry.name)} is still being served.") from None

    async def _entry_at(self, model: LocalModel, precision: str) -> ModelEntry:
        """A model that is loaded stays as it is, unless another precision is asked for."""
        hosted = self._manager.hosted(model.entry)
        if hosted.state == "ready" and precision in (AUTOMATIC, model.precision_in(hosted.entry)):
            return hosted.entry
        if precision == AUTOMATIC:
            estimate = await self._sizes.wait_for(model)
            if estimate.problem:
                raise CheckpointError(f"{short_name(model.name)} did not load. {estimate.problem}")
            precision = estimate.precision_for(AUTOMATIC)
        return model.at(precision)

    async def _unload(self, name: str) -> None:
        async with self._manager.vacated([name]):
            pass
