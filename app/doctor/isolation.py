"""Runs checks in a child process. They share it while it lives, because importing torch takes seconds."""

import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

from nybble.app.doctor.check import Finding, Setup, Status, sentence
from nybble.app.imports import quick_imports

STARTING_S = 60


@dataclass(frozen=True)
class Probe:
    examine: Callable[[Setup], Finding]
    # What it means, and what helps, if `examine` raises, crashes or hangs.
    status: Status
    fix: str
    timeout_s: float = 120


class Isolation:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._child: BaseProcess | None = None

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        self._output = Path(self._folder.name, "output")
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._folder.cleanup()

    def run(self, probe: Probe) -> Finding:
        try:
            if self._child is None:
                self._start()
            self._pipe.send((probe, self.setup))
            if self._pipe.poll(probe.timeout_s):
                return self._pipe.recv()
            self._stop()
            problem = f"No answer within {probe.timeout_s:g} s."
        except (EOFError, OSError):
            problem = self._cause_of_death()
        return Finding(probe.status, problem, probe.fix)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._output.write_bytes(b"")
        self._child = context.Process(target=_serve, args=(theirs, self._output), daemon=True)
        self._child.start()
        theirs.close()
        if self._pipe.poll(STARTING_S):  # a slow start must not count against the first probe
            self._pipe.recv()

    def _stop(self, patience_s: float = 0) -> int:
        child, self._child = self._child, None
        if child is None or child.pid is None:
            return 0
        child.join(patience_s)
        child.kill()
        child.join(5)  # a process that hangs in a driver may outlive even that
        self._pipe.close()
        return child.exitcode or 0

    def _cause_of_death(self) -> str:
        code = self._stop(patience_s=5)
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        last_words = self._output.read_text(errors="replace").strip().splitlines()[-1:]
        return " ".join([f"It ended its process with {how}.", *map(sentence, last_words)])


def _serve(pipe: Connection, output: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    with output.open("ab") as file:  # what libraries print must not get into the report
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    warnings.simplefilter("ignore")
    pipe.send(None)
    while True:
        probe, setup = pipe.recv()
        os.truncate(output, 0)
        try:
            with quick_imports():
                finding = probe.examine(setup)
        except Exception as error:
            finding = Finding(probe.status, sentence(f"{type(error).__name__}: {error}"), probe.fix)
        pipe.send(finding)
