"""The routes. Those that tokenize are plain functions, so they run in a thread and no stream waits for them."""

import time
from importlib.metadata import version
from pathlib import PurePath
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import Response

from nybble.app.api.bodies import Body, ChatBody, CompletionBody
from nybble.app.api.errors import error_response, handle_errors
from nybble.app.api.replies import ChatReply, CompletionReply
from nybble.app.api.transport import Answer
from nybble.app.client import EngineClient
from nybble.errors import EngineError, RequestError


def create_api(client: EngineClient, model_name: str) -> FastAPI:
    # The interactive docs would load their scripts from another host.
    app = FastAPI(title="nybble", version=version("nybble"), docs_url=None, redoc_url=None)
    handle_errors(app)
    started = int(time.time())

    def check_name(name: str | None) -> None:
        if name and name not in (model_name, PurePath(model_name).name):
            message = f"The model {name!r} is not served here. This server has {model_name!r}."
            raise RequestError(message, "model", "model_not_found")

    def settings_of(body: Body) -> dict[str, Any]:
        check_name(body.model)
        return body.settings()

    def echo(prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return client.tokenizer.decode(prompt, skip_special_tokens=False) if client.has_tokenizer else ""

    @app.post("/v1/chat/completions")
    def chat(body: ChatBody) -> Response:
        settings = settings_of(body)
        try:
            prompt = client.tokenizer.encode_chat(body.messages, **body.template_options())
            job = client.prepare(prompt, settings, body.cache_salt)
        except RequestError as error:
            error.param = "messages" if error.param == "prompt" else error.param
            raise
        return Answer(ChatReply(client, model_name, [job]), body)

    @app.post("/v1/completions")
    def complete(body: CompletionBody) -> Response:
        settings, prompts = settings_of(body), body.prompts()
        encoded = [
            client.tokenizer.encode(each, body.add_special_tokens) if each and isinstance(each, str) else list(each)
            for each in prompts
        ]
        jobs = [client.prepare(prompt, settings, body.cache_salt) for prompt in encoded]
        echoes = [*map(echo, prompts)] if body.echo else None
        return Answer(CompletionReply(client, model_name, jobs, echoes), body)

    @app.get("/v1/models/", include_in_schema=False)
    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(model_name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_name(name)
        card = {"id": model_name, "object": "model", "created": started, "owned_by": "nybble"}
        return card | {"max_model_len": client.info.limits.max_model_len}

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        if client.failure:
            raise EngineError(client.failure)
        return {"status": "ok"}

    @app.get("/stats")
    async def stats() -> dict[str, Any]:
        return client.stats

    @app.api_route("/v1/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
    async def unknown(request: Request) -> Response:  # or the page, which has every other path, would answer
        routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        return error_response(404, f"There is no {request.method} {request.url.path}. This server has {routes}.")

    return app
