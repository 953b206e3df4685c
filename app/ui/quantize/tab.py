"""The Quantize tab's components and events."""

import asyncio
from typing import Any

import gradio as gr
import pandas as pd

from nybble.app.hosting.library import NEEDS_KEY, STORED, short_name
from nybble.app.ui.markup import Html, joined, note, section
from nybble.app.ui.models.view import change_note
from nybble.app.ui.quantize import view
from nybble.app.ui.quantize.jobs import JobSettings
from nybble.app.ui.quantize.reports import report_of, with_reports
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import listen, panel, poll, pressed, whole_number
from nybble.engine.options import parse_size
from nybble.errors import OptionError, RequestError
from nybble.quant.pipeline.options import FIXED_BITS, FORMAT_NAMES

METHODS = {
    "best": (
        "Best quality",
        "Learns from sample text, and loses the least. On a CPU, from half an hour to many hours.",
    ),
    "rtn": ("Quick rounding", "Rounds each weight by itself. It takes minutes, and below 8 bits loses the most."),
    "gptq": ("GPTQ", "Makes up for each rounding error with the weights that follow. Quicker than Best quality."),
    "awq": ("AWQ", "Protects the weights that matter most on sample text."),
    "autoround": ("AutoRound", "Tunes the rounding by gradient descent. It is the slowest."),
    "int8": ("INT8", "8-bit integers. Quick, and loses next to nothing."),
    "w8a8": ("W8A8", "8-bit weights, prepared for engines that also round activations to 8 bits."),
    "fp8": ("FP8", "8-bit floats, which newer GPUs compute in. Quick."),
    "nf4": ("NF4", "4 bits in the format of bitsandbytes. Quick."),
}
TARGET = "target"
SIZES = [("8 bits", "8"), ("4 bits", "4"), ("3 bits", "3"), ("2 bits", "2"), ("Fit a size", TARGET)]
AUTOMATIC_FORMAT = "automatic"
MAX_SAMPLES = 10**5
ERRORS = {"own": "The layer's own", "accumulated": "Accumulated so far"}


class QuantizeForm:
    """In the words of someone who does not know the methods."""

    def __init__(self) -> None:
        self.model = gr.Dropdown([], label="Model to quantize", filterable=False)
        choices = [(label, key) for key, (label, _) in METHODS.items()]
        method = gr.Dropdown(choices, value="best", label="Method", info=METHODS["best"][1], filterable=False)
        size = gr.Radio(SIZES, value="4", label="Size", info="4 bits suit most. Below that, small models fall apart.")
        target = gr.Textbox(label="Size to fit", placeholder="such as 250MB or 4.5GB", max_lines=1, visible=False)
        with gr.Accordion("More options", open=False):
            name = gr.Textbox(label="Name of the result", placeholder="From the model and the method", max_lines=1)
            formats = [AUTOMATIC_FORMAT, *FORMAT_NAMES]
            format = gr.Dropdown(formats, value=AUTOMATIC_FORMAT, label="File format", filterable=False)
            samples = gr.Textbox(label="Samples of text", info="Fewer is quicker", placeholder="Automatic", max_lines=1)
            is_bundled = gr.Checkbox(label="Use the bundled text", info="Quicker than letting the model write its own")
        self.inputs = [name, self.model, method, size, target, format, samples, is_bundled]
        listen([method.input, size.input], _adapt, [method, size], [method, size, target], trigger_mode="always_last")


async def _adapt(method: str, size: str) -> list[Any]:
    has_choice = method not in FIXED_BITS
    about = gr.update(info=METHODS.get(method, ("", ""))[1])
    return [about, gr.update(visible=has_choice), gr.update(visible=has_choice and size == TARGET)]


def read_form(
    model: Any, method: Any, size: Any, target: Any, format: Any, samples: Any, is_bundled: Any
) -> JobSettings:
    settings = JobSettings(model=str(model or ""), method=str(method), uses_bundled_text=bool(is_bundled))
    settings.format = None if format == AUTOMATIC_FORMAT else str(format)
    if samples := str(samples or "").strip():
        settings.samples = whole_number(int(samples[:20]) if samples.isdecimal() else None, "Samples", 1, MAX_SAMPLES)
    if settings.method in FIXED_BITS:
        return settings
    if size == TARGET:
        settings.target_bytes = parse_size(str(target or ""), "The size to fit")
    elif size in dict(SIZES).values():
        settings.bits = int(size)
    else:
        raise OptionError("Choose a size.")
    return settings


class QuantizeTab:
    def __init__(self, services: Services, tab: gr.Tab) -> None:
        self._services = services
        with gr.Row():
            with gr.Column(scale=2, min_width=300, visible=services.may_manage):
                form = QuantizeForm()
                start = gr.Button("Start quantizing", variant="primary")
            with gr.Column(scale=3, min_width=300):
                self._lists = lists = panel(poll_s=1, elem_id="jobs")
                with gr.Column(visible=False, elem_id="report") as self._report:
                    self._summary = panel()
                    self._plot = gr.LinePlot(
                        x="Layer",
                        y="Error, %",
                        color="Error",
                        label="Error per layer",
                        color_title="",
                        height=300,
                        elem_classes="ny-plot",
                    )
                    self._table = panel()
        poll(lists, self.draw_jobs)
        listen([tab.select], self.offer_unquantized_models, form.model, form.model)
        listen([start.click], self.start_job, form.inputs, lists)
        outputs = [lists, self._report, self._summary, self._plot, self._table]
        listen([lists.click], self.act_on_job, None, outputs, trigger_mode="multiple")

    async def offer_unquantized_models(self, chosen: str | None) -> Any:
        models = await asyncio.to_thread(self._services.library.models)
        names = [model.name for model in models if not model.is_quantized and model.stored.format != "gguf"]
        value = next((name for name in (chosen, self._services.manager.entry.name, *names) if name in names), None)
        about = (
            "The original stays as it is."
            if names
            else "There is no unquantized model here. Download one under Models."
        )
        return gr.update(choices=[(short_name(name), name) for name in names], value=value, info=about)

    async def start_job(self, name: str, *values: Any) -> Html:
        self._services.check_may_manage()
        await self._services.jobs.start(read_form(*values), str(name or "").strip())
        return await self.draw_jobs()

    async def act_on_job(self, event: gr.EventData) -> dict[Any, Any]:
        services = self._services
        action, name = pressed(event)
        if action == "report":
            return await asyncio.to_thread(self._show_report, name)
        services.check_may_manage()
        match action:
            case "cancel":
                await services.jobs.cancel(name)
            case "resume":
                await services.jobs.resume(name)
            case "discard":
                await services.jobs.discard(name)
            case "serve":
                await services.switch.load(name, STORED)
            case "dismiss":
                services.switch.dismiss_failure()
            case _:
                raise RequestError(f"There is no action {action[:40]!r}.")
        return {self._lists: await self.draw_jobs()}

    async def draw_jobs(self) -> Html:
        return await asyncio.to_thread(self._drawn)

    def _drawn(self) -> Html:
        services = self._services
        manager, switch, may_manage = services.manager, services.switch, services.may_manage
        served = manager.entry.name if manager.current.state == "ready" else None
        jobs = [*map(view.job_row, services.jobs.unfinished())] if may_manage else []
        results = [
            view.result_row(model, model.name == served, may_manage and not switch.activity)
            for model in with_reports(services.library.models())
        ]
        return joined(
            change_note(switch.activity, switch.failure) if may_manage else note(NEEDS_KEY),
            note(view.NOTHING_YET) if may_manage and not jobs and not results else None,
            section("Jobs", None, jobs),
            section("Results", None, results),
        )

    def _show_report(self, name: str) -> dict[Any, Any]:
        report = report_of(self._services.library.find(name))
        errors = [
            (layer.layer, round(100 * getattr(layer, key), 2), label)
            for key, label in ERRORS.items()
            for layer in report.layers
        ]
        top = 1.1 * max((error for _, error, _ in errors), default=0) or 1  # from 0, or small changes would look large
        return {
            self._report: gr.update(visible=True),
            self._summary: view.report_summary(name, report),
            self._plot: gr.update(value=pd.DataFrame(errors, columns=["Layer", "Error, %", "Error"]), y_lim=[0, top]),
            self._table: view.layer_table(report),
        }
