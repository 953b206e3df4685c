"""The engine's own process. It takes commands from its parent and sends back each step's updates."""

from __future__ import annotations

import os
import queue
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from nybble.app.console import set_up_console
from nybble.app.hosting.requests import EngineRequest, share_settings, submit
from nybble.app.imports import import_transformers_for_one_device, quick_imports
from nybble.child_process import Channel
from nybble.display import LoadProgress, watching_load
from nybble.engine.grammar import GrammarMatcher
from nybble.engine.limits import EngineInfo
from nybble.engine.neighbours import PROCESS_BYTES, Neighbour, NoRoomError
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import Update
from nybble.errors import NybbleError, RequestError

if TYPE_CHECKING:
    from nybble.engine.engine import Engine
    from nybble.engine.pooling.engine import PoolingEngine

HEARTBEAT_S = 1.0
NUM_COMPILERS = 8  # so that a quick grammar need not wait for a few slow ones
STACK_BYTES = 64 * 2**20  # llguidance recurses, and a grammar that passed its trial has had the main thread's 8 MiB


class AddRequest(NamedTuple):
    request_id: int
    request: EngineRequest


class AbortRequest(NamedTuple):
    request_id: int


class ShowBlocks:
    """Asks for `WorkerReport.blocks`."""


class Finish:
    """Follows the abort of every request. The process ends once the prefix cache on disk is written."""


class Ready(NamedTuple):
    info: EngineInfo
    stats: dict[str, Any]
    control_tokens: dict[str, int]
    families: frozenset[str] = frozenset()  # each `model_type` and GGUF architecture that it runs
    planned_bytes: int = 0  # the most that it will take of its device's memory
    is_on_cpu: bool = True


class OtherModels(NamedTuple):
    """The server's. An engine plans its memory beside them."""

    loaded: list[Neighbour]
    expected: list[tuple[str, EngineOptions]]


class NeedsRoom:
    """Asks the parent to unload a model, and to send `OtherModels` again."""


class WorkerReport(NamedTuple):
    """Follows each step. An idle engine sends one as its heartbeat."""

    updates: list[Update]
    stats: dict[str, Any]
    blocks: bytes | None = None


class PendingGrammar(NamedTuple):
    """A grammar that is being compiled, and the requests that wait for it."""

    matcher: Future[GrammarMatcher]
    requests: dict[int, EngineRequest]


class GrammarDone(NamedTuple):
    grammar: str
    matcher: Future[GrammarMatcher]


class Worker:
    def __init__(self, engine: Engine | PoolingEngine, parent: Channel, commands: queue.SimpleQueue[Any]) -> None:
        self._engine, self._parent, self._commands = engine, parent, commands
        self._generator = cast("Engine", engine)  # for the requests that sample, which no pooling engine is sent
        self._compiler = ThreadPoolExecutor(NUM_COMPILERS)
        self._compiling: dict[str, PendingGrammar] = {}
        self._updates: list[Update] = []
        self._blocks: bytes | None = None
        self._last_beat_s = 0.0
        if engine.info.vision:
            self._generator.report_progress_to(self._beat)

    def run(self) -> None:
        engine, commands = self._engine, self._commands
        while True:
            if not engine.has_work:
                with suppress(queue.Empty):
                    self._obey(commands.get(timeout=HEARTBEAT_S))
            while not commands.empty():
                self._obey(commands.get())
            if engine.has_work:
                self._updates += engine.step()
            self._parent.send(WorkerReport(self._updates, engine.stats(), self._blocks))
            self._updates, self._blocks = [], None

    def _beat(self) -> None:
        """Within a long step, so that the parent does not take the engine for stuck."""
        if time.monotonic() > self._last_beat_s + HEARTBEAT_S:
            self._parent.send(WorkerReport([], self._engine.stats()))
            self._last_beat_s = time.monotonic()

    def _obey(self, command: AddRequest | AbortRequest | GrammarDone | ShowBlocks | Finish) -> None:
        match command:
            case AddRequest(request_id, request):
                with self._reporting(request_id):
                    self._add(request_id, request)
            case GrammarDone(grammar, matcher) if not matcher.cancelled():
                for request_id, request in self._compiling.pop(grammar).requests.items():
                    with self._reporting(request_id):
                        submit(self._generator, request_id, request, matcher.result().copy())
            case AbortRequest(request_id):
                self._abort(request_id)
            case ShowBlocks():
                self._blocks = self._engine.block_states()
            case Finish():
                while self._engine.has_work:
                    self._engine.step()
                os._exit(0)  # taking torch down in good order would cost a second

    def _add(self, request_id: int, request: EngineRequest) -> None:
        if request.pooling:
            cast("PoolingEngine", self._engine).add_request(request_id, request.prompt, request.pooling)
            return
        grammar = request.grammar
        matcher = None if grammar is None else self._generator.grammars.cached(grammar)
        if grammar is None or matcher:
            submit(self._generator, request_id, request, matcher)
            return
        if grammar not in self._compiling:
            future = self._compiler.submit(self._generator.grammars.compile, grammar)
            future.add_done_callback(lambda done: self._commands.put(GrammarDone(grammar, done)))
            self._compiling[grammar] = PendingGrammar(future, {})
        self._compiling[grammar].requests[request_id] = request

    def _abort(self, request_id: int) -> None:
        for grammar, (matcher, requests) in self._compiling.items():
            if requests.pop(request_id, None):
                if not requests and matcher.cancel():
                    del self._compiling[grammar]
                return
        self._engine.abort(request_id)

    @contextmanager
    def _reporting(self, request_id: int) -> Iterator[None]:
        try:
            yield
        except NybbleError as error:
            self._updates.append(Update(request_id, 0, (), "", is_last=True, error=error))


def main(parent: Channel, model: str, options: EngineOptions) -> None:
    """Receives OtherModels. Sends LoadProgress, then Ready, and from then on a WorkerReport after each step."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it may reach the whole group, and the parent decides
    set_up_console()
    threading.stack_size(STACK_BYTES)
    with quick_imports():
        from nybble.engine.engine import Engine
        from nybble.engine.pooling.engine import start_engine
        from nybble.engine.pooling.startup import expected_neighbour
        from nybble.models.encoders import ENCODER_NAMES
        from nybble.models.families import NATIVE_NAMES
        from nybble.models.wrapped.gguf import WRAPPED_ARCHITECTURES

        import_transformers_for_one_device()
    while True:
        loaded, expected = parent.receive()
        try:
            neighbours = [*loaded, *filter(None, starmap(expected_neighbour, expected))]
            with watching_load(parent.send):
                engine = start_engine(model, options, neighbours=neighbours)
            break
        except NoRoomError:
            parent.send(NeedsRoom())
    parent.send(LoadProgress("Warming up"))
    engine.warm_up()
    control_tokens = {}
    if isinstance(engine, Engine):
        with suppress(RequestError):  # a request that needs a grammar gets the reason
            control_tokens = engine.grammars.control_tokens  # now, or building this would hold up the streams
    is_on_cpu = engine.backend.device.type == "cpu"
    planned_bytes = PROCESS_BYTES + engine.memory.device_bytes + (engine.memory.swap_bytes if is_on_cpu else 0)
    families = NATIVE_NAMES.union(ENCODER_NAMES, WRAPPED_ARCHITECTURES)
    parent.send(Ready(engine.info, engine.stats(), control_tokens, families, planned_bytes, is_on_cpu))
    commands = queue.SimpleQueue[Any]()
    threading.Thread(target=_receive, args=(parent, commands), daemon=True).start()
    Worker(engine, parent, commands).run()


def _receive(parent: Channel, commands: queue.SimpleQueue[Any]) -> None:
    previous = None
    try:
        while True:
            command = parent.receive()
            if isinstance(command, AddRequest):
                previous = share_settings(command.request, previous) if previous else command.request
                command = AddRequest(command.request_id, previous)
            commands.put(command)
    finally:  # an engine that hears no commands must not look alive
        os._exit(1)
