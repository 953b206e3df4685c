"""Runs some modules of a package straight from its wheel. All its other modules, which need a GPU, are stand-ins."""

import importlib
import os
import sys
import zipfile
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest


class StandInType(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(f"{cls.__name__}.{name}")

    def __getitem__(cls, key):
        return cls


class StandIn(metaclass=StandInType):
    """A class, or a function that answers no. It remembers its arguments."""

    def __init__(self, *args, **keywords):
        self.args = args
        vars(self).update(keywords)

    def __bool__(self):
        return False

    def __call__(self, decorated):
        return decorated

    def __getattr__(self, name):
        return getattr(type(self), name)


@cache
def stand_in(name):
    """The same from whichever module it is imported."""
    return StandInType(name, (StandIn,), {})


class Finder:
    def __init__(self, wheel, package, real, replaced):
        self.wheel, self.package, self.real, self.replaced = wheel, package, real, replaced

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == self.package else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if module.__name__ not in self.real:
            module.__getattr__ = lambda name: self.attribute(module.__name__, name)
            return
        file_name = f"{module.__name__.replace('.', '/')}.py"
        module.__package__ = module.__name__.rpartition(".")[0]
        exec(compile(self.wheel.read(file_name), file_name, "exec", dont_inherit=True), vars(module))

    def attribute(self, module_name, name):
        """A package also passes on what its real modules define."""
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self.replaced:
            return self.replaced[name]
        children = [sys.modules.get(real) for real in self.real if real.rpartition(".")[0] == module_name]
        return next((vars(child)[name] for child in children if child and name in vars(child)), stand_in(name))


@contextmanager
def from_wheel(package, real, replaced):
    """Gives the `real` modules' names as one dictionary. `replaced` has what the other modules define, by name."""
    folder = os.environ.get("ENGINE_WHEELS")
    path = next(Path(folder).glob(f"{package}-*.whl"), None) if folder else None
    if path is None:
        pytest.skip(f"`make oracles` downloads the wheel of {package}")
    with zipfile.ZipFile(path) as wheel:
        sys.meta_path.insert(0, finder := Finder(wheel, package, real, replaced))
        try:
            yield {name: value for module in real for name, value in vars(importlib.import_module(module)).items()}
        finally:
            sys.meta_path.remove(finder)
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
