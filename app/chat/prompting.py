"""Messages and tools as the template can take them. Where it knows no tools, they are written into the messages."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from nybble.app.chat.listing import simplified_tool
from nybble.app.chat.replaying import (
    for_harmony,
    with_alternating_roles,
    with_one_call_each,
    with_one_system_message,
    with_results_held,
    with_results_in_order,
    with_words_apart,
)
from nybble.app.chat.syntax import BareKeys, Channels, Dialect, Marks
from nybble.errors import RequestError
from nybble.models.messages import Message, plain_message

INSTRUCTION = """You can call these functions:
<tools>
{tools}
</tools>

To call one, answer with:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>
Its result will come back within <tool_response> tags. If you need no function, answer in words."""


def fit_to_template(
    dialect: Dialect, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages, and the template's options."""
    fitted, syntax = with_results_in_order([*map(plain_message, messages)]), dialect.calls
    is_taught = bool(tools) and not dialect.lists_tools
    if not (dialect.takes_system and dialect.takes_later_system):
        fitted = with_one_system_message(fitted, dialect.takes_system)
    if isinstance(syntax, Channels):
        if is_taught:
            raise RequestError(
                "This model's chat template leaves tools out. Give another with --chat-template.", "tools"
            )
        fitted = [*map(for_harmony, with_one_call_each(fitted))]
    elif is_taught or not dialect.replays_calls:
        fitted = _with_calls_as_text(fitted)
    elif dialect.holds_results:
        fitted = with_results_held(fitted, dialect.joins_turns)
    else:
        fitted = fitted if syntax.between is not None else with_one_call_each(fitted)
        fitted = [*map(_with_short_ids, fitted)] if dialect.needs_short_ids else fitted
        fitted = with_words_apart(fitted) if dialect.drops_words and not dialect.must_alternate else fitted
    if dialect.must_alternate:
        fitted = with_alternating_roles(fitted)
    if isinstance(syntax, Channels) or isinstance(syntax.body, BareKeys):
        tools = [simplified_tool(each, isinstance(syntax, Channels)) for each in tools]
    if is_taught:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        fitted = _with_instruction(fitted, INSTRUCTION.format(tools=listed), dialect.takes_system)
    return fitted, {"tools": list(tools)} if tools and not is_taught else {}


def reasoning_of(dialect: Dialect, prompt: str, begun: str = "") -> tuple[Marks | Channels | None, bool]:
    """The marks, if the answer may still reason, and whether it already does. `begun` is its start, if given."""
    if not isinstance(marks := dialect.reasoning, Marks):
        return marks, False
    opening = (marks.open + marks.label).rstrip()
    is_open = opening in begun.rpartition(marks.close)[2] or prompt.rstrip().endswith(opening)
    return marks if is_open or marks.label or not is_past_reasoning(dialect, prompt, begun) else None, is_open


def is_past_reasoning(dialect: Dialect, prompt: str, begun: str) -> bool:
    if (marks := dialect.reasoning) is None:
        return False
    end = marks.header("final") if isinstance(marks, Channels) else marks.close
    return bool(begun.strip()) or prompt.rstrip().endswith(end)


def _with_instruction(messages: list[dict[str, Any]], text: str, takes_system: bool) -> list[dict[str, Any]]:
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *others]


def _with_calls_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    written: list[dict[str, Any]] = []
    follows_result = False
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
        tagged = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
        message["content"] = "\n".join(filter(None, [message["content"], *tagged]))
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if follows_result and message["role"] == "user":  # many templates insist that the roles alternate
            written[-1]["content"] += f"\n{message['content']}"
        else:
            written.append(message)
        follows_result = is_result
    return written


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    def short(given: object) -> str:
        text = str(given)
        return text if len(text) == 9 and text.isalnum() else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    for call in message.get("tool_calls", ()):
        call["id"] = short(call.get("id"))
    return message | ({"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else {})
