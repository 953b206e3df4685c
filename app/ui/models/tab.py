"""The Models tab's components and events."""

import asyncio
from typing import Any

import gradio as gr

from nybble.app.hosting.library import NEEDS_KEY, QUANTIZATIONS, STORED, short_name
from nybble.app.ui.markup import Html, joined, note, section, tag
from nybble.app.ui.models import view
from nybble.app.ui.models.listing import Listing, is_ours, read_listing
from nybble.app.ui.models.sizes import AUTOMATIC
from nybble.app.ui.models.suggestions import SUGGESTIONS
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import listen, panel, poll, pressed
from nybble.display import format_bytes, format_count
from nybble.errors import RequestError

PRECISIONS = [("Automatic", AUTOMATIC), ("As stored", STORED), *((label, key) for key, label in QUANTIZATIONS.items())]
ABOUT_PRECISION = (
    "Fewer bits take less memory and run faster. 8 bits lose next to nothing, and 4 bits lose some accuracy. "
    "The files stay as they are, and a quantized or embedding model loads as stored."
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
                    info="A name or an address on Hugging Face. Of a GGUF repository, you then choose a file.",
                    placeholder="organization/model",
                    max_lines=1,
                )
                fetch = gr.Button("Download", size="md", scale=0, min_width=100)
        lists = panel(poll_s=1, elem_id="models")
        again = gr.Button("Check again what fits", size="sm", visible=may_manage, elem_classes="ny-small")
        asked = panel(elem_id="removal")
        poll(lists, self.draw_models, precision)
        listen([precision.input], self.draw_models, precision, lists)
        listen([lists.click, asked.click], self.act_on_model, precision, [lists, asked], trigger_mode="multiple")
        listen([name.submit, fetch.click], self.download, [name, precision], lists)
        listen([again.click], self.estimate_again, precision, lists)

    async def act_on_model(self, precision: str, event: gr.EventData) -> tuple[Html, Any]:
        services = self._services
        services.check_may_manage()
        action, name = pressed(event)
        asked: Any = gr.skip()
        match action:
            case "load":
                await services.switch.load(name, precision)
            case "unload":
                services.switch.unload(name)
            case "ask":
                asked = await asyncio.to_thread(self._removal_question, name)
            case "remove":
                services.switch.remove(services.remover, (await asyncio.to_thread(self._listing)).find(name))
                services.downloads.dismiss_finished(name)
            case "dismiss":
                services.switch.dismiss_failure()
            case "download":
                services.downloads.start(name)
            case "cancel":
                await services.downloads.cancel(name)
            case _:
                raise RequestError(f"There is no action {action[:40]!r}.")
        return await self.draw_models(precision), asked

    async def download(self, name: str, precision: str) -> Html:
        """The name stays in its box, where a slip can be mended."""
        self._services.check_may_manage()
        self._services.downloads.start(name)
        return await self.draw_models(precision)

    async def estimate_again(self, precision: str) -> Html:
        self._services.check_may_manage()
        self._services.sizes.forget()
        return await self.draw_models(precision)

    async def draw_models(self, precision: str) -> Html:
        services = self._services
        switch, sizes, may_manage = services.switch, services.sizes, services.may_manage
        listing = await asyncio.to_thread(self._listing)
        suggestions = SUGGESTIONS if may_manage else ()
        sizes.request([*(model for model in listing.models if model.name not in listing.missing_bases), *suggestions])
        best = view.best_of([(suggestion.name, sizes.estimate(suggestion)) for suggestion in suggestions])
        present = {model.stored.name for model in listing.models}
        begun = {*present, *services.downloads.running(), *(model.name for model in listing.unusable)}
        suggested = [
            view.suggested_row(suggestion, sizes.estimate(suggestion), precision, suggestion.name == best)
            for suggestion in suggestions
            if suggestion.name not in begun
        ]
        return joined(
            view.change_note(switch.activity, switch.failure, switch.outcome) if may_manage else note(NEEDS_KEY),
            tag("div.ny-downloads", self._downloads(present) if may_manage else None),
            section("On this machine", self._totals(listing), self._local_rows(listing, precision, best)),
            section("Suggestions", "Openly licensed, from the weakest to the strongest", suggested),
        )

    def _listing(self) -> Listing:
        services = self._services
        return read_listing(services.manager.catalog, services.library, services.may_manage)

    def _downloads(self, present: set[str]) -> list[Html]:
        downloads, manager = self._services.downloads, self._services.manager
        loadable = present - {hosted.entry.name for hosted in manager.loaded()}
        rows = [view.download_row(one, one.listed_name in loadable) for one in downloads.all() if not one.files]
        choices = (view.file_rows(one, present, downloads.running()) for one in downloads.all() if one.files)
        return [section("Downloads", None, rows), *(section("GGUF files", None, files) for files in choices)]

    def _local_rows(self, listing: Listing, precision: str, best: str | None) -> list[Html]:
        services = self._services
        manager, models_dir = services.manager, services.manager.catalog.models_dir
        loaded = {hosted.entry.name: hosted.entry for hosted in manager.loaded()}
        rows = []
        for model in listing.models:
            standing = view.Standing(
                loaded_as=model.precision_in(loaded[model.name]) if model.name in loaded else None,
                is_current=model.name == manager.entry.name,
                is_best=model.entry.source == best,
                missing_base=listing.missing_bases.get(model.name),
                may_manage=services.may_manage,
                is_ours=is_ours(model.stored, models_dir),
            )
            rows.append(view.local_row(model, services.sizes.estimate(model), precision, standing))
        running = services.downloads.running()
        unusable = [model for model in listing.unusable if model.name not in running]
        return [*rows, *(view.unusable_row(model, is_ours(model, models_dir)) for model in unusable)]

    def _totals(self, listing: Listing) -> str:
        num_bytes = sum(model.stored.size_bytes for model in listing.models)
        parts = [f"{format_count(len(listing.models), 'model')} in {format_bytes(num_bytes)}"]
        estimates = filter(None, map(self._services.sizes.estimate, listing.models))
        if known := next((estimate for estimate in estimates if estimate.free_bytes), None):
            memory = "GPU memory" if known.is_on_gpu else "memory"
            parts.append(f"{format_bytes(known.free_bytes)} of {memory} is free for a model")
        return " · ".join(parts)

    def _removal_question(self, name: str) -> Html:
        model = self._listing().find(name)
        removal, gone = self._services.remover.plan(model)
        dependents = {short_name(entry.name) for entry in gone if entry.name != name}
        return view.removal_question(name, removal, sorted(dependents))
