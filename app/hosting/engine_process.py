"""The server's handle on one engine process, from its start to its end."""

import asyncio
import subprocess
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import psutil

from nybble.app.hosting.requests import EngineRequest
from nybble.app.hosting.worker import AbortRequest, AddRequest, Finish, OtherModels, Ready, ShowBlocks
from nybble.child_process import Child
from nybble.display import LoadProgress
from nybble.engine.limits import Limits
from nybble.engine.neighbours import Neighbour
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import Update
from nybble.errors import CrashError, EngineError, NybbleError

TICK_S = 0.25
GPU_TIMEOUT_S, CPU_TIMEOUT_S = 60, 600  # for a step. With a large model on a slow CPU, a healthy one can take minutes
FINISH_TIMEOUT_S = 10  # for writing what is left of the prefix cache on disk
MAX_UNREAD = 100_000  # updates, of all requests together
STEPS_AHEAD = 2  # of one caller's prompts: the step that runs, and the next
TOO_SLOW = "The answer was read far more slowly than it was written, so the request was ended."

# If it is told to, it first unloads one of the other models.
MakeRoom = Callable[[bool], Awaitable[OtherModels]]


class UnavailableError(EngineError):
    """The server has no working engine just now. The same request may succeed later."""


class Inbox:
    """One caller's requests, and the updates that it has not yet read.

    The engine serves requests in the order of their arrival. So a caller with many sends only enough to keep it busy,
    and the next caller's request does not wait behind them all.
    """

    def __init__(self, requests: Sequence[EngineRequest], limits: Limits) -> None:
        self.unsent = deque(enumerate(requests))
        self.unfinished: dict[int, int] = {}  # each request's index, by its request id
        self.uncomputed: dict[int, int] = {}  # the tokens of each prompt that has had no update yet
        self.unread: list[tuple[int, Update]] = []
        self.error: NybbleError | None = None
        self.has_news = asyncio.Event()
        self._max_requests = max((limits.max_num_seqs - 1) // requests[0].params.width, 1)
        self._max_tokens = STEPS_AHEAD * limits.max_num_batched_tokens

    def next_commands(self, request_ids: Iterator[int]) -> Iterator[AddRequest]:
        num_tokens = sum(self.uncomputed.values())
        while self.unsent and len(self.unfinished) < self._max_requests and num_tokens < self._max_tokens:
            index, request = self.unsent.popleft()
            request_id = next(request_ids)
            self.unfinished[request_id] = index
            params = request.params
            if params.width == params.n and not params.use_beam_search:  # the others tell only their end
                self.uncomputed[request_id] = len(request.prompt)
                num_tokens += len(request.prompt)
            yield AddRequest(request_id, request)


class EngineProcess:
    def __init__(self, model: str, options: EngineOptions) -> None:
        """Starts loading, and needs no event loop yet."""
        try:
            self._child = Child("The engine process", "nybble.app.hosting.worker:main", model, options)
        except EngineError as error:  # out of memory, processes or files, as a machine may be when an engine has died
            raise UnavailableError(str(error)) from None
        self._has_disk_cache = options.has_disk_cache
        self.stats: dict[str, Any] = {}
        self.progress = LoadProgress("Starting the engine")
        self.failure: str | None = None
        self._request_ids = count()
        self._inboxes: dict[int, Inbox] = {}  # by request id
        self._tasks: list[asyncio.Task[None]] = []
        self._blocks = b""
        self._silent_s = 0.0

    async def wait_until_ready(
        self, make_room: MakeRoom, timeout_s: float | None, on_failure: Callable[[], object]
    ) -> Ready:
        """`timeout_s` is for each step after that, not for loading."""
        await self._child.connect()
        try:
            self._child.send(await make_room(False))
            while not isinstance(ready := await self._child.receive_async(), Ready):
                if isinstance(ready, LoadProgress):
                    self.note_progress(ready)
                else:
                    self._child.send(await make_room(True))
        except (CrashError, EOFError) as error:
            raise UnavailableError(self.failure or str(error)) from None
        self.stats = ready.stats
        self._ready = ready
        self._on_failure = on_failure
        is_all_on_gpu = ready.stats["backend"] == "triton" and not ready.stats["offloaded_bytes"]
        timeout_s = timeout_s or (GPU_TIMEOUT_S if is_all_on_gpu else CPU_TIMEOUT_S)
        self._tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._watch(timeout_s))]
        return ready

    def note_progress(self, progress: LoadProgress) -> None:
        self.progress = progress

    def as_neighbour(self) -> Neighbour:
        planned_bytes, untouched_bytes = self._ready.planned_bytes, 0
        if self._ready.is_on_cpu:
            with suppress(psutil.NoSuchProcess):
                untouched_bytes = max(planned_bytes - psutil.Process(self._child.process.pid).memory_info().rss, 0)
        return Neighbour(planned_bytes, untouched_bytes, self._ready.info.generates)

    def kill(self, reason: str) -> None:
        """Its open requests end with `reason`."""
        self._child.kill()
        self._abandon(reason)

    def stop(self, reason: str) -> None:
        """As `kill`, but a working engine first writes its prefix cache to disk. Then `wait_for_exit`, and `kill`."""
        if self._has_disk_cache and self._tasks and not self.failure:
            self._abandon(reason)
            self._child.send(Finish())
        else:
            self.kill(reason)

    def wait_for_exit(self) -> None:
        """Only then is its memory free."""
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(FINISH_TIMEOUT_S)
        self._child.process.kill()
        self._child.process.wait()

    async def generate(self, requests: Sequence[EngineRequest]) -> AsyncGenerator[list[tuple[int, Update]], None]:
        """The updates since the last turn, each with its request's index. Closing the generator aborts the requests."""
        if self.failure:
            raise UnavailableError(self.failure)
        inbox = Inbox(requests, self._ready.info.limits)
        try:
            self._top_up(inbox)
            while inbox.unfinished or inbox.has_news.is_set():
                await inbox.has_news.wait()
                inbox.has_news.clear()
                unread, inbox.unread = inbox.unread, []
                error = inbox.error
                if unread:
                    yield unread
                if error:
                    raise error
        finally:
            self._end(inbox, None)

    def block_states(self) -> bytes:
        """`Engine.block_states` as of the call before this one: a step is never waited for."""
        self._child.send(ShowBlocks())
        return self._blocks

    def _abandon(self, reason: str) -> None:
        self.failure = self.failure or reason
        for inbox in set(self._inboxes.values()):
            self._end(inbox, UnavailableError(self.failure))
        for task in self._tasks:
            task.cancel()

    def _top_up(self, inbox: Inbox) -> None:
        for command in inbox.next_commands(self._request_ids):
            self._inboxes[command.request_id] = inbox
            self._child.send(command)

    def _end(self, inbox: Inbox, error: NybbleError | None) -> None:
        for request_id in inbox.unfinished:
            self._child.send(AbortRequest(request_id))
            del self._inboxes[request_id]
        inbox.unfinished.clear()
        inbox.unsent.clear()
        inbox.error = error
        inbox.has_news.set()

    async def _receive(self) -> None:
        try:
            while True:
                report = await self._child.receive_async()
                self.stats = report.stats
                self._blocks = report.blocks or self._blocks
                self._silent_s = 0.0
                for update in report.updates:
                    if inbox := self._inboxes.get(update.request_id):
                        self._deliver(inbox, update)
        except (NybbleError, EOFError) as error:
            self._fail(str(error))

    def _deliver(self, inbox: Inbox, update: Update) -> None:
        if update.error:
            self._end(inbox, update.error)
            return
        inbox.unread.append((inbox.unfinished[update.request_id], update))
        inbox.has_news.set()
        is_computed = inbox.uncomputed.pop(update.request_id, None) is not None
        if update.is_last:
            del inbox.unfinished[update.request_id], self._inboxes[update.request_id]
        if inbox.unsent and (is_computed or update.is_last):
            self._top_up(inbox)

    async def _watch(self, timeout_s: float) -> None:
        # Ticks are counted, since a clock would blame the engine for a pause of this process, or of both.
        while self._silent_s <= timeout_s:
            await asyncio.sleep(TICK_S)
            self._silent_s += TICK_S
            inboxes = set(self._inboxes.values())
            if sum(len(inbox.unread) for inbox in inboxes) > MAX_UNREAD:
                slowest = max(inboxes, key=lambda inbox: len(inbox.unread))
                slowest.unread = []
                self._end(slowest, EngineError(TOO_SLOW))
        self._fail(f"The engine finished no step in {timeout_s:g} s (--engine-timeout), so it was stopped.")

    def _fail(self, reason: str) -> None:
        self.kill(reason)
        self._on_failure()
