"""The Monitor tab's components and events."""

from typing import Any

import gradio as gr
import pandas as pd

from nybble.app.ui.monitor import view
from nybble.app.ui.monitor.history import NUM_SAMPLES, SAMPLE_S
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import panel, poll

TIME, KIND = "Seconds", "Kind"


class MonitorTab:
    def __init__(self, services: Services) -> None:
        self._appliance, self._history = services.appliance, services.history
        summary = panel(poll_s=1, elem_id="figures")
        with gr.Row():
            speed = _plot("Throughput", "Tokens/s", {"written": "#f97316"})
            load = _plot("Requests", "Requests", {"running": "#f97316", "waiting": "#8b5cf6"})
        poll(summary, self.draw_monitor, None, [summary, speed, load, panel(elem_id="blocks")])

    async def draw_monitor(self) -> list[Any]:
        appliance, history = self._appliance, self._history
        history.keep_sampling()
        stats, engine = appliance.stats(), appliance.engine if appliance.state == "ready" else None
        speeds = [(ago, round(rate, 1), "written") for ago, rate in history.rates("num_generated_tokens")]
        requests = [
            (history.ago(each), number, kind)
            for each in history.samples
            for kind, number in (("waiting", each.num_waiting), ("running", each.num_running))
        ]
        return [
            view.summary(stats, history, has_drafts=appliance.entry.options.speculative_model is not None),
            pd.DataFrame(speeds, columns=[TIME, "Tokens/s", KIND]),
            pd.DataFrame(requests, columns=[TIME, "Requests", KIND]),
            view.blocks(engine.block_states() if engine else b"", stats),
        ]


def _plot(label: str, unit: str, colours: dict[str, str]) -> gr.LinePlot:
    return gr.LinePlot(
        x=TIME,
        y=unit,
        color=KIND,
        color_map=colours,
        color_title="",
        x_lim=[-SAMPLE_S * (NUM_SAMPLES - 1), 0],
        label=label,
        height=240,
        min_width=300,
    )
