"""Imports the large libraries in less time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """They make a million objects that stay for good. The collector would walk through those again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
