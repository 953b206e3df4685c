import os
from pathlib import Path
from typing import Annotated, Any

import typer

from nybble.app.cli.options import (
    ChatTemplate,
    OptionalModel,
    model_or_default,
    read_chat_template,
    with_engine_options,
)
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError


def _access(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Access", **more)


def _upkeep(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Upkeep", **more)


@with_engine_options
def serve(
    model: OptionalModel = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes any free one.")] = 8000,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
    chat_template: ChatTemplate = None,
    ui: Annotated[bool, typer.Option(help="Serve the chat page.")] = True,
    models_dir: Annotated[
        Path | None,
        typer.Option(help="The models folder. Requests may name what is in it. Default: in your data folder."),
    ] = None,
    allowed_models: Annotated[
        list[str] | None,
        _access("Another folder or Hugging Face name that requests may switch to. Repeat it for more."),
    ] = None,
    api_key: Annotated[str | None, _access("Required on every route but /health.", envvar="NYBBLE_API_KEY")] = None,
    open_router_routes: Annotated[bool, _access("With a key, leave /v1/models and the render routes open.")] = False,
    allowed_hosts: Annotated[list[str] | None, _access("More names that this server answers to, or *.")] = None,
    allowed_origins: Annotated[
        list[str] | None, _access("Web pages that may call this server, such as http://localhost:3000, or *.")
    ] = None,
    max_queued_requests: Annotated[int, _upkeep("Requests that may be open at once. More get 429.", min=1)] = 1024,
    idle_unload: Annotated[float | None, _upkeep("Free the model after this many seconds with no request.")] = None,
    engine_timeout: Annotated[float, _upkeep("Restart an engine whose step takes more seconds than this.")] = 60,
    shutdown_timeout: Annotated[float, _upkeep("Seconds that open requests get after SIGTERM.")] = 30,
    *,
    options: EngineOptions,
) -> None:
    """Serve a chat page at / and an OpenAI-compatible API under /v1."""
    from nybble.app import server
    from nybble.app.hosting.catalog import Catalog, ModelEntry

    if api_key is not None and not api_key.strip():
        raise OptionError("--api-key is empty, which would leave the server open. Give a key, or leave the option out.")
    web = server.ServerOptions(
        host=host,
        port=port,
        api_key=api_key,
        open_router_routes=open_router_routes,
        allowed_hosts=[*map(_host, _listed(allowed_hosts))],
        allowed_origins=[*map(_origin, _listed(allowed_origins))],
        max_queued_requests=max_queued_requests,
        engine_timeout_s=_seconds("--engine-timeout", engine_timeout, 2),
        shutdown_timeout_s=_seconds("--shutdown-timeout", shutdown_timeout, 0),
        idle_unload_s=None if idle_unload is None else _seconds("--idle-unload", idle_unload, 0),
        ui=ui,
    )
    folder = _models_folder(models_dir)
    model, options = model_or_default(model, options)
    is_stored = not os.path.isdir(model) and os.path.isfile(folder / model / "config.json")  # noqa: PTH112, PTH113
    source = str(folder / model) if is_stored else model
    first = ModelEntry(served_model_name or model, source, options, read_chat_template(chat_template))
    server.serve(Catalog(first, folder, allowed_models or ()), web)


def _models_folder(given: Path | None) -> Path:
    from platformdirs import user_data_path

    folder = (given or user_data_path("nybble") / "models").expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"--models-dir must be a folder, and {folder} is a file.")
    return folder


def _seconds(flag: str, value: float, least: float) -> float:
    if not value >= least:
        raise OptionError(f"{flag} must be at least {least} seconds, not {value:g}.")
    return value


def _listed(values: list[str] | None) -> list[str]:
    return [each.lower() for value in values or () for each in value.replace(",", " ").split()]


def _host(name: str) -> str:
    if name != "*" and set(name) & set(':/*["'):
        raise OptionError(
            f"--allowed-hosts takes names with no scheme, port or pattern, such as box.lan, not {name!r}."
        )
    return name


def _origin(origin: str) -> str:
    scheme, _, host = origin.removesuffix("/").partition("://")
    if origin != "*" and (not host or not scheme[:1].isalpha() or set(host) & set("/*")):
        raise OptionError(
            f"--allowed-origins takes a scheme and a host, such as http://localhost:3000, not {origin!r}."
        )
    return origin.removesuffix("/")
