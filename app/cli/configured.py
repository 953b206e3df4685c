"""A command that takes what its flags leave open from `NYBBLE_*` variables, and then from the config file."""

import logging
import re
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from itertools import groupby
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nybble.app.cli.config_file import CONFIG_VARIABLE, read_config
from nybble.app.cli.settings import PREFIX, Keys, Parameter, Setting, file_settings, keys_of, variable_settings
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError

log = logging.getLogger(__name__)

Context = Any  # see `Parameter`
ENGINE_OPTIONS = {each.name for each in fields(EngineOptions)}
SETTINGS = "nybble.settings"  # in a context's `meta`: those that took effect


class Configured(TyperCommand):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for parameter in self.params:
            if parameter.envvar == PREFIX + parameter.name.upper():  # it would get round the rules here
                parameter.envvar = None
        self.params += _config_flags()

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[0]
        given = {name: value for name, value in given.items() if isinstance(value, str | bool | list | tuple)}
        if "help" not in given:  # help is wanted most when the file is wrong
            ctx.meta[SETTINGS] = settings = self._choose(ctx, given)
            ctx.default_map = {each.parameter.name: each.value for each in settings}
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Context) -> Any:
        if settings := ctx.meta[SETTINGS]:
            log.info(describe(settings))
        try:
            return super().invoke(ctx)
        except OptionError as error:
            raise OptionError(with_origins(str(error), settings)) from None

    def _choose(self, ctx: Context, given: dict[str, Any]) -> list[Setting]:
        if "no_config" in given and "config" in given:
            raise OptionError("Give --config or --no-config, and not both.")
        commands = dict(_configured(ctx.find_root().command, ()))
        path = tuple(ctx.command_path.removeprefix(ctx.find_root().command_path).split())
        layers = [variable_settings(commands, path)]
        if "no_config" not in given:
            layers += file_settings(commands, path, *read_config(given.get("config")))
        flags = [each for each in self.params if each.name in given and each.name in ENGINE_OPTIONS]
        stronger = {each.name: each.process_value(ctx, given[each.name]) for each in flags}
        chosen: list[Setting] = []
        for layer in layers:
            values = {}
            for setting in layer:
                if (name := setting.parameter.name) not in given and name not in stronger:
                    value = _typed(ctx, setting)
                    if not _gives_way(name, value, stronger):
                        values[name] = value
                        chosen.append(setting)
            stronger |= values  # only now, so that a conflict within a layer stays an error
        return chosen


def describe(settings: list[Setting]) -> str:
    """Names only, for a value may be a key."""
    sources = groupby(settings, lambda each: each.file or "the environment")
    return " ".join(f"From {source}: {', '.join(each.name for each in group)}." for source, group in sources)


def with_origins(message: str, settings: list[Setting]) -> str:
    """An error names flags, which the user may never have typed."""
    named = re.findall(r"--[a-z][\w-]*", message)
    notes = [f"{flag} comes from {each.origin}." for each in settings for flag in each.parameter.opts if flag in named]
    return " ".join([message, *notes])


def _configured(command: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Keys]]:
    if isinstance(command, Configured):
        yield path, keys_of(command.params)
    for name, each in getattr(command, "commands", {}).items():
        yield from _configured(each, (*path, name))


def _typed(ctx: Context, setting: Setting) -> Any:
    try:
        return setting.parameter.process_value(ctx, setting.value)
    except typer.BadParameter as error:
        raise OptionError(f"{setting.origin} cannot be {setting.value!r}: {error.message.rstrip('.')}.") from None


def _gives_way(name: str, value: Any, stronger: dict[str, Any]) -> bool:
    """Whether the engine takes this option and a stronger one each alone, but not the two together."""

    def is_valid(options: dict[str, Any]) -> bool:
        try:
            return options.keys() <= ENGINE_OPTIONS and bool(EngineOptions(**options))
        except OptionError:
            return False

    others = [{other: each} for other, each in stronger.items()]
    return is_valid({name: value}) and any(is_valid(each) and not is_valid(each | {name: value}) for each in others)


@cache
def _config_flags() -> list[Parameter]:
    """Typer makes parameters only from a function's signature."""
    config_help = (
        f"A TOML file of options. Default: {CONFIG_VARIABLE}, else ~/.config/nybble/config.toml. Flags come first, "
        f"then variables such as {PREFIX}THREADS, then the file."
    )
    holder = typer.Typer(add_completion=False)

    @holder.command()
    def flags(
        config: Annotated[str | None, typer.Option(metavar="FILE", help=config_help, expose_value=False)] = None,
        no_config: Annotated[bool, typer.Option("--no-config", help="Read no such file.", expose_value=False)] = False,
    ) -> None: ...

    return list(typer.main.get_command(holder).params)
