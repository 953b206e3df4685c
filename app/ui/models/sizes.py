"""What each model would take at each precision. A child process works it out, and this keeps the answers."""

from collections.abc import AsyncGenerator, Hashable, Sequence
from contextlib import aclosing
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
# A token reads every weight once, and a CPU reads some 20 GB a second: beyond this it falls behind a reader.
MAX_BYTES_FOR_A_CPU = 3e9
ListedModel = LocalModel | Suggestion


@dataclass(frozen=True)
class SizeQuery:
    source: str
    options: EngineOptions  # with no quantization
    suggestion: Suggestion | None = None  # it is sized by its shape alone
    chat_template: str | None = None
    wants_abilities: bool = True  # they need the tokenizer, which takes seconds


@dataclass(frozen=True)
class Fit:
    weight_bytes: int
    context: int  # 0 if it does not fit
    problem: str | None = None  # other than its size
    offloaded_bytes: int = 0  # of the weights


@dataclass(frozen=True)
class SizeEstimate:
    problem: str | None = None  # why it cannot run at all
    is_damaged: bool = False  # that problem may go with a fresh copy of its files
    format: str = ""
    bits: float = 16
    num_weights: int = 0
    stored_bytes: int = 0
    has_chat_template: bool = True
    abilities: tuple[str, ...] = ()
    pools: bool = False  # it makes embeddings or scores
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

    def is_brisk(self, precision: str) -> bool:
        """It keeps up with a reader."""
        return self.is_on_gpu or self.fits[precision].weight_bytes <= MAX_BYTES_FOR_A_CPU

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
        while self._pending and self._pending.is_running and not self.estimate(model):
            await self._pending.wait(0.1)
        while _key(model) not in self._known:
            await self._ask([model])
        return self._known[_key(model)]

    def forget(self) -> None:
        self._known.clear()

    async def answers(self, queries: Sequence[SizeQuery], is_offline: bool) -> AsyncGenerator[SizeEstimate, None]:
        """If the child dies, the model that it was at is blamed, and no more answers come."""
        arguments = {"queries": queries, "held_bytes": self._held_bytes()}
        try:
            async with start_work(
                WORKER, arguments, environment={"HF_HUB_OFFLINE": "1"} if is_offline else {}
            ) as child:
                async for estimate in child:
                    yield estimate
        except NybbleError as error:
            yield SizeEstimate(f"It could not be examined. {error}")

    async def _ask(self, models: Sequence[ListedModel]) -> None:
        async with aclosing(self.answers([*map(self._query, models)], is_offline=True)) as answers:
            for model in models:
                if estimate := await anext(answers, None):
                    self._known[_key(model)] = estimate

    def _query(self, model: ListedModel) -> SizeQuery:
        if isinstance(model, Suggestion):
            return SizeQuery(model.name, self._manager.catalog.entry("", "").options, model)
        source = model.stored.source if model.stored.place == "ollama" else str(model.stored.path)
        options = replace(model.entry.options, quantization=None, revision=None)
        return SizeQuery(source, options, chat_template=model.entry.chat_template)

    def _held_bytes(self) -> int:
        return sum(_held_by(hosted.stats()) for hosted in self._manager.loaded())


def _held_by(stats: dict[str, Any]) -> int:
    # The host's memory is taken only as blocks are first written.
    touched = (stats["num_used_blocks"] + stats["num_cached_blocks"]) / (stats["num_blocks"] or 1)
    share = 1 if stats["backend"] == "triton" else touched
    return stats["weight_bytes"] - stats["offloaded_bytes"] + int(share * stats["kv_cache_bytes"])


def _key(model: ListedModel) -> Hashable:
    return model.name if isinstance(model, Suggestion) else (model.name, model.stored.path, model.stored.digest)
