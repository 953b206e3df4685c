"""What each model would take at each precision. A child process works it out, and this keeps the answers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nybble.app.hosting.library import STORED, LocalModel
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.work import start_work
from nybble.app.ui.background import Background
from nybble.app.ui.models.suggestions import Suggestion
from nybble.engine.options import EngineOptions
from nybble.errors import NybbleError

WORKER = "nybble.app.ui.models.sizes_worker:run"
AUTOMATIC = "auto"
USEFUL_CONTEXT = 4096
ListedModel = LocalModel | Suggestion


@dataclass(frozen=True)
class SizeQuery:
    source: str
    options: EngineOptions  # with no quantization
    config: dict[str, Any] | None = None  # of a model that is not on disk


@dataclass(frozen=True)
class Fit:
    weight_bytes: int
    context: int  # 0 if it does not fit
    problem: str | None = None  # other than its size
    offloaded_bytes: int = 0  # of the weights


@dataclass(frozen=True)
class SizeEstimate:
    problem: str | None = None  # why it cannot run at all
    format: str = ""
    num_weights: int = 0
    stored_bytes: int = 0
    has_chat_template: bool = True
    context: int = 0
    context_note: str = ""  # why that is less than the model was made for
    free_bytes: int = 0
    is_on_gpu: bool = False
    fits: dict[str, Fit] = field(default_factory=dict)  # by precision

    def is_roomy(self, precision: str) -> bool:
        return precision in self.fits and self.fits[precision].context >= min(USEFUL_CONTEXT, self.context)

    def is_whole(self, precision: str) -> bool:
        """It has a useful context with all of its weights on the device."""
        return self.is_roomy(precision) and not self.fits[precision].offloaded_bytes

    def precision_for(self, wanted: str) -> str:
        """Automatic is 8 bits, which lose next to nothing and run faster, unless only 4 bits leave a useful context.

        Of those that must be offloaded, it is the smallest.
        """
        if wanted != AUTOMATIC:
            return wanted if wanted in self.fits else STORED
        ranked = [precision for precision in ("int8", "int4", STORED) if precision in self.fits]
        roomiest = max(
            ranked, key=lambda precision: (self.fits[precision].context, precision == "int4"), default=STORED
        )
        roomy = list(filter(self.is_roomy, ranked))
        smallest = min(roomy, key=lambda precision: self.fits[precision].offloaded_bytes, default=roomiest)
        return next(filter(self.is_whole, ranked), smallest)


class SizeEstimator:
    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._known: dict[Hashable, SizeEstimate] = {}
        self._pending: Background | None = None

    def estimate(self, model: ListedModel) -> SizeEstimate | None:
        return self._known.get(_key(model))

    def request(self, models: Sequence[ListedModel]) -> None:
        """Returns at once. While a model loads, nobody can tell how much of the memory is its own."""
        unknown = [model for model in models if not self.estimate(model)]
        is_busy = self._manager.is_loading or (self._pending and self._pending.is_running)
        if unknown and not is_busy:
            self._pending = Background(self._ask(unknown))

    async def wait_for(self, model: ListedModel) -> SizeEstimate:
        if self._pending and not self.estimate(model):
            await self._pending.wait()
        while _key(model) not in self._known:
            await self._ask([model])
        return self._known[_key(model)]

    def forget(self) -> None:
        self._known.clear()

    async def _ask(self, models: Sequence[ListedModel]) -> None:
        arguments = {"queries": [self._query(model) for model in models], "held_bytes": self._held_bytes()}
        unanswered = iter(models)
        try:
            async with start_work(WORKER, arguments, environment={"HF_HUB_OFFLINE": "1"}) as child:
                async for estimate in child:
                    self._known[_key(next(unanswered))] = estimate
        except NybbleError as error:  # those after it get another child
            if blamed := next(unanswered, None):
                self._known[_key(blamed)] = SizeEstimate(f"It could not be examined. {error}")

    def _query(self, model: ListedModel) -> SizeQuery:
        if isinstance(model, Suggestion):
            return SizeQuery(model.name, self._manager.catalog.entry("", "").options, model.config)
        source = model.stored.source if model.stored.place == "ollama" else str(model.stored.path)
        return SizeQuery(source, replace(model.entry.options, quantization=None, revision=None))

    def _held_bytes(self) -> int:
        return sum(_held_by(hosted.stats()) for hosted in self._manager.loaded())


def _held_by(stats: dict[str, Any]) -> int:
    # The host's memory is taken only as blocks are first written.
    touched = (stats["num_used_blocks"] + stats["num_cached_blocks"]) / (stats["num_blocks"] or 1)
    share = 1 if stats["backend"] == "triton" else touched
    return stats["weight_bytes"] - stats["offloaded_bytes"] + int(share * stats["kv_cache_bytes"])


def _key(model: ListedModel) -> Hashable:
    return model.name if isinstance(model, Suggestion) else (model.name, model.stored.path, model.stored.digest)
