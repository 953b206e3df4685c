"""The page at `/`: a header and the message box. It needs no Gradio, and takes Gradio's tabs in once they are up."""

from functools import cache
from pathlib import Path

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from nybble.app.api.ollama.routes import PROBE_ANSWER
from nybble.app.hosting.library import short_name
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.access import HEADERS
from nybble.app.ui.formatting import format_precision, format_progress
from nybble.app.ui.markup import Html, joined, progress_bar, tag
from nybble.display import format_bytes

STATES = {
    "loading": "Loading…",
    "unloaded": "Not loaded. The next message loads it.",
    "restarting": "The engine is restarting…",
    "stopping": "The server is shutting down.",
}


def add_page(app: FastAPI, manager: ModelManager) -> None:
    async def page(_: Request) -> Response:
        status = _status(manager)
        return HTMLResponse(_page().replace("<!--status-->", status), headers=HEADERS | {"Cache-Control": "no-store"})

    async def status(_: Request) -> Response:
        loaded = sorted(hosted.entry.name for hosted in manager.loaded())
        return JSONResponse({"html": _status(manager), "models": [manager.entry.name, *loaded]})

    app.add_route("/", page)
    app.add_route("/ui/status", status)


def sources(*patterns: str) -> str:
    paths = (path for pattern in patterns for path in sorted(Path(__file__).parent.glob(pattern)))
    return "".join(path.read_text("utf-8") for path in paths)


@cache
def _page() -> str:
    """All in one reply: while libraries are being imported, each request waits for the interpreter lock."""
    probe = f'<meta name="status" content="{PROBE_ANSWER}">'  # for a probe that accepts anything, and so gets the page
    head = f"{probe}<style>{sources('page.css')}</style>"
    scripts = f"<script>{sources('page.js', 'web_ui.js', '*/*.js')}</script>"
    return sources("page.html").replace("<!--head-->", head).replace("<!--scripts-->", scripts)


def _status(manager: ModelManager) -> Html:
    """What is being served and how it is, or how far a model has loaded."""
    hosted = manager.being_loaded() or manager.current
    model, state, bar = hosted.model, hosted.state, None
    if progress := hosted.loading:
        details = f"{STATES[state]} {format_progress(progress)}" if hosted.failure else format_progress(progress)
        bar = progress_bar(progress.fraction, progress.activity)
    elif state == "ready" and model:
        precision = format_precision(model.info.weights, model.info.bits)
        details = f"{precision} · {format_bytes(hosted.stats()['weight_bytes'])} · {model.context:,} tokens of context"
    else:
        details = "Paused for a comparison" if manager.is_paused else STATES[state]
    name = tag("span.ny-name", short_name(hosted.entry.name))
    return joined(tag("span.ny-status", tag(f"i.ny-dot.{state}"), name, tag("span.ny-dim", details)), bar)
