"""A command that takes what its flags leave open from `NYBBLE_*` variables, and then from the config file."""

import logging
from collections.abc import Iterator
from functools import cache, partial
from typing import Annotated, Any

import typer

from nybble.app.cli.config_file import CONFIG_VARIABLE, read_config
from nybble.app.cli.precedence import ENGINE_OPTIONS, Choice, choose
from nybble.app.cli.sectioned import Sectioned
from nybble.app.cli.settings import PREFIX, Keys, Parameter, file_layers, keys_of, parse, variable_layer
from nybble.errors import OptionError

log = logging.getLogger(__name__)

Context = Any  # see `Parameter`
CHOICE = "nybble.choice"  # in a context's `meta`


class Configured(Sectioned):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params += _config_flags()

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[0]
        given = {name: value for name, value in given.items() if isinstance(value, str | bool | list | tuple)}
        # Help is wanted most when the file is wrong.
        ctx.meta[CHOICE] = choice = Choice() if "help" in given else self._choose(ctx, given)
        ctx.default_map = {each.parameter.name: each.value for each in choice.taken}
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Context) -> Any:
        if description := ctx.meta[CHOICE].describe():
            log.info("%s", description)
        try:
            return super().invoke(ctx)
        except OptionError as error:
            raise ctx.meta[CHOICE].explain(error) from None

    def _choose(self, ctx: Context, given: dict[str, Any]) -> Choice:
        if "no_config" in given and "config" in given:
            raise OptionError("Give --config or --no-config, and not both.")
        commands = dict(_configured(ctx.find_root().command, ()))
        path = tuple(ctx.command_path.removeprefix(ctx.find_root().command_path).split())
        layers = [variable_layer(commands, path)]
        if "no_config" not in given:
            layers += file_layers(commands, path, *read_config(given.get("config")))
        engine_flags = [each for each in self.params if each.name in given and each.name in ENGINE_OPTIONS]
        flags = given | {each.name: each.process_value(ctx, given[each.name]) for each in engine_flags}
        return choose(flags, layers, partial(parse, ctx))


def _configured(command: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Keys]]:
    if isinstance(command, Configured):
        yield path, keys_of(command.params)
    for name, each in getattr(command, "commands", {}).items():
        yield from _configured(each, (*path, name))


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
