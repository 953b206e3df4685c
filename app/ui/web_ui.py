"""The web UI's tabs, from Gradio's own components, on the app that serves the API. page.py is around them."""

import gradio as gr
from fastapi import FastAPI
from starlette.middleware import Middleware

from nybble.app.hosting.model_manager import ModelManager
from nybble.app.ui.access import RouteFilter
from nybble.app.ui.api.tab import ApiTab
from nybble.app.ui.chat.tab import ChatTab
from nybble.app.ui.compare.tab import CompareTab
from nybble.app.ui.models.tab import ModelsTab
from nybble.app.ui.monitor.tab import MonitorTab
from nybble.app.ui.page import sources
from nybble.app.ui.quantize.tab import QuantizeTab
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import listen

MAX_EVENTS = 1024  # at once. Gradio's 40 would make the next chat wait for a whole answer


def mount_web_ui(app: FastAPI, manager: ModelManager, may_manage: bool) -> None:
    """Without `may_manage`, visitors can chat and watch, and whatever would change the models is refused."""
    services = Services(manager, may_manage)
    app.add_route("/attach", services.attachments.upload, methods=["POST"])
    app.add_route("/ui/models", services.chats.picker.choices)
    app.add_route("/attach/calibration", services.uploads.receive, methods=["POST"])
    gr.mount_gradio_app(
        app,
        _build(services),
        "/",
        theme=_theme(),
        css=sources("web_ui.css", "*/*.css"),
        app_kwargs={"middleware": [Middleware(RouteFilter)]},
        footer_links=[],
        # Each of these would otherwise follow an environment variable, or keep what visitors send.
        ssr_mode=False,
        mcp_server=False,
        run_history=False,
        enable_monitoring=False,
    )


def _theme() -> gr.themes.Base:
    """With the browser's own fonts, and more contrast than Gradio's."""
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    colours = {
        "body_text_color_subdued": "var(--ny-dim)",
        "block_info_text_color": "var(--ny-dim)",
        "input_placeholder_color": "var(--ny-dim)",
        "button_secondary_background_fill": "light-dark(#ededf0, #3f3f46)",
        "button_secondary_background_fill_hover": "light-dark(#d4d4d8, #52525b)",
        "button_primary_background_fill": "var(--ny-accent)",
        "button_primary_background_fill_hover": "*primary_800",
        "button_primary_border_color": "var(--ny-accent)",
    }
    return theme.set(
        block_title_text_color="*neutral_800", **colours, **{f"{key}_dark": colours[key] for key in colours}
    )


def _build(services: Services) -> gr.Blocks:
    async def note_visit() -> None:
        services.history.keep_sampling()

    with gr.Blocks(title="nybble", analytics_enabled=False, fill_width=True) as blocks:
        listen([blocks.load], note_visit, queue=False)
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
