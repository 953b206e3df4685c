"""Which of Gradio's routes visitors reach, and what their browsers may run."""

import json
import re
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nybble.app.api.errors import ApiError

TABS_PATH = "/ui/tabs"  # page.js fetches Gradio's page from here, since `/` is its own
ROUTES = re.compile(
    r"(GET|HEAD) /(|config/?|theme\.css|favicon\.ico|manifest\.json|robots\.txt)"
    r"|(GET|HEAD) /(assets|static|svelte)(/[\w.@+-]{1,200}){1,4}"  # only names that a file could have
    r"|GET /gradio_api/(info/?|app_id|queue/data|heartbeat/\w+)"
    r"|POST /gradio_api/(queue/join|run/predict|cancel|reset)",
    re.ASCII,
)
# Gradio itself needs inline scripts and eval. Handlers in attributes, which is how markup runs code, stay forbidden.
POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-inline' 'unsafe-eval'; script-src-attr 'none'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; font-src 'self' data:; object-src 'none'; "
    "frame-src 'none'; frame-ancestors 'self'; form-action 'none'; base-uri 'self'"
)
HEADERS = {"Content-Security-Policy": POLICY, "Referrer-Policy": "same-origin", "X-DNS-Prefetch-Control": "off"}


class RouteFilter:
    """Lets through only what the web UI uses. Files, uploads and proxies are not among that."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["path"] == TABS_PATH:
            scope = {**scope, "path": "/", "raw_path": b"/"}
        request, route = Request(scope, receive), f"{scope['method']} {scope['path']}"
        if not ROUTES.fullmatch(route) or "deep_link" in request.query_params:
            message = f"There is no {route[:200]}. The web UI is at /, and the API is under /v1."
            return await ApiError(404, message).response_for(scope)(scope, receive, send)
        unread: list[Message] = []
        if scope["method"] == "POST":
            try:
                body = await request.body()
                json.loads(body, object_hook=_refuse_file)
            except ClientDisconnect:
                return None
            except (ValueError, RecursionError):
                refusal = ApiError(400, "The web UI takes JSON, and no files.")
                return await refusal.response(scope["path"])(scope, receive, send)
            unread.append({"type": "http.request", "body": body})

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        return await self._app(scope, receive_again, send_with_policy)


def _refuse_file(value: dict[str, Any]) -> dict[str, Any]:
    """Gradio would copy or download whatever such an object names, in the value of any component."""
    if "path" in value:
        raise ValueError
    return value
