"""How much gpt-oss reasons. It knows three efforts, and its template has no way to turn reasoning off."""

from typing import Any

from nybble.app.chat.syntax import HARMONY
from nybble.errors import RequestError

EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}


def fit_effort(options: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The template's options, and what to add to its text: an empty analysis, if none is wanted."""
    effort = options.get("reasoning_effort") or "medium"
    if not isinstance(effort, str) or effort not in EFFORTS:
        raise RequestError(f"For this model, the reasoning effort is one of {', '.join(EFFORTS)}.", "reasoning_effort")
    if effort != "none" and options.get("enable_thinking") is not False:
        return options | {"reasoning_effort": EFFORTS[effort]}, ""
    opens_turn = options["add_generation_prompt"] and not options["continue_final_message"]
    empty_analysis = HARMONY.header("analysis") + HARMONY.next_message
    return options | {"reasoning_effort": "low"}, empty_analysis if opens_turn else ""
