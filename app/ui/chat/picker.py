"""The models and adapters that a chat can pick."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.library import Library, short_name
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.models.switch import Switch

GROUPS = ("Loaded", "Adapters", "On this machine")


class Picker:
    """Visitors who may not manage the models have a library of only those that an API request may name."""

    def __init__(self, manager: ModelManager, library: Library, switch: Switch) -> None:
        self._manager, self._library, self._switch = manager, library, switch

    async def choices(self, _: Request) -> Response:
        manager = self._manager
        found = await asyncio.to_thread(self._library.models)
        entries = {model.name: model.entry for model in found if not model.stored.pools}
        entries[manager.entry.name] = manager.entry  # its files may not have come yet
        choices = [choice for entry in entries.values() for choice in self._choices_of(entry)]
        return JSONResponse(sorted(choices, key=lambda choice: GROUPS.index(choice["group"])))

    async def make_available(self, name: str) -> None:
        """After this, the manager knows the name. One that it did not know is loaded at the precision that fits."""
        entries = await asyncio.to_thread(self._manager.catalog.entries)
        if name and not any(name in entry.listed_names for entry in entries):
            await self._switch.serve(name)

    def _choices_of(self, entry: ModelEntry) -> list[dict[str, Any]]:
        manager = self._manager
        model = next((hosted.model for hosted in manager.loaded() if hosted.entry.name == entry.name), None)
        if model and not model.info.generates:
            return []
        reasons = bool(model.chat_format.reasoning) if model else None  # only its template can tell
        is_current = entry.name == manager.entry.name
        own = {"name": entry.name, "label": short_name(entry.name), "is_current": is_current, "reasons": reasons}
        names = [adapter.lora_name for adapter in entry.adapters]
        adapters = [{"name": name, "label": name, "reasons": reasons, "group": "Adapters"} for name in names]
        return [own | {"group": "Loaded" if model else "On this machine"}, *adapters]
