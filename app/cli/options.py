"""Arguments that several commands share, and their help."""

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import Field, fields, is_dataclass, replace
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nybble.engine.options import COUNT_OPTIONS, JSON_OPTIONS, SIZE_OPTIONS, EngineOptions, flag

DEFAULT_MODEL, DEFAULT_QUANTIZATION = "HuggingFaceTB/SmolLM2-360M-Instruct", "int8"
# These stay text until EngineOptions reads them.
METAVARS = dict.fromkeys(SIZE_OPTIONS, "SIZE") | dict.fromkeys(COUNT_OPTIONS, "N") | dict.fromkeys(JSON_OPTIONS, "JSON")
LIST_METAVARS = {"lora_modules": "NAME=PATH", "allowed_media_domains": "HOST"}
METAVARS |= LIST_METAVARS
MODEL_HELP = "A folder, a GGUF file, a Hugging Face name with or without :QUANT, or a name in Ollama's store."

Model = Annotated[str, typer.Argument(help=MODEL_HELP, show_default=False)]
OptionalModel = Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: {DEFAULT_MODEL} as INT8.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
ChatTemplate = Annotated[str | None, typer.Option(help="A Jinja chat template, or a file that holds one.")]


class SectionedCommand(TyperCommand):
    """Help in plain text. Typer's boxes would cut long flags short in a terminal of 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict[str, list](list, Arguments=[], Options=[])
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default_title = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or default_title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Where a parameter of the command is a dataclass, it gets a flag for each of the fields instead."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {name: own.annotation for name, own in parameters.items() if is_dataclass(own.annotation)}
    flags: list[inspect.Parameter] = []
    for name, own in parameters.items():
        flags += _flags_of(groups[name]) if name in groups else [own]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    wrapper.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flags}
    return wrapper


def _flags_of(group: Any) -> Iterable[inspect.Parameter]:
    if group is EngineOptions:  # the engine does not import typer
        return map(_parameter, fields(group))
    return inspect.signature(group).parameters.values()


def _parameter(field: Field) -> inspect.Parameter:
    has_opposite = field.type in (bool, bool | None)  # so that a flag can undo what the config file turned on
    names = f"{flag(field.name)}/{flag('no_' + field.name)}" if has_opposite else flag(field.name)
    choices = f" One of {', '.join(field.metadata['choices'])}." if field.metadata["choices"] else ""
    metavar = METAVARS.get(field.name)
    option = typer.Option(
        names, help=field.metadata["help"] + choices, metavar=metavar, rich_help_panel="Engine options"
    )
    text = list[str] if field.name in LIST_METAVARS else str
    kind = text | None if metavar else field.type
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def for_base_model(options: EngineOptions) -> EngineOptions:
    """For a command whose requests name no model. The option may come from a config file that `serve` shares."""
    if options.lora_modules:
        warnings.warn(
            "This command runs the model without the adapters of --lora-modules. To use one, give it as the model.",
            stacklevel=2,
        )
    return options.without_adapters()


def model_or_default(model: str | None, options: EngineOptions) -> tuple[str, EngineOptions]:
    if model is not None:
        return model, options
    return DEFAULT_MODEL, replace(options, quantization=options.quantization or DEFAULT_QUANTIZATION)
