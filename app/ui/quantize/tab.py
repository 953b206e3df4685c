"""The Quantize tab's components and events."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from nybble.app.hosting.inventory import StoredModel
from nybble.app.hosting.library import NEEDS_KEY, STORED, short_name
from nybble.app.ui.markup import Html, joined, note
from nybble.app.ui.models.view import change_note
from nybble.app.ui.quantize import view
from nybble.app.ui.quantize.form import OWN_FILE, QuantizeForm, read_form
from nybble.app.ui.quantize.reports import report_of, with_reports
from nybble.app.ui.quantize.wording import in_fields
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import listen, panel, poll, pressed
from nybble.errors import OptionError, RequestError


class QuantizeTab:
    def __init__(self, services: Services, tab: gr.Tab) -> None:
        self._services = services
        with gr.Row():
            with gr.Column(scale=2, min_width=300, visible=services.may_manage):
                form = QuantizeForm()
                start = gr.Button("Start quantizing", variant="primary", elem_id="start-job")
            with gr.Column(scale=3, min_width=300):
                lists, report = panel(poll_s=1, elem_id="jobs"), panel(elem_id="report")
        poll(lists, self.draw_jobs)
        listen([tab.select], self.offer_sources, form.model, form.model)
        listen(
            [start.click], self.start_job, form.inputs, lists, js="(...values) => nybble.withCalibrationFile(...values)"
        )
        listen([lists.click], self.act_on_job, None, [lists, report], trigger_mode="multiple")

    async def offer_sources(self, chosen: str | None) -> Any:
        models = await asyncio.to_thread(self._services.library.models)
        names = [model.name for model in models if _is_source(model.stored)]
        value = next((name for name in (chosen, self._services.manager.entry.name, *names) if name in names), None)
        about = "The original stays as it is." if names else "There is none here. Download one under Models."
        return gr.update(choices=[(short_name(name), name) for name in names], value=value, info=about)

    async def start_job(self, name: str, *values: Any) -> Html:
        services = self._services
        services.check_may_manage()
        *fields, sent = values
        settings = read_form(*fields)
        upload = services.uploads.take(sent) if fields[-1] == OWN_FILE else None
        settings.calibration_file = upload.place if upload else None
        with _errors_in_fields():
            await services.jobs.start(settings, str(name or "").strip(), upload)
        return await self.draw_jobs()

    async def act_on_job(self, event: gr.EventData) -> tuple[Any, Any]:
        services = self._services
        action, name = pressed(event)
        if action == "report":
            model = await asyncio.to_thread(services.library.find, name)
            return gr.skip(), view.report_view(name, await asyncio.to_thread(report_of, model))
        services.check_may_manage()
        match action:
            case "cancel":
                await services.jobs.cancel(name)
            case "resume":
                with _errors_in_fields():
                    await services.jobs.resume(name)
            case "discard":
                await services.jobs.discard(name)
            case "serve":
                await services.switch.load(name, STORED)
            case "dismiss":
                services.switch.dismiss_failure()
                services.jobs.dismiss_refusal()
            case _:
                raise RequestError(f"There is no action {action[:40]!r}.")
        return await self.draw_jobs(), gr.skip()

    async def draw_jobs(self) -> Html:
        return await asyncio.to_thread(self._drawn)

    def _drawn(self) -> Html:
        services = self._services
        manager, switch, may_manage = services.manager, services.switch, services.may_manage
        served = manager.entry.name if manager.current.state == "ready" else None
        jobs = services.jobs.unfinished() if may_manage else []
        return joined(
            change_note(switch.activity, switch.failure) if may_manage else note(NEEDS_KEY),
            view.refusal_note(services.jobs.refusal) if may_manage else None,
            view.jobs_and_results(jobs, with_reports(services.library.models()), served, may_manage),
        )


def _is_source(model: StoredModel) -> bool:
    """Some models are published only as GGUF, MXFP4 or FP8."""
    is_readable = not model.is_quantized or model.format == "gguf" or model.quantization in ("MXFP4", "FP8")
    return is_readable and not model.pools


@contextmanager
def _errors_in_fields() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(in_fields(str(error))) from None
