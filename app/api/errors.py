"""Every error, in the error shape of the API that was called."""

import html
import json
import logging
import traceback
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import Scope

from nybble.app.hosting.engine_process import UnavailableError
from nybble.errors import NybbleError, RequestError

log = logging.getLogger(__name__)

STATUS_OF_CODE = {
    "permission_denied": 403,
    "model_not_found": 404,
    "request_timeout": 408,
    "request_too_large": 413,
    "rate_limit_exceeded": 429,
}
RETRY_AFTER_S = {429: 1, 503: 5}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
PAGE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    '<meta name="viewport" content="width=device-width"><title>nybble</title>'
    '<main style="max-width: 32em; margin: 20vh auto; padding: 0 1em; font: 16px/1.5 system-ui">'
    '<h1>nybble</h1><p>{message}</p><p><a href="{href}">{action}</a></p></main></html>'
)
SIGN_IN = "This server needs its API key. Give it as the password, with any user name."


class ApiError(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, RequestError):
            return cls(STATUS_OF_CODE.get(error.code or "", 400), str(error), error.param, error.code)
        if isinstance(error, NybbleError):
            return cls(503 if isinstance(error, UnavailableError) else 500, str(error))
        # Without the error's own text, which may quote a prompt.
        log.error(
            "A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        )
        return cls(500, f"The server failed with {type(error).__name__}. Its log shows where.")

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        message = self.message
        if self.code == "context_length_exceeded":  # Claude Code shortens its history when it reads these words
            message = f"prompt is too long: {message}"
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.message}

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/api/"):
            return self.for_ollama()
        return self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()

    def response(self, path: str) -> Response:
        headers = {"Retry-After": str(RETRY_AFTER_S[self.status])} if self.status in RETRY_AFTER_S else {}
        # Escaped to ASCII, since a message may quote text that is not valid Unicode.
        return Response(json.dumps(self.body(path)), self.status, headers, "application/json")

    def response_for(self, scope: Scope) -> Response:
        """A page, where a person has opened the address in a browser."""
        if scope.get("method") != "GET" or not Headers(scope=scope).get("accept", "").startswith("text/html"):
            return self.response(scope["path"])
        if self.status == 401:
            return HTMLResponse(PAGE.format(message=SIGN_IN, href="", action="Sign in"), self.status)
        href, action = ("/", "Open the web UI") if self.status == 404 else ("", "Try again")
        return HTMLResponse(PAGE.format(message=html.escape(self.message), href=href, action=action), self.status)
