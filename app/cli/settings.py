"""The options that `NYBBLE_*` variables and the config file give. Their names are those of the commands' flags."""

import difflib
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from nybble.app.cli.config_file import CONFIG_VARIABLE
from nybble.errors import OptionError
from nybble.kernels.cpu.library import ISA_VARIABLE, LIBRARY_VARIABLE

PREFIX = "NYBBLE_"
OTHER_VARIABLES = (CONFIG_VARIABLE, ISA_VARIABLE, LIBRARY_VARIABLE)
SECRET_KEY = "api_key"
SIZE_ENDINGS = ("_size", "_memory")  # such an option takes bytes, or text with a unit
KUBERNETES = "Kubernetes sets that for a service called nybble. Give --port, or set enableServiceLinks: false"
TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

Parameter = Any  # click's, or the copy of it that newer versions of typer keep private
Keys = Mapping[str, Parameter]  # a command's parameters, under each of their names
Commands = Mapping[tuple[str, ...], Keys]  # by path, such as ("bench", "latency")


@dataclass(frozen=True)
class Setting:
    parameter: Parameter
    value: bool | str | list[str]  # as the parser would give it
    name: str  # as the user spelled it
    file: Path | None = None
    has_number: bool = False  # and not text in quotes

    @property
    def origin(self) -> str:
        return f"{self.name} in {self.file}" if self.file else self.name


@dataclass(frozen=True)
class Layer:
    """What the variables say, or one table of the file."""

    settings: list[Setting]
    unused: list[str]  # the names of those that only other commands have


def key_of(name: str) -> str:
    return name.removeprefix("--").replace("-", "_").lower()


def keys_of(parameters: Collection[Parameter]) -> Keys:
    """A required argument has no key: leaving it out would shift the ones after it."""
    wanted = [each for each in parameters if each.param_type_name == "option" or not each.required]
    return {key_of(name): each for each in wanted if each.expose_value for name in (*each.opts, *each.secondary_opts)}


def variable_layer(commands: Commands, command: tuple[str, ...]) -> Layer:
    known = {PREFIX + key.upper(): key for keys in commands.values() for key in keys}
    settings, unused = [], []
    for name, text in sorted(os.environ.items()):
        if not name.upper().startswith(PREFIX) or name in OTHER_VARIABLES:
            continue
        if name not in known:
            _unknown_variable(name, [*known, *OTHER_VARIABLES])
        # An empty variable counts as unset. An empty key goes on, to be refused: it would leave a server open.
        elif (text := text.strip()) or known[name] == SECRET_KEY:
            if parameter := commands[command].get(known[name]):
                settings.append(_setting(parameter, known[name], _parse_variable(parameter, text), name))
            else:
                unused.append(name)
    return Layer(_one_each(settings), unused)


def file_layers(commands: Commands, command: tuple[str, ...], file: Path, content: dict) -> list[Layer]:
    """One for each table that applies: the command's own first, and the top of the file last."""
    tables = dict(_tables(commands, file, content, ()))
    for path, table in tables.items():  # a mistake in another command's table should not wait for that command
        _check_keys(commands, file, path, table)
    keys, layers = commands[command], []
    for path in (command[:length] for length in range(len(command), -1, -1)):
        settings, unused = [], []
        for name, value in tables.get(path, {}).items():
            if parameter := keys.get(key_of(name)):
                settings.append(_setting(parameter, key_of(name), value, ".".join([*path, name]), file))
            else:
                unused.append(".".join([*path, name]))
        layers.append(Layer(_one_each(settings), unused))
    return layers


def parse(context: Any, setting: Setting) -> Any:
    """The value that the command will get."""
    try:
        value = setting.parameter.process_value(context, setting.value)
    except typer.BadParameter as error:
        reason = KUBERNETES if str(setting.value).startswith("tcp://") else error.message.rstrip(".")
        raise OptionError(f"{setting.origin} cannot be {setting.value!r}: {reason}.") from None
    except OptionError as error:
        raise OptionError(f"{error} {setting.parameter.opts[0]} comes from {setting.origin}.") from None
    # TOML reads 1.10 and 0x1F as numbers, which would come back as other text.
    is_text = any(isinstance(each, str | Path) for each in (value if isinstance(value, list | tuple) else [value]))
    if setting.has_number and is_text and not setting.parameter.name.endswith(SIZE_ENDINGS):
        raise OptionError(f"{setting.origin} must be text in quotes.")
    return value


def _unknown_variable(name: str, known: list[str]) -> None:
    """A near miss is a typing error. Others may be a script's own, or what Kubernetes sets for a service."""
    stems = [each.removeprefix(PREFIX) for each in known]
    if guess := difflib.get_close_matches(name.upper().removeprefix(PREFIX), stems, 1, cutoff=0.75):
        raise OptionError(f"The variable {name} names no option. Did you mean {PREFIX}{guess[0]}?")
    warnings.warn(f"The variable {name} names no option of nybble, and has no effect.", stacklevel=2)


def _parse_variable(parameter: Parameter, text: str) -> bool | str | list[str]:
    if _is_switch(parameter):
        return TRUTH.get(text.lower(), text)
    return [*filter(None, map(str.strip, text.split(",")))] if _is_list(parameter) else text


def _tables(commands: Commands, file: Path, table: dict, path: tuple[str, ...]) -> Iterator[tuple[tuple, dict]]:
    yield path, {name: value for name, value in table.items() if not isinstance(value, dict)}
    for name, value in table.items():
        if isinstance(value, dict):
            inner = (*path, name)
            if not any(each[: len(inner)] == inner for each in commands):
                raise OptionError(
                    f"{file} has the table [{'.'.join(inner)}], which is no command that reads the file. Put options "
                    f"at the top, or under {', '.join('[' + '.'.join(each) + ']' for each in commands)}."
                )
            yield from _tables(commands, file, value, inner)


def _check_keys(commands: Commands, file: Path, path: tuple[str, ...], table: dict) -> None:
    known = {key for each, keys in commands.items() if each[: len(path)] == path for key in keys}
    for name in table:
        if key_of(name) not in known:
            guess = difflib.get_close_matches(key_of(name), known, 1)
            hint = f"Did you mean {guess[0]}?" if guess else f"`nybble {' '.join(path) or 'serve'} --help` lists them."
            raise OptionError(f"{'.'.join([*path, name])} in {file} names no option. {hint}")


def _setting(parameter: Parameter, key: str, value: Any, name: str, file: Path | None = None) -> Setting:
    def refused(wanted: str) -> OptionError:
        shown = "" if key == SECRET_KEY else f", not {value!r}"
        return OptionError(f"{Setting(parameter, '', name, file).origin} must be {wanted}{shown}.")

    if _is_switch(parameter):
        if not isinstance(value, bool):
            raise refused("true or false")
        return Setting(parameter, value != (key in map(key_of, parameter.secondary_opts)), name, file)  # no_ui = true
    values = value if isinstance(value, list) and _is_list(parameter) else [value]
    if not all(type(each) in (str, int, float) for each in values):
        raise refused("a list of texts or numbers" if _is_list(parameter) else "one text or number")
    # A shell would have put the home folder for the tilde.
    texts = [os.path.expanduser(each) if each.startswith("~/") else each for each in map(str, values)]  # noqa: PTH111
    has_number = not all(isinstance(each, str) for each in values)
    return Setting(parameter, texts if _is_list(parameter) else texts[0], name, file, has_number)


def _one_each(settings: list[Setting]) -> list[Setting]:
    first: dict[str, Setting] = {}
    for setting in settings:
        if (other := first.setdefault(setting.parameter.name, setting)) is not setting:
            raise OptionError(f"{other.name} and {setting.origin} set the same option. Keep one of them.")
    return settings


def _is_switch(parameter: Parameter) -> bool:
    return getattr(parameter, "is_bool_flag", False)


def _is_list(parameter: Parameter) -> bool:
    return parameter.multiple or parameter.nargs != 1
