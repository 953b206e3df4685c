"""The web UI: six tabs from Gradio's own components, on the app that serves the API."""

from pathlib import Path

import gradio as gr
from fastapi import FastAPI
from starlette.middleware import Middleware

from nybble.app.api.ollama.routes import PROBE_ANSWER
from nybble.app.hosting.library import short_name
from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.access import RouteFilter
from nybble.app.ui.api.tab import ApiTab
from nybble.app.ui.chat.tab import ChatTab
from nybble.app.ui.compare.tab import CompareTab
from nybble.app.ui.formatting import format_precision
from nybble.app.ui.markup import Html, tag
from nybble.app.ui.models.tab import ModelsTab
from nybble.app.ui.monitor.tab import MonitorTab
from nybble.app.ui.quantize.tab import QuantizeTab
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import panel, poll
from nybble.display import format_bytes

ICON = (
    '<link rel="icon" href="data:image/svg+xml,%3Csvg xmlns=%22http://www.w3.org/2000/svg%22 viewBox=%220 0 9 9%22%3E'
    '%3Cpath fill=%22%23f97316%22 d=%22M0 0h4v4H0zM5 0h4v4H5zM0 5h4v4H0zM5 5h4v4H5z%22/%3E%3C/svg%3E">'
)  # four bits
PROBE = f'<meta name="status" content="{PROBE_ANSWER}">'  # for a probe that accepts anything, and so gets the page
MAX_EVENTS = 1024  # at once. Gradio's 40 would make the next chat wait for a whole answer
STATES = {
    "loading": "Loading a model…",
    "unloaded": "Not loaded. The next message loads it.",
    "restarting": "The engine is restarting…",
    "stopping": "The server is shutting down.",
}


def mount_web_ui(app: FastAPI, manager: ModelManager, may_manage: bool) -> None:
    """Without `may_manage`, visitors can chat and watch, and whatever would change the models is refused."""
    services = Services(manager, may_manage)
    scripts = [_sources(pattern) for pattern in ("web_ui.js", "attachments.js", "*/*.js")]
    app.add_route("/attach", services.attachments.upload, methods=["POST"])
    gr.mount_gradio_app(
        app,
        _build(services),
        "/",
        theme=_theme(),
        css=_sources("web_ui.css") + _sources("*/*.css"),
        head=f"{ICON}{PROBE}<script>{''.join(scripts)}</script>",
        app_kwargs={"middleware": [Middleware(RouteFilter)]},
        footer_links=[],
        # Each of these would otherwise follow an environment variable, or keep what visitors send.
        ssr_mode=False,
        mcp_server=False,
        run_history=False,
        enable_monitoring=False,
    )


def _sources(pattern: str) -> str:
    return "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob(pattern)))


def _theme() -> gr.themes.Base:
    """With the browser's own fonts, and small print that is darker than Gradio's."""
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    return theme.set(body_text_color_subdued="*neutral_500", block_title_text_color="*neutral_800")


def _build(services: Services) -> gr.Blocks:
    async def draw_header() -> Html:
        services.history.keep_sampling()
        return _header(services.manager, is_comparing=bool(services.comparisons))

    with gr.Blocks(title="nybble", analytics_enabled=False, fill_width=True) as blocks:
        header = panel(poll_s=1, watched=["model", "state", "weight_bytes"], value=_header(), elem_id="header")
        poll(header, draw_header)
        with gr.Tabs(elem_id="tabs"):
            with gr.Tab("Chat"):
                ChatTab(services, blocks)
            with gr.Tab("Models"):
                ModelsTab(services)
            with gr.Tab("Quantize") as tab:
                QuantizeTab(services, tab)
            with gr.Tab("Compare") as tab:
                CompareTab(services, tab)
            with gr.Tab("Monitor"):
                MonitorTab(services)
            with gr.Tab("API") as tab:
                ApiTab(services, tab)
    blocks.max_threads = MAX_EVENTS
    blocks.queue(api_open=False)
    # Gradio would look for work a thousand times a second, which takes a tenth of a core from an idle server.
    blocks._queue.sleep_when_free = 0.025
    blocks._queue.progress_update_sleep_when_free = 1
    return blocks


def _header(manager: ModelManager | None = None, is_comparing: bool = False) -> Html:
    """The line above the tabs: what is being served, and how it is."""
    offline = tag("span.ny-offline", "The server does not answer. Trying again…")
    return tag("div.ny-header", tag("h1", "nybble"), _status(manager, is_comparing) if manager else None, offline)


def _status(manager: ModelManager, is_comparing: bool) -> Html:
    model, state = manager.current.model, manager.current.state
    if state == "ready" and model:
        precision, stats = format_precision(model.info.weights, model.info.bits), manager.current.stats()
        details = f"{precision} · {format_bytes(stats['weight_bytes'])} · {model.context:,} tokens of context"
    elif state == "unloaded" and is_comparing:
        details = "Paused for a comparison"
    else:
        details = STATES.get(state, state)
    name = None if state == "loading" else tag("span.ny-name", short_name(manager.entry.name))
    sees = "ny-sees" if name and model and model.can_see else ""  # the chat then offers to add images
    return tag(f"span.ny-status.{sees}", tag(f"i.ny-dot.{state}"), name, tag("span.ny-dim", details), role="status")
