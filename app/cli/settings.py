"""`NYBBLE_*` variables and the config file. They fill Click's `default_map`, so Click parses them as it does flags.

The variables are one more table in that map. Click's `auto_envvar_prefix` goes by Python's names and not the flags',
and knows neither NYBBLE_NO_UI nor NYBBLE_MODEL.
"""

import difflib
import json
import logging
import os
import re
import tomllib
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from nybble.app.cli.command_line import WORD_LISTS, CommandLine, key_of
from nybble.app.cli.options import METAVARS, SectionedCommand
from nybble.app.vllm_options.translation import translate
from nybble.engine.options import JSON_OPTIONS, EngineOptions, flag
from nybble.errors import OptionError
from nybble.files import decode_text
from nybble.kernels.cpu.library import ISA_VARIABLE, LIBRARY_VARIABLE
from nybble.user_folders import config_folder, expand_user

log = logging.getLogger(__name__)

PREFIX = "NYBBLE_"
CONFIG_VARIABLE = "NYBBLE_CONFIG"
VLLM_PREFIX, VLLM_KEY_VARIABLE = "VLLM_", "VLLM_API_KEY"
OTHER_VARIABLES = (CONFIG_VARIABLE, ISA_VARIABLE, LIBRARY_VARIABLE)
CONFIG_HELP = (
    f"A TOML file of options, or vLLM's YAML. Default: {CONFIG_VARIABLE}, else ~/.config/nybble/config.toml. "
    f"Flags come first, then variables such as {PREFIX}THREADS, then the file."
)
YAML_SUFFIXES = (".yaml", ".yml")
YAML_FORM = "Its lines look like port: 8000 and max-model-len: 32K."
KUBERNETES = "Kubernetes sets that for a service called nybble. Give --port, or set enableServiceLinks: false"
TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
ENGINE_OPTIONS = {option.name for option in fields(EngineOptions)}
APPLIED = "nybble.applied"  # the key of a context's `AppliedSettings`, in its `meta`

Context = Any  # Click's, which typer keeps private
Parameter = Any
CommandPath = tuple[str, ...]  # such as ("bench", "latency")
Commands = dict[CommandPath, dict[str, Parameter]]  # each parameter under each of its keys


@dataclass(frozen=True)
class Setting:
    name: str  # as the user spelled it
    key: str
    value: Any  # a variable's text, or what TOML gives
    file: Path | None = None

    @property
    def origin(self) -> str:
        return f"{self.name} in {self.file}" if self.file else self.name


@dataclass
class AppliedSettings:
    taken: dict[Parameter, Setting] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on those that have no effect, though nothing stronger sets them

    def describe(self) -> str:
        """Names only, for a value may be a key."""
        sources = groupby(self.taken.values(), lambda setting: setting.file or "the environment")
        listed = [f"From {source}: {', '.join(setting.name for setting in group)}." for source, group in sources]
        return " ".join([*listed, *self.notes])

    def explain(self, error: OptionError) -> OptionError:
        """An error names flags, which the user may never have typed."""
        named, sentences = re.findall(r"--[a-z][\w-]*", str(error)), [str(error)]
        for parameter, setting in self.taken.items():
            sentences += [f"{name} comes from {setting.origin}." for name in parameter.opts if name in named]
        return OptionError(" ".join(sentences))


class ConfiguredCommand(SectionedCommand):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params += _config_flags()

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        applied = ctx.meta[APPLIED] = AppliedSettings()
        typed: Collection[str] = ()
        if "--help" in args:
            args = ["--help"]
        elif {parameter.name for parameter in self.params} >= ENGINE_OPTIONS:
            line = CommandLine(ctx, args)
            typed, file = line.given, line.given.get("config", "")
            is_model_in_file = file.lower().endswith(YAML_SUFFIXES) and "model" in _read_config(file)[1]
            args, translation = line.translated(is_model_in_file)
            applied.notes += filter(None, [translation.describe()])
        parsed = self.make_parser(ctx).parse_args(list(args))[0]
        flags = {name: value for name, value in parsed.items() if isinstance(value, str | bool | list | tuple)}
        ctx.default_map = {}
        try:
            if "help" not in flags:  # help is wanted most when the file is wrong
                self._apply_settings(ctx, flags, typed, applied)
            rest = super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param is None or error.param not in applied.taken:
                raise
            value = ctx.default_map[error.param.name]
            reason = KUBERNETES if str(value).startswith("tcp://") else error.message.rstrip(".")
            raise OptionError(f"{applied.taken[error.param].origin} cannot be {value!r}: {reason}.") from None
        except OptionError as error:
            raise applied.explain(error) from None
        for parameter, setting in applied.taken.items():
            # TOML reads 1.10 and 0x1F as numbers, which would come back as other text. A size may be either.
            is_size = parameter.name in METAVARS or parameter.name.endswith("_size")
            if _holds(setting.value, int | float) and _holds(ctx.params[parameter.name], str | Path) and not is_size:
                raise OptionError(f"{setting.origin} must be text in quotes.")
        return rest

    def invoke(self, ctx: Context) -> Any:
        if description := ctx.meta[APPLIED].describe():
            log.info("%s", description)
        try:
            return super().invoke(ctx)
        except OptionError as error:
            raise ctx.meta[APPLIED].explain(error) from None

    def _apply_settings(
        self, ctx: Context, flags: dict[str, Any], typed: Collection[str], applied: AppliedSettings
    ) -> None:
        """`typed` are the keys of the flags before their translation, so vLLM's too."""
        commands = dict(_configured_commands(ctx.find_root().command, ()))
        path = tuple(ctx.command_path.removeprefix(ctx.find_root().command_path).split())
        tables = [list(_read_variables(commands))]
        if "no_config" not in flags:
            file, content = _read_config(flags.get("config"))
            if file.suffix.lower() in YAML_SUFFIXES:
                content = _translate_file(commands, file, content, typed, applied)
            in_file = dict(_tables(commands, file, content))
            tables += [in_file.get(path[:length], []) for length in range(len(path), -1, -1)]
        elif "config" in flags:
            raise OptionError("Give --config or --no-config, and not both.")
        if "api_key" in commands[path]:
            tables.append(list(_read_vllm_variables(applied)))
        unused = []
        for table in tables:  # from the strongest
            stronger = ctx.default_map | flags  # a conflict within one table stays an error
            seen: dict[Parameter, Setting] = {}
            for setting in table:
                parameter = commands[path].get(setting.key)
                if parameter is None:
                    unused.append(setting.name)
                    continue
                if seen.setdefault(parameter, setting) is not setting:
                    raise OptionError(f"{seen[parameter].name} and {setting.origin} set the same option. Keep one.")
                value = _as_flag_value(parameter, setting)
                if parameter.name in stronger:
                    continue
                if rival := self._rival(ctx, {parameter.name: value}, stronger):
                    applied.notes.append(f"{setting.name} gives way to {flag(rival)}.")
                else:
                    ctx.default_map[parameter.name] = value
                    applied.taken[parameter] = setting
        if unused:
            applied.notes.append(f"Only other commands use {', '.join(unused)}.")

    def _rival(self, ctx: Context, weaker: dict[str, Any], stronger: dict[str, Any]) -> str | None:
        """A stronger option such that the engine takes each of the two alone, but not both."""
        parameters = {parameter.name: parameter for parameter in self.params if parameter.name in ENGINE_OPTIONS}

        def is_valid(values: dict[str, Any]) -> bool:
            try:
                EngineOptions(**{name: parameters[name].process_value(ctx, value) for name, value in values.items()})
            except (KeyError, OptionError, typer.BadParameter):
                return False
            return True

        for name, value in stronger.items():
            if is_valid(weaker) and is_valid({name: value}) and not is_valid(weaker | {name: value}):
                return name
        return None


@cache
def _config_flags() -> list[Parameter]:
    """Typer makes parameters only from a function's signature."""
    holder = typer.Typer(add_completion=False)

    @holder.command()
    def flags(
        config: Annotated[str | None, typer.Option(metavar="FILE", help=CONFIG_HELP, expose_value=False)] = None,
        no_config: Annotated[bool, typer.Option("--no-config", help="Read no such file.", expose_value=False)] = False,
    ) -> None: ...

    return list(typer.main.get_command(holder).params)


def _configured_commands(command: Any, path: CommandPath) -> Iterator[tuple[CommandPath, dict[str, Parameter]]]:
    if isinstance(command, ConfiguredCommand):
        keys: dict[str, Parameter] = {}
        for parameter in command.params:
            # A required argument has no key: leaving it out would shift the ones after it.
            if parameter.expose_value and (parameter.param_type_name == "option" or not parameter.required):
                keys |= {key_of(name): parameter for name in (*parameter.opts, *parameter.secondary_opts)}
        yield path, keys
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _configured_commands(subcommand, (*path, name))


def _read_variables(commands: Commands) -> Iterator[Setting]:
    known = {key.upper() for keys in commands.values() for key in keys}
    for name, text in sorted(os.environ.items()):
        if not name.upper().startswith(PREFIX) or name in OTHER_VARIABLES:
            continue
        if name.startswith(PREFIX) and name.removeprefix(PREFIX) in known:
            # An empty variable counts as unset. An empty key goes on, to be refused: it would leave a server open.
            if text.strip() or name == "NYBBLE_API_KEY":
                yield Setting(name, key_of(name.removeprefix(PREFIX)), text.strip())
            continue
        # A near miss is a typing error. Others may be a script's own, or what Kubernetes sets for a service.
        stems = [*known, *(other.removeprefix(PREFIX) for other in OTHER_VARIABLES)]
        if guess := difflib.get_close_matches(name.upper().removeprefix(PREFIX), stems, 1, cutoff=0.75):
            raise OptionError(f"The variable {name} names no option. Did you mean {PREFIX}{guess[0]}?")
        warnings.warn(f"The variable {name} names no option of nybble, and has no effect.", stacklevel=2)


def _read_vllm_variables(applied: AppliedSettings) -> Iterator[Setting]:
    """To miss the key of a pasted line would leave the server open."""
    if key := os.environ.get(VLLM_KEY_VARIABLE):
        yield Setting(VLLM_KEY_VARIABLE, "api_key", key)
    if others := sorted(name for name in os.environ if name.startswith(VLLM_PREFIX) and name != VLLM_KEY_VARIABLE):
        applied.notes.append(f"Only vLLM reads {', '.join(others)}.")


def _read_config(given: str | None) -> tuple[Path, dict[str, Any]]:
    """`given` is the value of --config. A file that someone named must exist, and the default one need not."""
    named = given if given is not None else os.environ.get(CONFIG_VARIABLE) or None
    file = config_folder() / "config.toml" if named is None else expand_user(named)
    if named is None and not os.path.lexists(file):
        return file, {}
    try:
        text = decode_text(file.read_bytes(), file)
        return file, _parse_yaml(text, file) if file.suffix.lower() in YAML_SUFFIXES else tomllib.loads(text)
    except OSError as error:
        by = "" if named is None else f", which {CONFIG_VARIABLE if given is None else '--config'} names"
        raise OptionError(
            f"Cannot read the config file {file}{by}: {error.strerror}. Correct that, or start with --no-config."
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise OptionError(
            f'{file} is not valid TOML: {error}. Its lines look like port = 8000 and host = "0.0.0.0", '
            "with text in straight quotes, and true and false in lower case."
        ) from None


def _parse_yaml(text: str, file: Path) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)  # its message would quote the line, which may hold a key
        raise OptionError(
            f"{file} is not valid YAML{f', at line {mark.line + 1}' if mark else ''}. {YAML_FORM}"
        ) from None
    if not isinstance(content, dict):
        raise OptionError(f"{file} holds no options. {YAML_FORM}")
    return content


def _translate_file(
    commands: Commands, file: Path, content: dict[str, Any], typed: Collection[str], applied: AppliedSettings
) -> dict[str, Any]:
    """vLLM's YAML, as the top of a TOML file. A flag replaces its key, which then cannot be refused."""
    given = {key_of(str(name)): value for name, value in content.items()}
    kept = {key: value for key, value in given.items() if key not in typed and key.removeprefix("no_") not in typed}
    try:
        translation = translate(kept, {key for keys in commands.values() for key in keys})
    except OptionError as error:
        raise OptionError(f"In {file}: {error}") from None
    if translation.notes:
        applied.notes.append(f"In {file}: {translation.describe()}")
    return translation.options


def _tables(
    commands: Commands, file: Path, table: dict[str, Any], path: CommandPath = ()
) -> Iterator[tuple[CommandPath, list[Setting]]]:
    """Checks them all: a mistake in another command's table should not wait for that command."""
    known = {key for command, keys in commands.items() if command[: len(path)] == path for key in keys}
    if not known:
        raise OptionError(
            f"{file} has the table [{'.'.join(path)}], which is no command that reads the file. Put options "
            f"at the top, or under {', '.join('[' + '.'.join(command) + ']' for command in commands)}."
        )
    settings = []
    for name, value in table.items():
        setting = Setting(".".join([*path, name]), key_of(name), value, file)
        if isinstance(value, dict) and setting.key not in JSON_OPTIONS:
            yield from _tables(commands, file, value, (*path, name))
        elif setting.key in known:
            settings.append(setting)
        else:
            guess = difflib.get_close_matches(setting.key, known, 1)
            hint = f"Did you mean {guess[0]}?" if guess else f"`nybble {' '.join(path) or 'serve'} --help` lists them."
            raise OptionError(f"{setting.origin} names no option. {hint}")
    yield path, settings


def _as_flag_value(parameter: Parameter, setting: Setting) -> bool | str | list[str]:
    """What Click's parser would make of the same option on the command line."""
    value = setting.value
    shown = "" if setting.key == "api_key" else f", not {value!r}"
    if getattr(parameter, "is_bool_flag", False):
        is_on = value if setting.file else TRUTH.get(value.lower())
        if not isinstance(is_on, bool):
            raise OptionError(f"{setting.origin} must be true or false{shown}.")
        return not is_on if setting.key in map(key_of, parameter.secondary_opts) else is_on  # no_ui = true
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    if parameter.multiple and not setting.file and parameter.name not in WORD_LISTS:  # a key may hold a comma
        value = [item.strip() for item in value.split(",") if item.strip()]
    items = value if parameter.multiple and isinstance(value, list) else [value]
    if parameter.name == "lora_modules":
        items = [json.dumps(item, default=str) if isinstance(item, dict) else item for item in items]
    if not all(type(item) in (str, int, float) for item in items):
        wanted = "a list of texts or numbers" if parameter.multiple else "one text or number"
        raise OptionError(f"{setting.origin} must be {wanted}{shown}.")
    # A shell would have put the home folder for the tilde.
    texts = [str(expand_user(text)) if text.startswith("~/") else text for text in map(str, items)]
    return texts if parameter.multiple else texts[0]


def _holds(value: object, kind: Any) -> bool:
    return any(isinstance(item, kind) for item in (value if isinstance(value, list | tuple) else [value]))
