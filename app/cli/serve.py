from typing import Annotated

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


@with_engine_options
def serve(
    model: OptionalModel = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="NYBBLE_API_KEY", help="Required on every route but /health.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
    chat_template: ChatTemplate = None,
    ui: Annotated[bool, typer.Option(help="Serve the chat page.")] = True,
    *,
    options: EngineOptions,
) -> None:
    """Serve a chat page at / and an OpenAI-compatible API under /v1."""
    from nybble.app import server

    if api_key is not None and not api_key.strip():
        raise OptionError("--api-key is empty, which would leave the server open. Give a key, or leave the option out.")
    model, options = model_or_default(model, options)
    web = server.ServerOptions(
        host=host,
        port=port,
        api_key=api_key,
        served_model_name=served_model_name or model,
        chat_template=read_chat_template(chat_template),
        ui=ui,
    )
    server.serve(model, options, web)
