"""The Compare tab's components and events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from nybble.app.hosting.library import NEEDS_KEY, QUANTIZATIONS, STORED, short_name
from nybble.app.ui.background import Background
from nybble.app.ui.compare import view
from nybble.app.ui.compare.comparison import ModelComparison, Side, compare
from nybble.app.ui.markup import note
from nybble.app.ui.quantize.reports import original_of
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import listen, panel, whole_number
from nybble.errors import RequestError

PRECISIONS = {STORED: "As stored", **QUANTIZATIONS}
USUAL_PRECISIONS = {"A": STORED, "B": "int4"}
PROMPT = "Explain in three sentences why the sky is blue."
MAX_TOKENS = 512
REDRAW_S = 0.3


class CompareTab:
    def __init__(self, services: Services, tab: gr.Tab) -> None:
        self._services, self._running = services, services.comparisons
        may_manage = services.may_manage
        choices = []
        with gr.Column(visible=may_manage):
            with gr.Row():
                for letter, usual in USUAL_PRECISIONS.items():
                    with gr.Column(min_width=300), gr.Row():
                        choices += [_model(letter), _precision(letter, usual)]
            with gr.Row():
                prompt = gr.Textbox(PROMPT, label="Prompt", max_lines=8, scale=3, min_width=280)
                length = gr.Slider(1, MAX_TOKENS, 96, step=1, label="Tokens to write", min_width=200, buttons=[])
            start, stop = gr.Button("Run both", variant="primary"), gr.Button("Stop comparing", visible=False)
        result = panel(value=note(view.BEFORE if may_manage else NEEDS_KEY), elem_id="comparison")
        served = gr.Textbox(visible=False)  # when the choices were last offered
        listen([tab.select], self.offer_models, [served, *choices], [served, *choices])
        for model, precision in (choices[:2], choices[2:]):
            listen([model.input], self.offer_precisions, [model, precision], precision, trigger_mode="always_last")
        listen([start.click, prompt.submit], self.run_both, [prompt, length, *choices], [result, start, stop])
        listen([stop.click], self.stop_comparing, None, [start, stop])

    async def offer_models(self, served_before: str, *chosen: Any) -> list[Any]:
        """The served model against its original. A visitor's own choice stays until another model is served."""
        models = await asyncio.to_thread(self._services.library.models)
        names = [model.name for model in models if not model.stored.pools]
        served = self._services.manager.entry.name
        original = await asyncio.to_thread(original_of, served, models)
        if served != served_before:
            chosen = (None, USUAL_PRECISIONS["A"], None, USUAL_PRECISIONS["B"])
        changes: list[Any] = [served]
        for (name, precision), usual in ((chosen[:2], original), (chosen[2:], served)):
            name = next((candidate for candidate in (name, usual, served, *names) if candidate in names), None)
            changes.append(gr.update(choices=[(short_name(known), known) for known in names], value=name))
            changes.append(await self.offer_precisions(name, precision))
        return changes

    async def offer_precisions(self, name: str | None, precision: str) -> Any:
        is_quantized = name and (await asyncio.to_thread(self._services.library.find, name)).is_quantized
        return gr.update(value=STORED if is_quantized else precision, interactive=not is_quantized)

    async def run_both(self, request: gr.Request, prompt: str, length: object, *chosen: Any) -> AsyncIterator[Any]:
        services = self._services
        services.check_may_manage()
        prompt = str(prompt or "")
        if not prompt.strip():
            raise RequestError("Type a prompt first.")
        max_tokens = whole_number(length, "Tokens to write", 1, MAX_TOKENS)
        entries, sides = [], []
        for name, precision in (chosen[:2], chosen[2:]):
            entries.append((await asyncio.to_thread(services.library.find, name)).at(precision))
            sides.append(Side(f"{short_name(name)}, as {QUANTIZATIONS.get(precision, 'stored')}"))
        if self._running:
            raise RequestError("Another comparison is under way. Try again when it is done.")
        comparison = ModelComparison(sides)
        work = Background(compare(services.manager, entries, prompt, max_tokens, comparison))
        self._running[request.session_hash] = work
        try:
            buttons = gr.update(visible=False), gr.update(visible=True)
            while work.is_running:  # Gradio notices a closed tab only between two yields
                yield view.drawn(comparison, is_running=True), *buttons
                buttons = gr.skip(), gr.skip()
                await work.wait(REDRAW_S)
            ending = work.failure or ("Stopped before the end." if work.was_stopped else None)
            yield view.drawn(comparison, False, ending), gr.update(visible=True), gr.update(visible=False)
        finally:
            del self._running[request.session_hash]
            await work.stop()

    async def stop_comparing(self, request: gr.Request) -> tuple[Any, Any]:
        """It also brings the first button back to a tab whose connection broke."""
        if work := self._running.get(request.session_hash):
            await work.stop()
        return gr.update(visible=True), gr.update(visible=False)


def _model(letter: str) -> gr.Dropdown:
    return gr.Dropdown([], label=f"Model {letter}", filterable=False, scale=5, min_width=260)


def _precision(letter: str, value: str) -> gr.Dropdown:
    choices = [(label, key) for key, label in PRECISIONS.items()]
    return gr.Dropdown(choices, value=value, label=f"Load {letter} as", filterable=False, scale=2, min_width=130)
