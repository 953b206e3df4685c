"""One model of a server, through all the engine processes that run it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import count
from typing import Any

from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.engine_process import EngineProcess, MakeRoom, UnavailableError
from nybble.app.hosting.fingerprint import Stamps, file_stamps
from nybble.app.hosting.served import ServedModel, tokenizer_of
from nybble.display import LoadProgress
from nybble.engine.outputs import EngineStats, ExpertStats, expert_hit_rate
from nybble.errors import CheckpointError
from nybble.models.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

STOPPING = "The server is shutting down."
UNLOADED = "The model was unloaded."
MAX_LOADS = 3  # of a model whose files keep changing
COUNTERS = [field.name for field in (*fields(EngineStats), *fields(ExpertStats)) if field.name.startswith("num_")]
GAUGES = ["weight_bytes", "offloaded_bytes", "kv_cache_bytes"]
GAUGES += ["num_used_blocks", "num_cached_blocks", "num_running", "num_waiting"]

PendingTokenizer = asyncio.Future[Tokenizer | None]


class HostedModel:
    """`ModelManager` decides when it loads and unloads, and makes one such change at a time."""

    def __init__(self, entry: ModelEntry, timeout_s: float | None, on_crash: Callable[["HostedModel"], None]) -> None:
        self.entry = entry
        self.model: ServedModel | None = None
        self.engine: EngineProcess | None = None
        self.state = "unloaded"  # or loading, ready, restarting, stopping
        self.failure: str | None = None  # why it is being restarted
        self.stamps: Stamps = []  # of the files that `model` is made from
        self.keep_alive_s = 0.0
        self.last_used_s = 0.0
        self.num_running = self.num_restarts = 0
        self.queue = asyncio.Lock()  # of the requests that wait for it to load
        self._timeout_s, self._on_crash = timeout_s, on_crash
        self._is_idle = asyncio.Event()
        self._is_idle.set()
        self._is_leaving = False
        self._past_counters = Counter[str]()
        self._last_stats: dict[str, Any] = {}

    def serves(self, entry: ModelEntry) -> bool:
        """Whether a request can start now."""
        return self.state == "ready" and self.entry == entry and not self._is_leaving

    @property
    def loading(self) -> LoadProgress | None:
        return self.engine.progress if self.engine and self.state in ("loading", "restarting") else None

    @property
    def seconds_until_unload(self) -> float:
        return self.keep_alive_s - (0 if self.num_running else time.monotonic() - self.last_used_s)

    @contextmanager
    def in_use(self) -> Iterator[ServedModel]:
        assert self.model
        self.num_running += 1
        self.last_used_s = time.monotonic()
        self._is_idle.clear()
        try:
            yield self.model
        finally:
            self.num_running -= 1
            self.last_used_s = time.monotonic()
            if not self.num_running:
                self._is_idle.set()

    def stats(self) -> dict[str, Any]:
        """The engine's. The counters are of this model since the server started, whichever engine ran it."""
        live = self.engine.stats if self.engine and self.state == "ready" else {}
        counters = {name: self._past_counters[name] + live.get(name, 0) for name in COUNTERS}
        own: dict[str, Any] = {"model": self.entry.name, "state": self.state, "num_restarts": self.num_restarts}
        own["expert_hit_rate"] = expert_hit_rate(counters)
        return (live or self._last_stats | dict.fromkeys(GAUGES, 0)) | counters | own

    def start_process(self) -> None:
        """For a server's first model, whose engine starts before the event loop does."""
        self.state, self.stamps = "loading", file_stamps(self.entry.source)
        self.engine = EngineProcess(self.entry.source, self.entry.options)

    async def load(self, entry: ModelEntry, stamps: Stamps, tokenizer: PendingTokenizer, make_room: MakeRoom) -> None:
        """`stamps` are from before the tokenizer or the engine began to read."""
        for num_loads in count(1):
            model = await self._start_engine(entry, tokenizer, make_room)
            changed = {name for name, *_ in set(stamps).symmetric_difference(file_stamps(entry.source))}
            if not changed:
                break
            await self._stop_engine()  # it might be half of one model and half of the next
            if num_loads == MAX_LOADS:
                raise CheckpointError(
                    f"{min(changed)} in {entry.source} changed during each of {MAX_LOADS} tries to load the model. "
                    "Let its writer finish, or serve a copy of the folder."
                )
            log.info("The files of %s changed while it loaded. Loading it again.", entry.name)
            stamps, tokenizer = read_files(entry)
        self.entry, self.model, self.stamps = entry, model, stamps
        self.state, self.failure, self.last_used_s = "ready", None, time.monotonic()

    async def unload(self) -> None:
        """Once its requests have finished. No more start meanwhile."""
        self._is_leaving = True
        try:
            await self._is_idle.wait()
            await self._stop_engine()
        finally:
            self._is_leaving = False

    def close(self) -> None:
        self.state = "stopping"
        if engine := self.engine:
            engine.stop(STOPPING)
            engine.wait_for_exit()
            engine.kill(STOPPING)

    async def _start_engine(self, entry: ModelEntry, tokenizer: PendingTokenizer, make_room: MakeRoom) -> ServedModel:
        # Where the engine fails first, it names the same fault, and nobody awaits the tokenizer.
        tokenizer.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self.engine and self.engine.failure:
            await self._stop_engine()
        if self.state == "stopping":
            raise UnavailableError(STOPPING)
        self.state = "restarting" if self.failure else "loading"
        try:
            self.engine = engine = self.engine or EngineProcess(entry.source, entry.options)
            ready = await engine.wait_until_ready(make_room, self._timeout_s, self._notice_crash)
            model = await asyncio.to_thread(ServedModel, entry, ready, await tokenizer)
            if engine.failure:
                raise UnavailableError(engine.failure)
        except BaseException:
            await self._stop_engine()
            raise
        return model

    async def _stop_engine(self) -> None:
        self._keep_counters()
        engine, self.engine = self.engine, None
        if self.state != "stopping":
            self.state = "restarting" if self.failure else "unloaded"
        if engine:
            engine.stop(UNLOADED)
            try:
                await asyncio.to_thread(engine.wait_for_exit)
            finally:
                engine.kill(UNLOADED)

    def _keep_counters(self) -> None:
        if self.engine and self.state == "ready":
            self._last_stats = self.engine.stats
            self._past_counters.update({name: self.engine.stats[name] for name in COUNTERS})

    def _notice_crash(self) -> None:
        if self.state == "ready":
            self._keep_counters()
            self.state = "unloaded"
            self.num_restarts += 1
            self._on_crash(self)


def read_files(entry: ModelEntry) -> tuple[Stamps, PendingTokenizer]:
    """Anew for every engine, which reads the folder as it is now."""
    return file_stamps(entry.source), asyncio.ensure_future(asyncio.to_thread(tokenizer_of, entry))
