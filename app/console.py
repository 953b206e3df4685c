"""How notes and warnings reach the terminal, in every process."""

import logging
import os
import sys
import warnings


def set_up_console() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    log = logging.getLogger("nybble")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {message}\n"
