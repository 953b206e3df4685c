"""Progress in a terminal."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bar

from nybble.quant.pipeline.progress import OnProgress, Progress

LOG_INTERVAL_S = 10


@contextmanager
def show_progress() -> Iterator[OnProgress]:
    """A bar on a terminal. In a log, a line for each new activity."""
    if not sys.stderr.isatty():
        yield _Lines()
        return
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    with (
        Bar(*columns, TextColumn("{task.fields[left]}"), console=Console(stderr=True), transient=True) as bar,
        _logs_above(),
    ):
        task = bar.add_task("Checking the model", total=1, left="")
        yield lambda now: bar.update(task, description=now.activity, completed=now.fraction, left=_time_left(now))


class _Lines:
    def __init__(self) -> None:
        self._activity, self._due = "", 0.0

    def __call__(self, now: Progress) -> None:
        if now.activity != self._activity or time.monotonic() >= self._due:
            self._activity, self._due = now.activity, time.monotonic() + LOG_INTERVAL_S
            print(f"{now.activity}: {now.fraction:.0%} {_time_left(now)}".rstrip(), file=sys.stderr, flush=True)


@contextmanager
def _logs_above() -> Iterator[None]:
    """While the bar shows, sys.stderr is a stream that prints above it."""
    handlers = [each for each in logging.getLogger("nybble").handlers if type(each) is logging.StreamHandler]
    streams = [handler.setStream(sys.stderr) for handler in handlers]
    try:
        yield
    finally:
        for handler, stream in zip(handlers, streams, strict=True):
            handler.setStream(stream or sys.stderr)


def _time_left(now: Progress) -> str:
    return "" if now.seconds_left is None else f"({timedelta(seconds=round(now.seconds_left))} left)"
