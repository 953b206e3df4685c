"""`nybble serve`. The checks of its flags are callbacks, so `doctor` gets them by parsing."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any

import typer

from nybble.app.chat.template_option import read_chat_template
from nybble.app.cli.options import ChatTemplate, OptionalModel, model_or_default, with_options
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError
from nybble.user_folders import data_folder, expand_user

JSON_LIST = re.compile(r'\[\s*(".*"\s*)?\]')
PARSER_HELP = "Not needed. Warns if the chat template has another format than this parser of vLLM's."


def check_keys(keys: list[str] | None) -> list[str]:
    if not all(key.strip() for key in keys or ()):
        raise OptionError("--api-key is empty, which would leave the server open. Give a key, or leave the option out.")
    return [key.strip() for key in keys or ()]  # no header could carry the spaces around it


def seconds_from(min_s: float) -> Callable[[typer.CallbackParam, float | None], float | None]:
    def check(parameter: typer.CallbackParam, value: float | None) -> float | None:
        if value is not None and not value >= min_s:
            raise OptionError(f"{parameter.opts[0]} must be at least {min_s} seconds, not {value:g}.")
        return value

    return check


def check_hosts(values: list[str] | None) -> list[str]:
    names = _listed(values)
    for name in names:
        if name != "*" and set(name) & set(':/*["'):
            raise OptionError(
                f"--allowed-hosts takes names with no scheme, port or pattern, such as box.lan, not {name!r}."
            )
    return names


def check_origins(values: list[str] | None) -> list[str]:
    origins = [origin.removesuffix("/") for origin in _listed(values)]
    for origin in origins:
        scheme, _, host = origin.partition("://")
        if origin != "*" and (not host or not scheme[:1].isalpha() or set(host) & set("/*")):
            raise OptionError(
                f"--allowed-origins takes a scheme and a host, such as http://localhost:3000, not {origin!r}."
            )
    return origins


def check_models_folder(given: Path | None) -> Path | None:
    folder = models_folder(given)
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"--models-dir must be a folder, and {folder} is a file.")
    return given


def models_folder(given: Path | str | None) -> Path:
    return expand_user(given or data_folder() / "models").absolute()


def source_of(model: str, folder: Path) -> str:
    """A name may also be that of a model in the models folder."""
    from nybble.app.hosting.inventory import models_in

    if os.path.isdir(model) or os.path.isfile(model):  # noqa: PTH112, PTH113
        return model
    stored = models_in(folder)
    files = [name for name, path in stored.items() if path.is_file()]
    is_gguf = any(PurePath(model) in (PurePath(name), PurePath(name).parent) for name in files if model)
    is_stored = is_gguf or model in stored or os.path.isfile(folder / model / "config.json")  # noqa: PTH113
    return str(folder / model) if is_stored else model


def _listed(values: list[str] | None) -> list[str]:
    """A value may hold several, also as vLLM's JSON list."""
    texts = [value[1:-1].replace('"', "") if JSON_LIST.fullmatch(value) else value for value in values or ()]
    return [item.lower() for text in texts for item in text.replace(",", " ").split()]


def _access(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Access", **more)


def _upkeep(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Upkeep", **more)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes any free one.")] = 8000
    ui: Annotated[bool, typer.Option(help="Serve the web UI.")] = True
    tool_call_parser: Annotated[str | None, typer.Option(help=PARSER_HELP)] = None
    reasoning_parser: Annotated[str | None, typer.Option(help=PARSER_HELP)] = None
    api_key: Annotated[
        list[str] | None, _access("Required on every route but /health. Of several, any will do.", callback=check_keys)
    ] = None
    open_router_routes: Annotated[bool, _access("With a key, leave /v1/models and the render routes open.")] = False
    allowed_hosts: Annotated[
        list[str] | None, _access("More names that this server answers to, or *.", callback=check_hosts)
    ] = None
    allowed_origins: Annotated[
        list[str] | None,
        _access("Web pages that may call this server, such as http://localhost:3000, or *.", callback=check_origins),
    ] = None
    max_queued_requests: Annotated[int, _upkeep("Requests that may be open at once. More get 429.", min=1)] = 1024
    idle_unload: Annotated[
        float | None, _upkeep("Free a model after this many seconds with no request.", callback=seconds_from(0))
    ] = None
    max_loaded_models: Annotated[
        int | None, _upkeep("The most models that are loaded at once. Default: as many as fit.", min=1)
    ] = None
    engine_timeout: Annotated[
        float | None,
        _upkeep(
            "Restart an engine whose step takes more seconds than this. Default: 60 on a GPU, 600 on a CPU.",
            callback=seconds_from(2),
        ),
    ] = None
    shutdown_timeout: Annotated[
        float, _upkeep("Seconds that open requests get after SIGTERM.", callback=seconds_from(0))
    ] = 30


@with_options
def serve(
    model: OptionalModel = None,
    *,
    web: ServerOptions,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The model's name in the API. More names are aliases.")
    ] = None,
    chat_template: ChatTemplate = None,
    models_dir: Annotated[
        Path | None,
        typer.Option(
            help="The models folder. Requests may name what is in it. Default: in your data folder.",
            callback=check_models_folder,
        ),
    ] = None,
    allowed_models: Annotated[
        list[str] | None,
        _access("Another model that requests may name. Repeat it for more."),
    ] = None,
    options: EngineOptions,
) -> None:
    """Serve a web UI at / and an OpenAI-compatible API under /v1.

    It also takes the flags of `vllm serve`, and says at start-up what became of them.
    """
    from nybble.app import server
    from nybble.app.hosting.catalog import Catalog, ModelEntry

    folder = models_folder(models_dir)
    model, options = model_or_default(model, options)
    name, *aliases = dict.fromkeys(filter(None, served_model_name or ())) or [model]
    first = ModelEntry(name, source_of(model, folder), options, read_chat_template(chat_template), tuple(aliases))
    server.serve(Catalog(first, folder, allowed_models or ()), web)
