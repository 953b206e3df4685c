"""Ollama's routes."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from nybble.app.api.errors import ApiError
from nybble.app.api.ollama.cards import running_card, show_card, tag_card
from nybble.app.api.ollama.embeddings import OllamaEmbeddingsReply, OllamaEmbedReply, OllamaPoolingBody
from nybble.app.api.ollama.models import OllamaModels
from nybble.app.api.ollama.protocol import OllamaBody, OllamaModelBody
from nybble.app.api.ollama.replies import NDJSON, OllamaChatReply, OllamaGenerateReply, OllamaReply, json_lines
from nybble.app.api.protocol import Json
from nybble.app.api.service import Service
from nybble.app.api.transport import ResponseWriter
from nybble.app.hosting.hosted import HostedModel
from nybble.app.hosting.model_manager import ModelManager
from nybble.errors import RequestError

OLLAMA_VERSION = "0.15.0"  # clients compare it before they use a feature
PROBE_ANSWER = "Ollama is running"
Answer = type[OllamaReply | OllamaEmbedReply | OllamaEmbeddingsReply]
ANSWERS: dict[str, Answer] = {
    "/api/chat": OllamaChatReply,
    "/api/generate": OllamaGenerateReply,
    "/api/embed": OllamaEmbedReply,
    "/api/embeddings": OllamaEmbeddingsReply,
}
NO_NEW_MODELS = "This server does not create, copy or push models. Do that in Ollama, whose store it then serves."
REFUSED = dict.fromkeys(["/api/create", "/api/copy", "/api/push", "/api/blobs/{digest}"], NO_NEW_MODELS)


class ProbeMiddleware:
    """Clients ask `/` whether Ollama runs. Where there is a web UI, it answers all who take HTML."""

    def __init__(self, app: ASGIApp, has_web_ui: bool) -> None:
        self._app = app
        self._page_types = ("text/html", "*/*") if has_web_ui else ("text/html",)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == "/" and scope.get("method") in ("GET", "HEAD"):
            accepted = Headers(scope=scope).get("accept", "")
            if not any(kind in accepted for kind in self._page_types):
                return await PlainTextResponse(PROBE_ANSWER)(scope, receive, send)
        return await self._app(scope, receive, send)


def add_ollama_routes(app: FastAPI, add_route: Callable[..., None], service: Service, models: OllamaModels) -> None:
    """`add_route` takes a path, the kind of its body and a handler."""
    manager = service.manager
    showing = ThreadPoolExecutor(1)  # each may build a tokenizer, which takes seconds and much memory

    async def show(body: OllamaModelBody, writer: ResponseWriter) -> None:
        model = await models.find(body.model_name())
        card = await asyncio.wrap_future(showing.submit(show_card, model, manager.served(model.entry), body.verbose))
        await writer.json(lambda: card)

    async def delete(body: OllamaModelBody, writer: ResponseWriter) -> None:
        await models.delete(body.model_name())
        await writer.json(lambda: {"status": "success"})

    for path, reply in ANSWERS.items():
        add_route(path, reply.BODY, partial(_answer, service, models, reply))
    add_route("/api/show", OllamaModelBody, show)
    add_route("/api/pull", OllamaModelBody, partial(_pull, models))
    add_route("/api/delete", OllamaModelBody, delete, "DELETE")
    for path, message in REFUSED.items():
        app.add_api_route(path, _refusal(message), methods=["POST", "HEAD"], include_in_schema=False)

    @app.head("/api/tags", include_in_schema=False)
    @app.get("/api/tags")
    async def ollama_tags() -> Json:
        listed = await models.listed()
        return {"models": await asyncio.to_thread(lambda: [*map(tag_card, listed)])}

    @app.get("/api/ps")
    async def ollama_ps() -> Json:
        listed = {model.entry.name: model for model in reversed(await models.listed())}  # names, and not aliases
        cards = {name: await asyncio.to_thread(tag_card, listed[name]) for name in _loaded(manager) if name in listed}
        return {
            "models": [running_card(cards[name], hosted) for name, hosted in _loaded(manager).items() if name in cards]
        }

    @app.head("/api/version", include_in_schema=False)
    @app.get("/api/version")
    async def ollama_version() -> Json:
        return {"version": OLLAMA_VERSION, "nybble_version": version("nybble")}


def _loaded(manager: ModelManager) -> dict[str, HostedModel]:
    """The last used comes first."""
    return {hosted.entry.name: hosted for hosted in reversed(manager.loaded())}


def _refusal(message: str) -> Callable[[], None]:
    def refuse() -> None:
        raise RequestError(message)

    return refuse


async def _answer(
    service: Service, models: OllamaModels, kind: Answer, body: OllamaBody | OllamaPoolingBody, writer: ResponseWriter
) -> None:
    manager, keep_alive_s = service.manager, body.keep_alive_s()
    entry = await models.entry_named(body.model)

    def keep_alive() -> None:
        if keep_alive_s is not None:
            manager.hosted(entry).keep_alive_s = keep_alive_s

    if not body.is_empty:
        async with service.open(kind, body, writer.num_bytes, entry if body.model else None) as reply:
            keep_alive()
            if reply.is_streamed:
                return await writer.stream(reply)
            await service.finish(reply)
        return await writer.json(reply.whole)
    if keep_alive_s != 0:
        async with manager.use(entry):
            keep_alive()
    else:
        keep_alive()
        await manager.unload_if_due()  # or else once its requests have finished
    reason = "unload" if keep_alive_s == 0 else "load"
    return await writer.json(partial(kind.empty, body.model or entry.name, reason))


async def _pull(models: OllamaModels, body: OllamaModelBody, writer: ResponseWriter) -> None:
    last: Json = {}

    async def lines() -> AsyncGenerator[str, None]:
        nonlocal last
        async for last in reports:
            yield json_lines([last])

    def closing(error: ApiError | None) -> str:
        return json_lines([error.for_ollama()] if error else [])

    async with aclosing(await models.start_pull(body.model_name())) as reports:
        if body.stream:
            return await writer.events(NDJSON, lines(), lambda: json_lines([last]), closing)
        async for _ in lines():
            pass
    return await writer.json(lambda: last)
