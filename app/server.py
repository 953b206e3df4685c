"""`nybble serve`: takes the port, starts the engine, and runs the API and the page."""

import errno
import ipaddress
import logging
import os
import socket
import warnings
from contextlib import closing
from dataclasses import dataclass

from nybble.app.client import EngineClient
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError

log = logging.getLogger(__name__)

GRACE_S = 3  # for open streams, once asked to stop


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str
    port: int
    api_key: str | None
    served_model_name: str
    chat_template: str | None  # the template itself
    ui: bool


def serve(model: str, engine: EngineOptions, options: ServerOptions) -> None:
    # The port comes first: to find it taken after a long download would be cruel.
    listener = _listen(options.host, options.port)
    with listener, closing(EngineClient(model, engine, options.chat_template)) as client:
        os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
        # These imports take seconds, which the engine spends loading.
        import uvicorn

        from nybble.app.api.auth import RequireKey
        from nybble.app.api.routes import create_api

        if options.ui:
            from nybble.app.ui.page import mount_page
        client.wait_until_ready()
        app = create_api(client, options.served_model_name)
        if options.ui:
            mount_page(app, client, options.served_model_name)
        if options.api_key:
            app.add_middleware(RequireKey, key=options.api_key)
        _announce(listener, client, options)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=GRACE_S)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        # localhost often lists ::1 first. Clients of a name try each address, and many others know only 127.0.0.1.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.create_server(address, family=family) as listener:
            # asyncio turns Nagle's delay off only on sockets that name their protocol.
            return socket.socket(family, kind, protocol, listener.detach())
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OptionError(
                f"Port {port} on {host} is already in use. Stop the program that has it, or choose another --port."
            ) from None
        raise OptionError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None


def _announce(listener: socket.socket, client: EngineClient, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    if not options.api_key and not ipaddress.ip_address(host).is_loopback:
        warnings.warn(f"Anyone who can reach {host} can use this server. Set --api-key.", stacklevel=1)
    if defaults := client.info.sampling_defaults:
        log.info("The model's sampling defaults: %s.", ", ".join(f"{key} {value}" for key, value in defaults.items()))
    if not (client.has_tokenizer and client.tokenizer.has_chat_template):
        warnings.warn(
            "The model has no chat template, so only completions will work. See --chat-template.", stacklevel=1
        )
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Ready. %sAPI: %s/v1", f"Chat: {url}  " * options.ui, url)
