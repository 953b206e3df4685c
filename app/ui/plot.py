"""A line plot in plain markup, which follows the page's width and colours by itself."""

from collections.abc import Mapping, Sequence
from itertools import count

from nybble.app.ui.markup import Html, tag

Points = Sequence[tuple[float, float]]
NUM_STEPS = 5  # of each axis, as the grid in the style sheet has them


def line_plot(title: str, lines: Mapping[str, Points], x_range: tuple[float, float], x_unit: str) -> Html:
    """From 0, or small changes would look large. The top is round, so that the axis keeps still."""
    highest = max((y for points in lines.values() for _, y in points), default=0)
    top = next(top for power in count() for top in (5 * 10**power, 10 * 10**power, 25 * 10**power) if top >= highest)
    first, last = x_range

    def polyline(number: int, points: Points) -> Html:
        places = (f"{100 * (x - first) / (last - first or 1):.2f},{100 - 100 * y / top:.2f}" for x, y in points)
        return tag(f"polyline.line-{number}", points=" ".join(places))

    drawn = [polyline(number, points) for number, points in enumerate(lines.values())]
    latest = ", ".join(f"{name} {points[-1][1]:,.3g}" for name, points in lines.items() if points)
    frame = {"viewBox": "0 0 100 100", "preserveAspectRatio": "none"}
    legend = (tag("span.ny-dim", tag(f"i.line-{number}"), name) for number, name in enumerate(lines))
    y_labels = (tag("span", f"{top * step // NUM_STEPS:,}") for step in range(NUM_STEPS, -1, -1))
    return tag(
        "figure.ny-plot",
        tag("figcaption", tag("b", title), legend),
        tag("div.ny-y.ny-dim", y_labels, aria_hidden="true"),
        tag("svg", reversed(drawn), role="img", aria_label=f"{title}. At the end: {latest or 'nothing'}", **frame),
        tag("div.ny-x.ny-dim", (tag("span", text) for text in (f"{first:g}", x_unit, f"{last:g}")), aria_hidden="true"),
    )
