"""The Models tab's components and events."""

import asyncio

import gradio as gr

from nybble.app.hosting.library import NEEDS_KEY, QUANTIZATIONS, STORED
from nybble.app.ui.markup import Html, joined, note, section
from nybble.app.ui.models import view
from nybble.app.ui.models.sizes import AUTOMATIC
from nybble.app.ui.models.suggestions import SUGGESTIONS
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import listen, panel, poll, pressed
from nybble.display import format_bytes
from nybble.errors import RequestError

PRECISIONS = [("Automatic", AUTOMATIC), ("As stored", STORED), *((label, key) for key, label in QUANTIZATIONS.items())]
ABOUT_PRECISION = (
    "Fewer bits take less memory and run faster. 8 bits lose next to nothing, and 4 bits lose some accuracy. "
    "The files stay as they are, and a quantized model always loads as stored."
)


class ModelsTab:
    def __init__(self, services: Services) -> None:
        self._services = services
        may_manage = services.may_manage
        with gr.Row(visible=may_manage, equal_height=True):
            with gr.Column(scale=3, min_width=300):
                precision = gr.Radio(PRECISIONS, value=AUTOMATIC, label="Load as", info=ABOUT_PRECISION)
            with gr.Column(scale=2, min_width=300), gr.Group(), gr.Row(elem_id="download"):
                name = gr.Textbox(
                    label="Download by name",
                    info="A model on Hugging Face: unquantized, GPTQ, AWQ, FP8, bitsandbytes, or GGUF with :Q4_K_M.",
                    placeholder="organization/model",
                    max_lines=1,
                )
                fetch = gr.Button("Download", size="md", scale=0, min_width=100)
        lists = panel(poll_s=1, elem_id="models")
        again = gr.Button("Check again what fits", size="sm", visible=may_manage, elem_classes="ny-small")
        poll(lists, self.draw_models, precision)
        listen([precision.input], self.draw_models, precision, lists)
        listen([lists.click], self.act_on_model, precision, lists, trigger_mode="multiple")
        listen([name.submit, fetch.click], self.download, [name, precision], [name, lists])
        listen([again.click], self.estimate_again, precision, lists)

    async def act_on_model(self, precision: str, event: gr.EventData) -> Html:
        services = self._services
        services.check_may_manage()
        action, name = pressed(event)
        match action:
            case "load":
                await services.switch.load(name, precision)
            case "unload":
                services.switch.unload(name)
            case "dismiss":
                services.switch.dismiss_failure()
            case "download":
                services.downloads.start(name)
            case "cancel":
                await services.downloads.cancel(name)
            case _:
                raise RequestError(f"There is no action {action[:40]!r}.")
        return await self.draw_models(precision)

    async def download(self, name: str, precision: str) -> tuple[str, Html]:
        self._services.check_may_manage()
        self._services.downloads.start(name)
        return "", await self.draw_models(precision)

    async def estimate_again(self, precision: str) -> Html:
        self._services.check_may_manage()
        self._services.sizes.forget()
        return await self.draw_models(precision)

    async def draw_models(self, precision: str) -> Html:
        services = self._services
        manager, switch, may_manage = services.manager, services.switch, services.may_manage
        models = await asyncio.to_thread(services.library.models)
        suggestions = SUGGESTIONS if may_manage else ()
        downloads = services.downloads.unfinished()
        services.sizes.request([*models, *suggestions])
        size_of = services.sizes.estimate
        best = view.best_of([(suggestion.name, size_of(suggestion)) for suggestion in suggestions])

        local, free = [], None
        loaded = {hosted.entry.name: hosted.entry for hosted in manager.loaded()}
        may_act = may_manage and not switch.activity
        for model in models:
            size = size_of(model)
            loaded_as = model.precision_in(loaded[model.name]) if model.name in loaded else None
            is_current, is_best = model.name == manager.entry.name, model.entry.source == best
            local.append(view.local_row(model, size, precision, loaded_as, is_current, may_act, is_best))
            if not free and size and size.free_bytes:
                memory = "GPU memory" if size.is_on_gpu else "memory"
                free = f"{format_bytes(size.free_bytes)} of {memory} is free for a model"
        present = {model.entry.source for model in models} | {download.name for download in downloads}
        suggested = [
            view.suggested_row(suggestion, size_of(suggestion), precision, suggestion.name == best)
            for suggestion in suggestions
            if suggestion.name not in present
        ]
        return joined(
            view.change_note(switch.activity, switch.failure) if may_manage else note(NEEDS_KEY),
            section("Downloads", None, [*map(view.download_row, downloads)]),
            section("On this machine", free, local),
            section("Suggestions", "Openly licensed, from the smallest to the largest", suggested),
        )
