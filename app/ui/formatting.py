"""Times, progress, precisions and divergences as people read them."""

from nybble.app.hosting.library import QUANTIZATIONS
from nybble.display import LoadProgress

# The largest KL divergence, in nats per token, that still deserves each phrase.
CLOSENESS = ((0.01, "practically the same"), (0.1, "close"), (0.3, "noticeably different"))
FORMATS = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "gguf": "GGUF"}


def format_duration(seconds: float) -> str:
    if seconds < 0.01:
        return f"{1000 * seconds:.1f} ms"
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def time_left(seconds: float | None) -> str:
    """To end a sentence with."""
    return f", about {format_duration(seconds)} left" if seconds and seconds >= 1 else ""


def format_name(format: str) -> str:
    name = format.partition(" (")[0]
    return FORMATS.get(name, name)


def format_precision(weights: str, bits: float) -> str:
    """Such as 4-bit GPTQ. `weights` is a checkpoint's format, or a value of --quantization."""
    if weights in QUANTIZATIONS:
        return QUANTIZATIONS[weights]
    return f"{round(bits, 1):g}-bit {'' if weights == 'plain' else format_name(weights)}".strip()


def format_progress(progress: LoadProgress) -> str:
    return f"{progress.activity}…" if progress.fraction is None else f"{progress.activity}: {progress.fraction:.0%}"


def closeness(kl: float) -> str:
    return next((phrase for max_kl, phrase in CLOSENESS if kl <= max_kl), "very different")
