"""Which settings take effect, where flags, variables and tables of the config file say different things."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby
from typing import Any

from nybble.app.cli.settings import Layer, Setting
from nybble.engine.options import EngineOptions, flag
from nybble.errors import OptionError

ENGINE_OPTIONS = {each.name for each in fields(EngineOptions)}


@dataclass
class Choice:
    taken: list[Setting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on those that have no effect, though nothing stronger sets them

    def describe(self) -> str:
        """Names only, for a value may be a key."""
        sources = groupby(self.taken, lambda each: each.file or "the environment")
        listed = [f"From {source}: {', '.join(each.name for each in group)}." for source, group in sources]
        return " ".join([*listed, *self.notes])

    def explain(self, error: OptionError) -> OptionError:
        """An error names flags, which the user may never have typed."""
        named = re.findall(r"--[a-z][\w-]*", str(error))
        origins = [
            f"{name} comes from {each.origin}." for each in self.taken for name in each.parameter.opts if name in named
        ]
        return OptionError(" ".join([str(error), *origins]))


def choose(flags: Mapping[str, Any], layers: Sequence[Layer], typed: Callable[[Setting], Any]) -> Choice:
    """`flags` are the values on the command line, by parameter. `layers` are the strongest first."""
    choice, stronger = Choice(), dict(flags)
    for layer in layers:
        values = {}
        for setting in layer.settings:
            if (name := setting.parameter.name) in stronger:
                continue
            if rival := _rival(name, value := typed(setting), stronger):
                choice.notes.append(f"{setting.name} gives way to {flag(rival)}.")
            else:
                values[name] = value
                choice.taken.append(setting)
        stronger |= values  # only now, so that a conflict within a layer stays an error
    if unused := [name for layer in layers for name in layer.unused]:
        choice.notes.append(f"Only other commands use {', '.join(unused)}.")
    return choice


def _rival(name: str, value: Any, stronger: Mapping[str, Any]) -> str | None:
    """A stronger option such that the engine takes each of the two alone, but not both."""

    def is_valid(options: dict[str, Any]) -> bool:
        try:
            return options.keys() <= ENGINE_OPTIONS and bool(EngineOptions(**options))
        except OptionError:
            return False

    for other, theirs in stronger.items():
        if is_valid({name: value}) and is_valid({other: theirs}) and not is_valid({name: value, other: theirs}):
            return other
    return None
