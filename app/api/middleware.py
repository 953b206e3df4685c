"""What every request must pass, the web UI's too. Plain ASGI: Starlette's HTTP middleware would hide a disconnect."""

import base64
import hmac
import ipaddress
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nybble.app.api.body_size import MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES, too_large
from nybble.app.api.errors import ApiError

# No stranger's DNS can point these here. The last two are how a container reaches its host.
LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
IS_KEYLESS = "nybble.is_keyless"  # in the scope of a request that passed only because its route is open
# The starts of the paths that take images. The last is the web UI's.
TAKE_IMAGES = ("/v1/chat/", "/v1/responses", "/v1/messages", "/tokenize", "/api/chat", "/api/generate", "/attach")


class CheckMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None if scope["type"] == "lifespan" else self.check(scope, Headers(scope=scope))
        if not error:
            return await self.app(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        response = error.response_for(scope)
        if error.status == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="nybble", charset="UTF-8"'
        return await response(scope, receive, send)

    def check(self, scope: Scope, headers: Headers) -> ApiError | None:
        raise NotImplementedError


class HostOriginMiddleware(CheckMiddleware):
    """Any web page can make its visitor's browser call this machine, by a form, a script or a name of its own."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str]) -> None:
        super().__init__(app)
        self._hosts = {host.lower() for host in (*LOCAL_NAMES, *hosts)}
        self._origins = set(origins)

    def check(self, scope: Scope, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        if "*" not in self._hosts and not self._is_known(host):
            return ApiError(403, f"This server does not answer to the name {host[:200]!r}. See --allowed-hosts.")
        if origin and origin.partition("://")[2] != host and not {"*", origin} & self._origins:
            return ApiError(403, f"Pages from {origin[:200]!r} may not call this server. See --allowed-origins.")
        return None

    def _is_known(self, host: str) -> bool:
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            return "@" not in host and (
                name in self._hosts or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
            )
        return False


class ApiKeyMiddleware(CheckMiddleware):
    def __init__(self, app: ASGIApp, keys: Collection[str], open_paths: Collection[str]) -> None:
        super().__init__(app)
        self._keys, self._open_paths = [key.encode() for key in keys], open_paths

    def check(self, scope: Scope, headers: Headers) -> ApiError | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [text.encode("latin-1") for text in (token, headers.get("x-api-key", ""), headers.get("api-key", ""))]
        if scheme.lower() == "basic":
            with suppress(ValueError):
                offered.append(base64.b64decode(token).partition(b":")[2])
        scope[IS_KEYLESS] = not any(hmac.compare_digest(text, key) for text in offered for key in self._keys)
        if not scope[IS_KEYLESS] or scope["path"] in self._open_paths:
            return None
        message = "The API key is missing or wrong. Send it as a bearer token, or in a browser as the password."
        return ApiError(401, message, code="invalid_api_key")


class BodyLimitMiddleware(CheckMiddleware):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_bytes = 0

        async def counted() -> Message:  # a chunked body states no length
            nonlocal num_bytes
            message = await receive()
            num_bytes += len(message.get("body", b""))
            if num_bytes > _max_bytes(scope):
                raise too_large()
            return message

        await super().__call__(scope, counted, send)

    def check(self, scope: Scope, headers: Headers) -> ApiError | None:
        is_too_large = int(headers.get("content-length", 0)) > _max_bytes(scope)
        return ApiError.of(too_large()) if is_too_large else None


def _max_bytes(scope: Scope) -> int:
    return MAX_BYTES_WITH_IMAGES if scope["path"].startswith(TAKE_IMAGES) else MAX_BODY_BYTES
