"""HTML in which all text is escaped, and the few pieces that several tabs draw."""

import html
import time
from collections.abc import Iterable, Sequence


class Html(str):
    """Markup. Any other string is text."""


Content = str | None | Iterable["Content"]


def joined(*children: Content) -> Html:
    return Html("".join(map(_rendered, children)))


def _rendered(child: Content) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Html) else html.escape(child)
    return joined(*child or ())


def tag(name: str, *children: Content, **attributes: object) -> Html:
    """`name` may carry classes, as in `div.ny-note.bad`. An attribute's underscores become hyphens."""
    element, *classes = name.split(".")
    given = {"class": " ".join(filter(None, classes)) or None, **attributes}
    spelled = (
        f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in given.items() if value is not None
    )
    return Html(f"<{element}{''.join(spelled)}>{joined(*children)}</{element}>")


def button(label: str, action: str, name: str, kind: str = "", question: str | None = None) -> Html:
    """Within a `panel`, a click sends `action` and `name` to the server, once any `question` is confirmed.

    `kind` may be primary, quiet or danger.
    """
    data = {"data_action": action, "data_name": name, "data_question": question}
    return tag(f"button.ny-button.{kind}", label, type="button", aria_label=f"{label} {name}", **data)


def badge(text: str, tone: str = "") -> Html:
    return tag(f"span.ny-badge.{tone}", text)


def note(text: Content, tone: str = "") -> Html:
    return tag(f"div.ny-note.{tone}", text, role="alert" if tone == "bad" else None)


def progress_bar(fraction: float | None, label: str = "Progress") -> Html:
    """None where nobody knows how long it will take."""
    if fraction is None:
        return tag("div.ny-bar.endless", tag("div"), role="progressbar", aria_label=label)
    filled = tag("div", style=f"width: {fraction:.1%}")
    return tag("div.ny-bar", filled, role="progressbar", aria_label=label, aria_valuenow=round(100 * fraction))


def tiles(rows: Iterable[tuple[str, str, str]]) -> Html:
    """Each has a label, a figure and a remark."""
    drawn = (
        tag("div.ny-tile", tag("div.ny-dim", label), tag("div.ny-figure", figure), tag("div.ny-dim", remark))
        for label, figure, remark in rows
    )
    return tag("div.ny-tiles", drawn)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = tag("tr", (tag("th", header) for header in headers))
    return tag("table.ny-table", head, (tag("tr", (tag("td", cell) for cell in row)) for row in rows))


def section(title: str, remark: str | None, rows: Sequence[Html]) -> Html:
    heading = tag("div.ny-heading", tag("h3", title), tag("span.ny-dim", remark))
    return tag("section.ny-section", heading, tag("div.ny-rows", rows)) if rows else Html()


def question(title: str, details: Content, answer: Html) -> Html:
    """Within a `panel` it opens as a modal dialog, each time anew. `answer` is the button that goes ahead."""
    cancel = tag("button.ny-button", "Cancel", type="button", autofocus="")
    parts = tag("h3", title), details, tag("div.ny-actions", cancel, answer)
    return tag("dialog.ny-dialog", parts, aria_label=title, data_asked=time.monotonic_ns())


def row(name: str, badges: Content, details: Content, actions: Content) -> Html:
    title = tag("div.ny-title", tag("span.ny-name", name), badges)
    return tag("div.ny-row", tag("div.ny-about", title, details), tag("div.ny-actions", actions), data_row=name)
