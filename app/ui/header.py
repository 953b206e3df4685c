"""The line above the tabs: what is being served, and how it is."""

from nybble.app.hosting.appliance import Appliance
from nybble.app.ui import figures
from nybble.app.ui.markup import Html, tag
from nybble.app.ui.models.facts import CONVERSIONS
from nybble.app.ui.models.library import short_name
from nybble.app.ui.models.view import format_name

STATES = {
    "loading": "Loading a model…",
    "unloaded": "Not loaded. The next message loads it.",
    "restarting": "The engine is restarting…",
    "stopping": "The server is shutting down.",
}


def header(appliance: Appliance | None = None, is_comparing: bool = False) -> Html:
    offline = tag("span.ny-offline", "The server does not answer. Trying again…")
    return tag("div.ny-header", tag("h1", "nybble"), _status(appliance, is_comparing) if appliance else None, offline)


def _status(appliance: Appliance, is_comparing: bool) -> Html:
    model, state = appliance.model, appliance.state
    if state == "ready" and model:
        weights, stats = model.info.weights, appliance.stats()
        precision = CONVERSIONS.get(weights) or format_name(weights)
        details = f"{precision} · {figures.size(stats['weight_bytes'])} · {model.context:,} tokens of context"
    elif state == "unloaded" and is_comparing:
        details = "Paused for a comparison"
    else:
        details = STATES.get(state, state)
    name = None if state == "loading" else tag("span.ny-name", short_name(appliance.entry.name))
    return tag("span.ny-status", tag(f"i.ny-dot.{state}"), name, tag("span.ny-dim", details), role="status")
