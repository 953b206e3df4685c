"""The routes, and their OpenAPI description."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route

from nybble.app.api import tokenization
from nybble.app.api.admission import Admission
from nybble.app.api.errors import ApiError
from nybble.app.api.messages import MessagesBody
from nybble.app.api.middleware import IS_KEYLESS
from nybble.app.api.ollama.models import OllamaModels
from nybble.app.api.ollama.routes import ANSWERS, add_ollama_routes
from nybble.app.api.protocol import DetokenizeBody, Json, RequestBody, TokenizeBody
from nybble.app.api.responses import ResponsesBody
from nybble.app.api.service import ALL_REPLIES, REPLIES, Service
from nybble.app.api.transport import Handler, RequestHandler, ResponseWriter
from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.model_manager import ModelManager
from nybble.errors import EngineError, NybbleError, RequestError

SCHEMAS = "#/components/schemas/"
RENDER_PATHS = [f"{path}/render" for path in REPLIES]
TOKEN_ROUTES: dict[str, tuple[type[RequestBody], Callable[..., Json]]] = {
    "/tokenize": (TokenizeBody, tokenization.tokenize),
    "/detokenize": (DetokenizeBody, tokenization.detokenize),
    "/v1/messages/count_tokens": (MessagesBody, tokenization.count_tokens),
    "/v1/responses/input_tokens": (ResponsesBody, tokenization.count_tokens),
    **{f"{path}/render": (reply.BODY, tokenization.render) for path, reply in REPLIES.items()},
}


def create_api(manager: ModelManager, admission: Admission, keyless_admission: Admission, may_manage: bool) -> FastAPI:
    # The interactive docs would load their scripts from another host.
    app = FastAPI(title="nybble", version=version("nybble"), docs_url=None, redoc_url=None)
    # Callers of the router's open routes take nothing from those who have the key.
    service, keyless_service = Service(manager), Service(manager)
    ollama_models = OllamaModels(manager, may_manage)

    async def generate(path: str, body: RequestBody, writer: ResponseWriter) -> None:
        entry = await ollama_models.entry_in_store(body.model)
        async with service.open(ALL_REPLIES[path], body, writer.num_bytes, entry) as reply:
            if reply.is_streamed:
                return await writer.stream(reply)
            await service.finish(reply)
        return await writer.json(reply.whole)

    async def describe(path: str, body: RequestBody, writer: ResponseWriter) -> None:
        if path in RENDER_PATHS and manager.entry_named(body.model) != manager.entry:  # these may need no key
            raise RequestError(f"Only the current model, {manager.entry.name!r}, renders prompts.", "model")
        model = await manager.described(await ollama_models.entry_in_store(body.model) or body.model)
        await writer.json(partial(TOKEN_ROUTES[path][1], model, body), body.has_images)

    kinds: dict[type[RequestBody], None] = {}

    def add_route(path: str, kind: type[RequestBody], handler: Handler, method: str = "POST") -> None:
        async def route(request: Request) -> Response:  # FastAPI would parse the body in the event loop, unbounded
            if request.scope.get(IS_KEYLESS):
                return RequestHandler(keyless_service, keyless_admission, kind, handler)
            return RequestHandler(service, admission, kind, handler)

        body = {"required": True, "content": {"application/json": {"schema": {"$ref": SCHEMAS + kind.__name__}}}}
        name = path.removeprefix("/v1")[1:].replace("/", "_")
        app.add_api_route(path, route, methods=[method], name=name, openapi_extra={"requestBody": body})
        kinds[kind] = None

    for path, reply in ALL_REPLIES.items():
        add_route(path, reply.BODY, partial(generate, path))
    for path, (kind, _) in TOKEN_ROUTES.items():
        add_route(path, kind, partial(describe, path))
    add_ollama_routes(app, add_route, service, ollama_models)
    _add_reports(app, manager)
    _describe_bodies(app, kinds)
    _handle_errors(app)
    return app


def _add_reports(app: FastAPI, manager: ModelManager) -> None:
    started = int(time.time())

    async def model_card(entry: ModelEntry, name: str) -> Json:
        served = manager.served(entry)
        if entry == manager.entry:
            served = None
            with suppress(EngineError):  # its folder has changed, and does not load. A request gets the reason.
                served = await manager.described()
        context = served.context if served else None
        card = {"id": name, "object": "model", "created": started, "owned_by": "nybble", "max_model_len": context}
        return card | {"parent": entry.name} if entry.adapter_called(name) else card

    @app.get("/v1/models/", include_in_schema=False)
    @app.get("/v1/models")
    async def models() -> Json:
        others = [entry for entry in manager.catalog.entries() if entry.name != manager.entry.name]
        listed = [await model_card(entry, name) for entry in (manager.entry, *others) for name in entry.listed_names]
        return {"object": "list", "data": listed}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        entry = manager.entry_named(name)
        adapter = entry.adapter_called(name)
        return await model_card(entry, adapter.lora_name if adapter else entry.name)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return tokenization.tokenizer_info(await manager.described())

    @app.head("/health", include_in_schema=False, response_model=None)
    @app.get("/health", response_model=None)
    async def health() -> Json | Response:
        problem = manager.problem
        return ApiError(503, problem).response("/health") if problem else {"status": "ok"}

    @app.get("/stats")
    async def stats() -> Json:
        current, *others = manager.all_stats()
        return current | {"other_models": others}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(manager.metrics.exposition(manager.all_stats()), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _describe_bodies(app: FastAPI, kinds: Iterable[type[RequestBody]]) -> None:
    without_bodies = app.openapi

    def with_bodies() -> Json:
        models: Any = [(kind, "validation") for kind in kinds]
        spec, schemas = without_bodies(), models_json_schema(models, ref_template=SCHEMAS + "{model}")[1]["$defs"]
        spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return spec

    app.openapi = with_bodies  # type: ignore[method-assign]


def _handle_errors(app: FastAPI) -> None:
    known = defaultdict[str, set[str]](set)
    for route in app.router.routes:
        if isinstance(route, Route):
            known[route.path].update(route.methods or ())

    async def refuse(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if not isinstance(error, HTTPException):
            return ApiError.of(error).response(path)
        posts, listing = (ANSWERS, "/api/tags") if path.startswith("/api/") else (ALL_REPLIES, "/v1/models")
        listed = ", ".join(f"POST {known_path}" for known_path in posts)
        message = f"There is no {request.method} {path[:200]}. This server has {listed} and GET {listing}."
        response = ApiError(405 if path in known else error.status_code, message).response(path)
        if path in known:
            response.headers["Allow"] = ", ".join(sorted(known[path]))
        return response

    async def unknown() -> Response:
        raise HTTPException(404)

    app.add_exception_handler(NybbleError, refuse)
    app.add_exception_handler(HTTPException, refuse)
    # Or the web UI, which has every other path, would answer.
    for path in ("/v1/{rest:path}", "/api/{rest:path}", *known):
        app.add_api_route(path, unknown, methods=["GET", "POST", "PUT", "PATCH", "DELETE"], include_in_schema=False)
