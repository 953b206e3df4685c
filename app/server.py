"""`nybble serve`: takes the port, starts the engine, and runs the API and the web UI until a signal ends them."""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import logging
import os
import resource
import socket
import sys
import warnings
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from nybble.app.api.admission import Admission
from nybble.app.hosting.catalog import Catalog, ModelEntry
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.hosting.served import ServedModel, tokenizer_of
from nybble.app.imports import import_transformers_without_torch, quick_imports
from nybble.app.vllm_options.parsers import check_parsers
from nybble.display import watching_load
from nybble.errors import OptionError
from nybble.models.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fastapi import FastAPI

    from nybble.app.cli.serve import ServerOptions
    from nybble.app.ui.lazy_mount import LazyMount

log = logging.getLogger(__name__)

UNREAD_TIMEOUT_MS = 60_000
# After each system call the event loop waits this long for a thread that prepares a request. Python's own is 5 ms.
SWITCH_INTERVAL_S = 0.001


def serve(catalog: Catalog, options: ServerOptions) -> None:
    # The port comes first: to find it taken after a long download would be cruel.
    listener = _listen(options.host, options.port)
    upkeep = options.engine_timeout, options.idle_unload, options.max_loaded_models
    with listener, closing(ModelManager(catalog, *upkeep)) as manager:
        _allow_many_connections()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        host, port = listener.getsockname()[:2]
        is_loopback = ipaddress.ip_address(host).is_loopback
        may_manage = is_loopback or bool(options.api_key)
        if not may_manage:
            warnings.warn(
                f"THIS SERVER IS OPEN: anyone who can reach {host}, port {port}, can use it. Set --api-key.",
                stacklevel=1,
            )
        log.info("Loading %s.", catalog.first.name)
        with quick_imports():  # the engine is loading meanwhile
            from nybble.app.api.web_server import WebServer
            from nybble.app.ui.lazy_mount import LazyMount
            from nybble.app.ui.page import add_page

            admission = Admission(options.max_queued_requests)
            app = _create_app(manager, admission, options, is_loopback, may_manage)
        web_ui, running = None, AsyncExitStack()
        if options.ui:
            add_page(app, manager)
            web_ui = LazyMount(app, running)
            log.info("The web UI is at http://%s", _address(host, port))

        async def start() -> None:
            model = await _load(manager, web_ui, may_manage)
            _announce(model, _address(host, port), options)
            notify_ready()

        async def run() -> None:
            async with running:
                await WebServer(app, manager, admission, options.shutdown_timeout).run_with(start(), listener)

        asyncio.run(run())


async def _load(manager: ModelManager, web_ui: LazyMount | None, may_manage: bool) -> ServedModel:
    assert manager.current.engine
    with watching_load(manager.current.engine.note_progress):  # the tokenizer may be in a GGUF file that has to come
        tokenizer = asyncio.ensure_future(asyncio.to_thread(_load_tokenizer, manager.entry))

    async def open_web_ui() -> None:
        await asyncio.wait([tokenizer])  # the API needs it first, and two threads that import at once may deadlock
        if web_ui and not tokenizer.exception():
            await web_ui.open(partial(_mount_web_ui, manager=manager, may_manage=may_manage))

    opening = asyncio.create_task(open_web_ui())
    try:
        model, _ = await asyncio.gather(manager.start(tokenizer), opening)
    finally:
        opening.cancel()
        if web_ui:
            web_ui.settle()
    return model


def _load_tokenizer(entry: ModelEntry) -> Tokenizer | None:
    with quick_imports():
        if not entry.options.trust_remote_code:  # a checkpoint's own code may want all of transformers
            import_transformers_without_torch()
        return tokenizer_of(entry)


def _mount_web_ui(app: FastAPI, manager: ModelManager, may_manage: bool) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with quick_imports():
        try:
            from nybble.app.ui.web_ui import mount_web_ui
        except ImportError as error:
            raise OptionError(
                f"The web UI cannot start: {error}. Run `nybble doctor`, or serve with --no-ui."
            ) from None
        mount_web_ui(app, manager, may_manage=may_manage)


def _create_app(
    manager: ModelManager, admission: Admission, options: ServerOptions, is_loopback: bool, may_manage: bool
) -> FastAPI:
    from starlette.middleware.cors import CORSMiddleware

    from nybble.app.api.middleware import ApiKeyMiddleware, BodyLimitMiddleware, HostOriginMiddleware
    from nybble.app.api.ollama.routes import ProbeMiddleware
    from nybble.app.api.routes import RENDER_PATHS, create_api

    app = create_api(manager, admission, Admission(options.max_queued_requests), may_manage)
    # The last one added is the first to see a request. A browser's preflight carries no key.
    app.add_middleware(ProbeMiddleware, has_web_ui=options.ui)
    app.add_middleware(BodyLimitMiddleware)
    if options.api_key:
        open_paths = ["/health", *(["/v1/models", *RENDER_PATHS] if options.open_router_routes else [])]
        app.add_middleware(ApiKeyMiddleware, keys=options.api_key, open_paths=open_paths)
    hosts, origins = options.allowed_hosts or [], options.allowed_origins or []
    if origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["Retry-After"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **everything)  # type: ignore[arg-type]
    hostname = socket.gethostname()
    own_names = [] if is_loopback else [hostname, f"{hostname.partition('.')[0]}.local"]
    app.add_middleware(HostOriginMiddleware, hosts=[options.host, *own_names, *hosts], origins=origins)
    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        # localhost often lists ::1 first. Clients of a name try each address, and many others know only 127.0.0.1.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda candidate: candidate[0] != socket.AF_INET)
        with socket.create_server(address, family=family, backlog=2048) as listener:
            with suppress(AttributeError, OSError):  # Linux then drops a connection that takes nothing more
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_TIMEOUT_MS)
            # asyncio turns Nagle's delay off only on sockets that name their protocol.
            return socket.socket(family, kind, protocol, listener.detach())
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OptionError(
                f"Port {port} on {host} is already in use. Stop the program that has it, or choose another --port."
            ) from None
        raise OptionError(f"Cannot listen on {host}, port {port}: {error}. Check --host and --port.") from None


def _allow_many_connections() -> None:
    """The usual limit of 1,024 files would be reached before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**63, 10240)), hard))


def _address(host: str, port: int) -> str:
    """One that a browser on this machine opens, which 0.0.0.0 is not."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def notify_ready() -> None:
    """Tells systemd, where a unit of Type=notify waits for that."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        warnings.warn(f"systemd cannot be told that the server is ready (NOTIFY_SOCKET): {error}.", stacklevel=2)


def _announce(model: ServedModel, address: str, options: ServerOptions) -> None:
    if defaults := model.info.sampling_defaults | model.info.length_defaults:
        log.info("The model's sampling defaults: %s.", ", ".join(f"{key} {value}" for key, value in defaults.items()))
    if model.can_chat:
        log.info("%s", model.chat_format)
        check_parsers(model.chat_format, options.tool_call_parser, options.reasoning_parser)
    elif model.info.generates:
        warnings.warn(
            "The model has no chat template, so only completions will work. See --chat-template.", stacklevel=1
        )
    chat = f"Chat: http://{address}  " if options.ui and model.info.generates else ""
    log.info("Ready with %s. %sAPI: http://%s/v1", model.name, chat, address)
