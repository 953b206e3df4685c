"""The Monitor tab's components and events."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import gradio as gr
import pandas as pd

from nybble.app.ui.markup import joined, section
from nybble.app.ui.monitor import view
from nybble.app.ui.monitor.history import NUM_SAMPLES, SAMPLE_S
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import panel, poll

TIME, KIND = "Seconds", "Kind"
ORANGE, PURPLE = "#f97316", "#8b5cf6"


class MonitorTab:
    def __init__(self, services: Services) -> None:
        self._manager, self._history = services.manager, services.history
        summary = panel(poll_s=1, elem_id="figures")
        with gr.Row():
            speed = _plot("Throughput", "Tokens/s", {"written": ORANGE})
            load = _plot("Requests", "Requests", {"waiting": PURPLE, "running": ORANGE})
        poll(summary, self.draw_monitor, None, [summary, speed, load, panel(elem_id="blocks")])

    async def draw_monitor(self) -> list[Any]:
        manager, history = self._manager, self._history
        history.keep_sampling()
        stats = manager.current.stats()
        engine = manager.current.engine if manager.current.state == "ready" else None
        speeds = [(ago, round(rate, 1), "written") for ago, rate in history.rates("num_generated_tokens")]
        requests = [
            (history.ago(sample), number, kind)
            for sample in history.samples
            for kind, number in (("waiting", sample.num_waiting), ("running", sample.num_running))
        ]
        loaded = sorted(manager.loaded(), key=lambda hosted: hosted.entry.name)
        residents = [view.resident_row(hosted, hosted is manager.current, history) for hosted in loaded]
        return [
            joined(view.summary(manager.all_stats(), history), section("Loaded models", None, residents)),
            _plotted(speeds, "Tokens/s"),
            _plotted(requests, "Requests"),
            view.blocks(engine.block_states() if engine else b"", stats),
        ]


def _plot(label: str, unit: str, colours: dict[str, str]) -> gr.LinePlot:
    return gr.LinePlot(
        x=TIME,
        y=unit,
        color=KIND,
        color_map=colours,
        x_lim=[-SAMPLE_S * (NUM_SAMPLES - 1), 0],
        label=label,
        color_title="",
        height=290,
        elem_classes="ny-plot",
        min_width=300,
    )


def _plotted(points: Sequence[tuple[float, float, str]], unit: str) -> Any:
    """With a round top, so that the axis keeps still, and has whole numbers even for an idle server."""
    highest = max((value for _, value, _ in points), default=0)
    tops = (base * 10**power for power in count() for base in (5, 10, 20))
    top = next(top for top in tops if top >= highest)
    return gr.update(value=pd.DataFrame(points, columns=[TIME, unit, KIND]), y_lim=[0, top])
