"""One comparison, from the web side. The served model makes way for it, and comes back afterwards."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.work import start_work
from nybble.app.ui.background import Background
from nybble.errors import NybbleError

CACHE_TOKENS = 1000


@dataclass
class Side:
    label: str
    text: str = ""
    tokens: list[tuple[str, str | None]] | None = None  # each with what the other side would have written instead
    num_tokens: int | None = None  # once it has answered
    first_token_s: float = 0
    tokens_per_s: float | None = None
    weight_bytes: int = 0
    cache_bytes: int = 0  # for CACHE_TOKENS


@dataclass
class ModelComparison:
    sides: list[Side]
    activity: str = "Waiting for the answers that are under way"
    has_other_tokens: bool = False
    kl: float | None = None
    num_compared: int = 0
    num_agreed: int = 0


async def compare(
    manager: ModelManager, entries: Sequence[ModelEntry], text: str, max_tokens: int, comparison: ModelComparison
) -> None:
    # Drafts would make a speed depend on the text, and on which side has a draft model.
    undrafted = {"speculative_model": "none", "num_speculative_tokens": None}
    entries = [replace(entry, options=replace(entry.options, **undrafted)) for entry in entries]  # type: ignore[arg-type]
    was_loaded = manager.current.state != "unloaded"
    arguments = {"entries": entries, "text": text, "max_tokens": max_tokens, "comparison": comparison}
    try:
        async with manager.vacated(), start_work("nybble.app.ui.compare.worker:run", arguments) as child:
            comparison.activity = "Starting"
            async for latest in child:
                vars(comparison).update(vars(latest))
    finally:
        if was_loaded and manager.current.state != "stopping":
            Background(_load_again(manager))


async def _load_again(manager: ModelManager) -> None:
    with suppress(NybbleError):  # the manager has logged it, and tells the next request
        async with manager.use():
            pass
