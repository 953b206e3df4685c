"""Sizes, counts and progress, as people read them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tqdm import tqdm

LOG_INTERVAL_S = 5
MAX_NAMES = 40


class LoadProgress(NamedTuple):
    activity: str
    fraction: float | None = None  # None where nobody knows how long it takes


_on_load_progress = ContextVar[Callable[[LoadProgress], object]]("on_load_progress", default=lambda _: None)


@contextmanager
def watching_load(on_progress: Callable[[LoadProgress], object]) -> Iterator[None]:
    """For one who cannot see the terminal's bars. As with logging, the code in between need not pass it on."""
    token = _on_load_progress.set(on_progress)
    try:
        yield
    finally:
        _on_load_progress.reset(token)


def load_reporter(activity: str, total: float) -> Callable[[float], None]:
    """It takes how much is done, from any thread, and tells whoever is `watching_load` of each further percent."""
    on_progress, told = _on_load_progress.get(), -1

    def report(done: float) -> None:
        nonlocal told
        if (percent := min(int(100 * done / max(total, 1)), 100)) > told:
            told = percent
            on_progress(LoadProgress(activity, percent / 100))

    report(0)
    return report


def format_bytes(num_bytes: float) -> str:
    """Such as 512 bytes, 1.5 GB or 269 MB."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= size:
            decimals = 1 if num_bytes < 100 * size else 0
            return f"{num_bytes / size:.{decimals}f} {unit}"
    return f"{num_bytes:.0f} bytes"


def format_count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def format_names(names: Sequence[str]) -> str:
    more = f", and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(map(printable, names[:MAX_NAMES])) + more


def printable(text: str) -> str:
    """With escapes for what would disturb a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def progress_bar(total: float, unit: str, **options: Any) -> "tqdm":
    """On stderr. Where that is a log, it is redrawn only every few seconds. `options` are tqdm's."""
    from tqdm import tqdm

    interval_s = 0.1 if sys.stderr.isatty() else LOG_INTERVAL_S
    return tqdm(total=total, unit=unit, unit_scale=unit == "B", mininterval=interval_s, **options)
