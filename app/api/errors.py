"""Every refusal in OpenAI's error shape."""

import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from nybble.errors import EngineError, RequestError


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    # Escaped to ASCII, since a message may quote text that is not valid Unicode.
    return Response(json.dumps(error_body(status, message, param, code)), status, media_type="application/json")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(404 if error.code == "model_not_found" else 400, str(error), error.param, error.code)

    @app.exception_handler(EngineError)
    async def unavailable(_: Request, error: EngineError) -> Response:
        return error_response(503, str(error))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, f"{error.detail}: {request.method} {request.url.path}")

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        field = next((part for part in first["loc"][1:2] if isinstance(part, str)), None)
        if field is None:
            return error_response(400, "The body must be a JSON object, sent as Content-Type: application/json.")
        if field == "prompt" and first["type"] != "missing":
            return error_response(400, "prompt must be text, a list of token ids, or a list of either.", field)
        return error_response(400, f"{field}: {first['msg']}.", field)
