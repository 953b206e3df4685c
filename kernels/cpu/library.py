"""Finds and loads the shared library, and picks its instruction set."""

import ctypes
import os
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from nybble.errors import OptionError

INTERFACE_VERSION = 13  # as in csrc/calls.h
ISAS = {"portable": "portable C", "neon": "NEON", "avx2": "AVX2", "avx512": "AVX-512 VNNI"}  # slowest first
ISA_VARIABLE = "NYBBLE_CPU_ISA"
LIBRARY_VARIABLE = "NYBBLE_CPU_LIBRARY"
REINSTALL = "reinstall nybble (in a checkout: pip install -e .)"


def open_library(path: Path) -> ctypes.CDLL:
    if not path.exists():
        raise OptionError(
            f"The cpu back end's library was not built: there is no {path}. "
            f"Install a C compiler (gcc or clang), then {REINSTALL}."
        )
    try:
        library = ctypes.CDLL(str(path))
        version = library.nybble_interface_version()
    except (OSError, AttributeError) as error:
        raise OptionError(
            f"The cpu back end's library cannot be loaded ({error}). To rebuild it, {REINSTALL}."
        ) from None
    if version != INTERFACE_VERSION:
        raise OptionError(
            f"{path} was built from other sources: it has interface {version}, and this code needs "
            f"{INTERFACE_VERSION}. To rebuild it, {REINSTALL}."
        )
    library.nybble_find_isa.restype = library.nybble_new_pool.restype = ctypes.c_void_p
    library.nybble_free_pool.restype = None
    return library


@cache
def load_library() -> ctypes.CDLL:
    if override := os.environ.get(LIBRARY_VARIABLE):
        return open_library(Path(override).absolute())
    # setuptools names it like an extension module, though Python never imports it.
    paths = [Path(__file__).with_name(f"_native{suffix}") for suffix in EXTENSION_SUFFIXES]
    return open_library(next((path for path in paths if path.exists()), paths[-1]))


def library_problem() -> str | None:
    try:
        load_library()
    except OptionError as error:
        return str(error)
    return None


def is_built() -> bool:
    return library_problem() is None


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, slowest first."""
    return tuple(name for name in ISAS if load_library().nybble_find_isa(name.encode()))


def choose_isa(requested: str | None) -> str:
    """The one requested, else the one that the environment names, else the fastest."""
    supported = supported_isas()
    name = requested or os.environ.get(ISA_VARIABLE) or supported[-1]
    if name not in supported:
        source = "The instruction set" if requested else ISA_VARIABLE
        raise OptionError(f"{source} is {name!r}, but this CPU runs only: {', '.join(supported)}.")
    return name
