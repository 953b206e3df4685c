"""The Monitor tab's components and events."""

from nybble.app.ui.markup import Html, joined, section
from nybble.app.ui.monitor import view
from nybble.app.ui.services import Services
from nybble.app.ui.wiring import panel, poll


class MonitorTab:
    def __init__(self, services: Services) -> None:
        self._manager, self._history = services.manager, services.history
        summary = panel(poll_s=1, elem_id="figures")
        poll(summary, self.draw_monitor, None, [summary, panel(elem_id="blocks")])

    async def draw_monitor(self) -> tuple[Html, Html]:
        manager, history = self._manager, self._history
        history.keep_sampling()
        engine = manager.current.engine if manager.current.state == "ready" else None
        loaded = sorted(manager.loaded(), key=lambda hosted: hosted.entry.name)
        residents = [view.resident_row(hosted, hosted is manager.current, history) for hosted in loaded]
        summary = view.summary(manager.all_stats(), history)
        figures = joined(summary, section("Loaded models", None, residents), view.plots(history))
        return figures, view.blocks(engine.block_states() if engine else b"", manager.current.stats())
