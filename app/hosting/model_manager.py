"""Decides which models are loaded: as many as fit, until they idle. It also restarts an engine that has died."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Coroutine, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.engine_process import UnavailableError
from nybble.app.hosting.fingerprint import file_stamps
from nybble.app.hosting.hosted import STOPPING, HostedModel, PendingTokenizer, read_files
from nybble.app.hosting.metrics import Metrics
from nybble.app.hosting.requests import EngineRequest
from nybble.app.hosting.served import ServedModel
from nybble.app.hosting.worker import OtherModels
from nybble.engine.outputs import Update
from nybble.errors import EngineError, NybbleError

log = logging.getLogger(__name__)

MAX_PAUSE_S = 30  # between tries to restart


class ModelManager:
    """Its methods are for one event loop.

    The current model is the one that last generated. It answers the web UI, and requests that name no model.
    """

    def __init__(
        self,
        catalog: Catalog,
        engine_timeout_s: float | None = None,
        idle_unload_s: float | None = None,
        max_loaded_models: int | None = None,
    ) -> None:
        """Starts loading the catalog's first model. The caller can do other work until it awaits `start`."""
        self.catalog = catalog
        self.metrics = Metrics()
        self.num_failed_restarts = 0
        self.is_paused = False  # while `vacated` keeps every model out
        self._timeout_s = engine_timeout_s
        self._idle_unload_s = math.inf if idle_unload_s is None else idle_unload_s
        self._max_loaded = max_loaded_models or math.inf
        self._hosted: dict[str, HostedModel] = {}  # each model that a request has named
        self._turn = asyncio.Lock()  # for loads and unloads. First come, first served, so none can starve
        self._change: asyncio.Task[None] | None = None
        self._num_open = 0  # requests, with those that wait for their model
        self._has_started = asyncio.Event()
        self._is_stopping = self._is_closed = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._families = frozenset[str]()
        self.current = self.hosted(catalog.first)
        self.current.start_process()

    async def start(self, tokenizer: PendingTokenizer | None = None) -> ServedModel:
        """Raises what kept the first model from loading. `tokenizer` is its `tokenizer_of`, if that is under way."""
        first = self.current
        try:
            tokenizer = tokenizer or read_files(first.entry)[1]
            await first.load(first.entry, first.stamps, tokenizer, partial(self._make_room, first))
        except NybbleError as error:
            first.failure = str(error)
            raise
        finally:
            self._has_started.set()
        first.keep_alive_s = self._idle_unload_s
        self._spawn(self._unload_when_idle())
        assert first.model
        self._families = first.model.families
        return first.model

    @property
    def entry(self) -> ModelEntry:
        return self.current.entry

    @property
    def problem(self) -> str | None:
        """Why a request would not be served now. One that first has to load its model is served."""
        if self._is_stopping:
            return STOPPING
        return self.current.failure or (None if self._has_started.is_set() else "The model is still loading.")

    def admit(self) -> None:
        """A request that has passed this may finish while the server shuts down."""
        if self._is_stopping:
            raise UnavailableError(STOPPING)

    def entry_named(self, name: str | None) -> ModelEntry:
        return self.entry if not name or name == self.entry.name else self.catalog.find(name)

    def hosted(self, entry: ModelEntry) -> HostedModel:
        """What goes by this entry's name. It may be loaded with other options, or not at all."""
        if entry.name not in self._hosted:
            self._hosted[entry.name] = HostedModel(entry, self._timeout_s, self._notice_crash)
        return self._hosted[entry.name]

    def loaded(self) -> list[HostedModel]:
        """In the order in which they would make room: the idle ones, from the least recently used."""
        ready = [hosted for hosted in self._hosted.values() if hosted.state == "ready"]
        return sorted(ready, key=lambda hosted: (hosted.num_running > 0, hosted.last_used_s))

    def served(self, entry: ModelEntry) -> ServedModel | None:
        """If it is loaded or current."""
        hosted = self._hosted.get(entry.name)
        return hosted.model if hosted and hosted.entry == entry else None

    @property
    def is_loading(self) -> bool:
        return any(hosted.state == "loading" for hosted in self._hosted.values())

    def being_loaded(self) -> HostedModel | None:
        return next((hosted for hosted in self._hosted.values() if hosted.loading), None)

    def all_stats(self) -> list[dict[str, Any]]:
        """Of the current model, and then of each other that has run."""
        others = [hosted for hosted in self._hosted.values() if hosted is not self.current and hosted.last_used_s]
        return [hosted.stats() for hosted in (self.current, *others)]

    async def families(self) -> frozenset[str]:
        """Those that an engine runs. Only it can tell, since they need torch."""
        await self._has_started.wait()
        return self._families

    async def described(self, wanted: str | ModelEntry | None = None) -> ServedModel:
        """For work that needs no weights. An unknown model, or one whose files have changed, is loaded all the same."""
        await self._has_started.wait()
        entry = self._entry_of(wanted)
        hosted, model = self.hosted(entry), self.served(entry)
        if model and (hosted.state == "ready" or file_stamps(entry.source) == hosted.stamps):
            return model
        async with self.use(wanted) as model:
            return model

    @asynccontextmanager
    async def use(self, wanted: str | ModelEntry | None = None) -> AsyncIterator[ServedModel]:
        """Within it the model stays loaded. A request for a loaded model never waits for another's load."""
        entry = self._entry_of(wanted)
        if self._is_closed or (self.current.failure and entry == self.entry):
            raise UnavailableError(self.problem)
        self._num_open += 1
        try:
            hosted = self.hosted(entry)
            if not hosted.serves(entry):
                hosted = await self._wait_until_loaded(entry, is_named=bool(wanted))
            with hosted.in_use() as model:  # with no await since the turn ended, so nothing has unloaded it
                if model.info.generates:
                    self._make_current(hosted)
                yield model
        finally:
            self._num_open -= 1

    async def generate(
        self, model: ServedModel, requests: Sequence[EngineRequest]
    ) -> AsyncGenerator[list[tuple[int, Update]], None]:
        """`EngineProcess.generate`, measured. Only within `use`."""
        hosted = self.hosted(model.entry)
        if hosted.engine is None or hosted.state != "ready":
            raise UnavailableError(self.problem or "The engine has stopped.")
        with self.metrics.meter(hosted.entry.name, requests) as measure:
            async with aclosing(hosted.engine.generate(requests)) as turns:
                async for updates in turns:
                    measure(updates)
                    yield updates

    @asynccontextmanager
    async def vacated(self, names: Collection[str] | None = None) -> AsyncIterator[None]:
        """Unloads these models, or all, once their requests have finished. No model loads until the block ends."""
        async with self._my_turn():
            leaving = [hosted for name, hosted in self._hosted.items() if names is None or name in names]
            await self._make(self._unload(*leaving))
            self.is_paused = names is None
            try:
                yield
            finally:
                self.is_paused = False

    @asynccontextmanager
    async def withdrawing(self, entries: Collection[ModelEntry]) -> AsyncIterator[None]:
        """Within it none of these is loaded. After it they are gone from the catalog."""
        names = {entry.name for entry in entries}
        async with self.vacated(names):
            if self.entry.name in names:
                self._make_current(self.hosted(self.catalog.first))
            for entry in entries:
                self.catalog.withdraw(entry)
            yield

    async def unload_if_due(self) -> None:
        def due() -> list[HostedModel]:
            return [hosted for hosted in self.loaded() if not hosted.num_running and hosted.seconds_until_unload <= 0]

        if due():
            async with self._my_turn():
                for hosted in (leaving := due()):
                    log.info("Unloading %s after %g s with no request.", hosted.entry.name, hosted.keep_alive_s)
                await self._make(self._unload(*leaving))

    async def drain(self, timeout_s: float, is_busy: Callable[[], bool]) -> None:
        """Refuses new requests, and gives the open ones this long. `is_busy` knows of those that use no model now."""
        self._is_stopping = True
        deadline_s = time.monotonic() + timeout_s
        while (self._num_open or is_busy()) and time.monotonic() < deadline_s and not self._is_closed:
            await asyncio.sleep(0.05)
        self.close()

    def close(self) -> None:
        self._is_stopping = self._is_closed = True
        for hosted in self._hosted.values():
            hosted.close()

    def _entry_of(self, wanted: str | ModelEntry | None) -> ModelEntry:
        return wanted if isinstance(wanted, ModelEntry) else self.entry_named(wanted)

    async def _wait_until_loaded(self, entry: ModelEntry, is_named: bool) -> HostedModel:
        """Of the requests for one model only the first takes a turn, so no other load comes between them."""
        hosted = self.hosted(entry)
        async with hosted.queue:
            if hosted.serves(entry):
                return hosted
            async with self._my_turn():
                entry = entry if is_named else self.entry
                if not self.hosted(entry).serves(entry):
                    await self._make(self._load(entry))
                return self.hosted(entry)

    def _make_current(self, hosted: HostedModel) -> None:
        previous, self.current = self.current, hosted
        if previous is not hosted and previous.state != "ready":
            previous.model = previous.failure = None

    @asynccontextmanager
    async def _my_turn(self) -> AsyncIterator[None]:
        await self._has_started.wait()
        async with self._turn:
            if self._change and not self._change.done():  # whoever asked for it has left
                await asyncio.wait([self._change])
            yield

    async def _make(self, change: Coroutine[None, None, None]) -> None:
        """A change runs to its end, even if its caller is cancelled."""
        self._change = self._spawn(change)
        await asyncio.shield(self._change)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _load(self, entry: ModelEntry) -> None:
        """If it fails after the current model has made way for it, that one is loaded again."""
        current, previous, was_loaded = self.current, self.entry, self.current.state == "ready"
        try:
            await self._start_engine(entry)
        except NybbleError as error:
            if was_loaded and current is self.current and not current.engine:
                try:
                    await self._start_engine(previous)
                except NybbleError as second:
                    self._recover(str(second))
            if self._is_stopping:
                raise UnavailableError(STOPPING) from None
            log.error("%s did not load. %s", entry.name, error)
            raise EngineError(f"{entry.name} did not load. {error}") from None

    async def _start_engine(self, entry: ModelEntry) -> None:
        hosted = self.hosted(entry)
        stamps, tokenizer = read_files(entry)
        await tokenizer  # many a fault shows here, before any model has made way
        if hosted.state == "ready":  # with other options
            await hosted.unload()
        while len(self.loaded()) >= self._max_loaded:
            await self._evict(hosted)
        if self._is_closed:
            raise UnavailableError(STOPPING)
        await hosted.load(entry, stamps, tokenizer, partial(self._make_room, hosted))
        hosted.keep_alive_s = self._idle_unload_s

    async def _make_room(self, hosted: HostedModel, must_evict: bool) -> OtherModels:
        """For an engine that is starting. It asks again while it does not fit."""
        if must_evict and self.loaded():
            await self._evict(hosted)
        loaded = [other.engine.as_neighbour() for other in self.loaded() if other.engine]
        names = {other.entry.name for other in (hosted, *self.loaded())}
        expected = [(entry.source, entry.options) for entry in self.catalog.allowed if entry.name not in names]
        return OtherModels(loaded, expected if self._max_loaded > 1 else [])

    async def _evict(self, newcomer: HostedModel) -> None:
        oldest = self.loaded()[0]
        log.info("Unloading %s to make room for %s.", oldest.entry.name, newcomer.entry.name)
        await self._unload(oldest)

    async def _unload(self, *leaving: HostedModel) -> None:
        await asyncio.gather(*(hosted.unload() for hosted in leaving))
        for hosted in leaving:
            if hosted is not self.current:
                hosted.model = None  # a tokenizer can take hundreds of megabytes

    def _notice_crash(self, hosted: HostedModel) -> None:
        """Only the current model is restarted at once. The next request loads another."""
        assert hosted.engine and hosted.engine.failure
        if hosted is self.current:
            self._recover(hosted.engine.failure)
        elif not self._is_stopping:
            log.error("%s: %s", hosted.entry.name, hosted.engine.failure)
            self._spawn(self._clear_away(hosted))

    async def _clear_away(self, crashed: HostedModel) -> None:
        async with self._my_turn():
            if crashed.state == "unloaded":  # or a request has loaded it again
                await self._make(self._unload(crashed))

    def _recover(self, reason: str) -> None:
        if not self._is_stopping:
            self.current.failure, self.current.state = f"{reason} It is being restarted.", "restarting"
            self.num_failed_restarts = 0
            log.error("%s", self.current.failure)
            self._spawn(self._restart(self.current))

    async def _restart(self, hosted: HostedModel) -> None:
        while not self._is_stopping:
            async with self._my_turn():
                with suppress(NybbleError):
                    if hosted.failure:
                        await self._make(self._load(hosted.entry))
                        log.info("The engine is running again.")
                    elif hosted.state == "restarting":  # another model has become the current one meanwhile
                        await self._make(self._unload(hosted))
                    return
            self.num_failed_restarts += 1
            await asyncio.sleep(min(self.num_failed_restarts**2, MAX_PAUSE_S))

    async def _unload_when_idle(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            await self.unload_if_due()
