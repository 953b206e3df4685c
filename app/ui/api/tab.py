"""The API tab's components and events."""

import base64
from contextlib import suppress
from typing import Any

import gradio as gr
from starlette.requests import Request

from nybble.app.api.middleware import IS_KEYLESS
from nybble.app.hosting.library import short_name
from nybble.app.hosting.served import ServedModel
from nybble.app.ui.api.recipes import RECIPES, Recipe, Target
from nybble.app.ui.markup import Content, Html, joined, note, tag
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import listen, panel, poll

NOTHING_LOADED = "No model is loaded yet. Its lines appear here once it is."
TASKS = {"completion": "has no chat template", "embed": "makes embeddings", "score": "ranks documents"}


class ApiTab:
    def __init__(self, services: Services, tab: gr.Tab) -> None:
        self._manager = services.manager
        with gr.Row(equal_height=True):
            clients = [recipe.client for recipe in RECIPES]
            client = gr.Radio(clients, value=clients[0], label="Client", scale=3, min_width=300)
            model = gr.Dropdown([], label="Model to call", filterable=False, scale=2, min_width=300)
        lines = panel(poll_s=1, watched=["model", "state"], elem_id="api")
        poll(lines, self.draw_lines, [client, model], [lines, model])
        listen(
            [tab.select, client.input, model.input],
            self.draw_lines,
            [client, model],
            [lines, model],
            trigger_mode="always_last",
        )

    async def draw_lines(self, request: gr.Request, client: str, name: str | None) -> tuple[Html, Any]:
        manager = self._manager
        served = filter(None, (hosted.model for hosted in (manager.current, *manager.loaded())))
        models = {name: model for model in served for name in model.entry.listed_names}
        name = name if name in models else next(iter(models), None)
        choices = gr.update(choices=[(short_name(known), known) for known in models], value=name)
        if name is None:
            return note(NOTHING_LOADED), choices
        assert request.request
        model = models[name]
        target = Target(_address(request.request), _own_key(request.request), name, _task(model), model.context)
        return _drawn(next((recipe for recipe in RECIPES if recipe.client == client), RECIPES[0]), target), choices


def _address(request: Request) -> str:
    """As the browser has it, which behind a proxy is not where the server listens."""
    return request.headers.get("origin") or str(request.base_url).removesuffix("/")


def _own_key(request: Request) -> str | None:
    """The password that this visitor's browser has sent. The web UI is never told the server's keys."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and request.scope.get(IS_KEYLESS) is False:
        with suppress(ValueError):
            return base64.b64decode(token).partition(b":")[2].decode()
    return None


def _task(model: ServedModel) -> str:
    if model.info.pooling:
        return model.info.pooling.config.task
    return "chat" if model.can_chat else "completion"


def _drawn(recipe: Recipe, target: Target) -> Html:
    name = short_name(target.model)
    if target.task not in recipe.tasks:
        return note(f"{recipe.client} cannot use {name}, which {TASKS[target.task]}. Choose curl, or another model.")
    about = recipe.about + (" The lines hold the key that you signed in with." if target.key else "")
    copy = tag("button.ny-button.primary", "Copy", type="button", data_copy="", aria_live="polite")
    code = tag("code", _with_key_blurred(recipe.write(target), target.key))
    cramped = (
        f"{recipe.client} needs a context of at least {recipe.min_context:,} tokens, and {name} has "
        f"{target.context:,}. Load a model that calls tools and has a longer one."
    )
    addresses = f"OpenAI's API is at {target.url}/v1. Anthropic's and Ollama's are at {target.url}."
    return joined(
        note(cramped, "warn") if target.context < recipe.min_context else None,
        tag(
            "div.ny-rows",
            tag("div.ny-row", tag("div.ny-about", about), tag("div.ny-actions", copy)),
            tag("pre.ny-lines", code, tabindex=0, role="region", aria_label=f"Lines for {recipe.client}"),
        ),
        tag("p.ny-dim", addresses),
    )


def _with_key_blurred(text: str, key: str | None) -> Content:
    """For whoever else sees the screen. A copy has the key itself."""
    first, *rest = text.split(key) if key else [text]
    return first, [(tag("span.ny-secret", key), piece) for piece in rest]
