"""Numbers as people read them."""

# The most KL divergence, in nats per token, that still deserves each phrase.
CLOSENESS = ((0.01, "practically the same"), (0.1, "close"), (0.3, "noticeably different"))


def size(num_bytes: float) -> str:
    unit, scale = next((each for each in (("GB", 1e9), ("MB", 1e6)) if num_bytes >= each[1]), ("kB", 1e3))
    return f"{num_bytes / scale:.{int(num_bytes < 100 * scale)}f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
    if seconds < 90:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def time_left(seconds: float | None) -> str:
    """To end a sentence with."""
    return f", about {duration(seconds)} left" if seconds and seconds >= 1 else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def closeness(kl: float) -> str:
    return next((phrase for most, phrase in CLOSENESS if kl <= most), "very different")
