"""`--api-key`. Plain ASGI, because Starlette's HTTP middleware would hide a client's disconnect."""

import base64
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from nybble.app.api.errors import error_response

OPEN_PATHS = ("/health",)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._has_key(Headers(scope=scope)):
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        message = "The API key is missing or wrong. Send it as a bearer token, or in a browser as the password."
        response = error_response(401, message, code="invalid_api_key")
        response.headers["WWW-Authenticate"] = 'Basic realm="nybble", charset="UTF-8"'
        return await response(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [text.encode("latin-1") for text in (token, headers.get("x-api-key", ""), headers.get("api-key", ""))]
        if scheme.lower() == "basic":
            with suppress(ValueError):
                offered.append(base64.b64decode(token).partition(b":")[2])
        return any(hmac.compare_digest(each, self._key) for each in offered)
