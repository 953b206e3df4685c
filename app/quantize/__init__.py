"""The parts of `nybble quantize` and `nybble eval` that need the engine."""

import os
from typing import Any

from nybble.engine.machine import usable_cores
from nybble.engine.options import flag, from_keywords, parse_size
from nybble.quant.pipeline.format_choice import ANY, choose_defaults
from nybble.quant.pipeline.options import QuantizeOptions
from nybble.quant.pipeline.progress import OnProgress
from nybble.quant.pipeline.report import QuantizationReport


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    on_progress: OnProgress = lambda progress: None,
    **options: Any,
) -> QuantizationReport:
    """Write a quantized copy of `model` to the new or empty folder `out`, or to a .gguf file, and return the report.

    The options are those of `nybble quantize`, such as method="gptq", bits=4, sym=True or target_size="4.5GB".
    `--for` is for_engine.
    An exception from `on_progress` stops the run as Ctrl-C does. The same call then continues it.
    """
    checked = checked_options(model, out, **options)
    # These import torch, which takes seconds: a mistyped option is refused first.
    from nybble.app.quantize.self_written import generate_text
    from nybble.kernels.threads import torch_threads
    from nybble.quant.pipeline.quantizer import Quantizer

    with torch_threads(checked.threads or usable_cores()):
        return Quantizer(checked, generate_text, on_progress).run()


def checked_options(model: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> QuantizeOptions:
    """Raises OptionError for what is impossible with any model. It opens nothing, and does not import torch."""
    if "for" in options:  # from a dictionary of the command's options
        options["for_engine"] = options.pop("for")
    keywords = {name: _normalized(name, value) for name, value in {"model": model, "out": out, **options}.items()}
    checked = from_keywords(QuantizeOptions, keywords)
    choose_defaults(checked, ANY)
    return checked


def _normalized(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name in ("target_size", "max_shard_size") and isinstance(value, str | float):
        return parse_size(str(value), flag(name))
    if name == "gguf_type" and isinstance(value, str):
        return value.upper()
    return value.lower() if name in ("method", "format", "for_engine") and isinstance(value, str) else value
