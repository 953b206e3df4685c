"""The engine's own process. It takes commands from a pipe and sends back each step's updates."""

import os
import queue
import signal
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from nybble.app.console import set_up_console
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import Update
from nybble.engine.sampling_params import SamplingParams
from nybble.errors import NybbleError, RequestError

if TYPE_CHECKING:
    from nybble.engine.engine import Engine


@dataclass(frozen=True)
class Add:
    request_id: int
    prompt: list[int]
    params: SamplingParams
    cache_salt: str | None


@dataclass(frozen=True)
class Abort:
    request_id: int


@dataclass(frozen=True)
class Report:
    updates: list[Update]
    stats: dict[str, Any]


def run_worker(pipe: Connection, model: str, options: EngineOptions) -> None:
    """Sends an EngineInfo or the error that stopped loading, and from then on Reports."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides
    set_up_console()
    commands: queue.SimpleQueue[Add | Abort] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(pipe, commands), daemon=True).start()
    from nybble.engine.engine import Engine

    try:
        engine = Engine(model, options)
        engine.warm_up()
    except NybbleError as error:
        pipe.send(error)
        return
    pipe.send(engine.info)
    updates: list[Update] = []
    while True:
        pipe.send(Report(updates, engine.stats()))
        updates = [] if engine.has_work else _obey(engine, commands.get())
        while not commands.empty():
            updates += _obey(engine, commands.get())
        if engine.has_work:
            updates += engine.step()


def _obey(engine: "Engine", command: Add | Abort) -> list[Update]:
    if isinstance(command, Abort):
        engine.scheduler.abort(command.request_id)
        return []
    try:
        engine.scheduler.add(engine.new_request(command.request_id, command.prompt, command.params, command.cache_salt))
    except RequestError as error:
        return [Update(command.request_id, 0, (), "", is_last=True, error=str(error))]
    return []


def _receive(pipe: Connection, commands: "queue.SimpleQueue[Add | Abort]") -> None:
    try:
        while True:
            commands.put(pipe.recv())
    finally:  # the parent is gone, however it went, and loading or a step must not keep this process alive
        os._exit(0)
