"""The grammar of a whole answer: reasoning, if the model reasons, then tool calls or structured content."""

from collections.abc import Mapping
from dataclasses import replace

from nybble.app.chat.lark import Lark
from nybble.app.chat.parts import Expected
from nybble.app.chat.tool_formats.base import ToolCallFormat
from nybble.app.chat.tool_formats.harmony import Harmony, harmony_rule
from nybble.app.chat.tool_formats.hermes import PYTHON_TAG
from nybble.app.chat.tool_formats.muse import Muse, muse_rule
from nybble.engine.structured import StructuredOutputsParams

NO_JSON_OBJECT = r"/\s*[^{\s](?s:.*)/"  # any text that does not start as one


def guided(
    expected: Expected, structured: StructuredOutputsParams | None, control_tokens: Mapping[str, int]
) -> tuple[Expected, str]:
    """What to expect under a grammar, and the grammar."""
    sets = structured.schema_with_sets() if structured else None
    expected = replace(expected, is_constrained=structured is not None, is_guided=True, sets=sets)
    lark, tags, tool_format = Lark(control_tokens), expected.reasoning, expected.calls
    if isinstance(tags, Harmony) or isinstance(tool_format, Harmony):
        return expected, lark.text(harmony_rule(lark, expected, structured))
    if isinstance(tags, Muse) or isinstance(tool_format, Muse):
        return expected, lark.text(muse_rule(lark, expected, structured))
    options = []
    if tool_format:
        options += _tool_use_rules(lark, tool_format, expected)
    if structured and not expected.must_call:
        options.append(lark.rule(structured.rule()))
    start = lark.rule(" | ".join(options))
    if tags and not expected.starts_in_content:
        # The parser ends a channel at a call, which would then not be enforced.
        text = lark.without(tool_format.trigger) if tags.label and tool_format and tool_format.trigger else None
        thought = f"{lark.up_to(tags.close, text)} SPACE?"
        if expected.starts_in_reasoning:
            start = f"{thought} {start}"
        else:
            start = f"({lark.markup(tags.lead + tags.open + tags.label)} {thought})? {start}"
    return expected, lark.text(start)


def _tool_use_rules(lark: Lark, tool_format: ToolCallFormat, expected: Expected) -> list[str]:
    """The ways to make calls and, where free text is allowed, to make none."""
    calls, trigger = tool_format.calls_rule(lark, expected), tool_format.trigger
    may_talk = not (expected.must_call or expected.is_constrained)
    if may_talk and trigger:
        # The parser takes each opening for a call, so free text may hold none of them.
        openings = tool_format.openings
        rules = []
        for marker, rest in openings.items():
            others = [other for other in openings if other != marker]
            text = lark.without(*others) if others else None
            rules.append(f"{lark.up_to(marker, text)} {lark.markup(rest)} {calls}")
        return [*rules, lark.without(*openings)]
    rule = f"{lark.markup(tool_format.first)} {calls}"
    if not trigger and PYTHON_TAG in lark.control_tokens:
        rule = f"{lark.markup(PYTHON_TAG)}? {rule}"
    return [rule, NO_JSON_OBJECT] if may_talk else [rule]
