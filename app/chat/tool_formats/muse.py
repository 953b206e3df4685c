"""Muse Glimmer's format, for both its reasoning and its calls. Each message goes to `self`, to `user` or to a tool."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from nybble.app.chat.cursor import Cursor, Parsing
from nybble.app.chat.lark import Lark
from nybble.app.chat.parts import Expected, Kind, Parts
from nybble.app.chat.tool_formats.base import FUNCTION_NAME
from nybble.app.chat.tool_formats.qwen3_coder import Qwen3CoderFormat
from nybble.engine.schema import SchemaError
from nybble.engine.structured import StructuredOutputsParams

CALLS_TAG = "<atem:function_calls>"
BEFORE_NAME = f'{CALLS_TAG}\n<atem:invoke name="'


class Muse(NamedTuple):
    start: str = "<|start|>"
    message: str = "<|message|>"
    end: str = "<|eom|>"  # of a message, not of the answer

    def header(self, recipient: str) -> str:
        return f" to={recipient}{self.message}"

    @property
    def reasoning_header(self) -> str:
        return self.header("self")

    @property
    def content_header(self) -> str:
        return self.header("user")

    @property
    def next_message(self) -> str:
        return f"{self.end}{self.start}assistant"

    @property
    def markup(self) -> list[str]:
        return [*self, *ATEM.markup]

    def shown_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        return tool

    def __str__(self) -> str:
        return "in Muse's messages"


@dataclass(frozen=True)
class AtemFormat(Qwen3CoderFormat):
    """The body of a message to a tool."""

    def parse_arguments(self, cursor: Cursor, parts: Parts, name: str) -> Parsing[None]:
        """The template lists a tool `f` as the recipient `f.*`, so the model may call it `f.f`."""
        namespace, _, function = name.partition(".")
        is_doubled = namespace == function and name not in parts.expected.tools
        return super().parse_arguments(cursor, parts, function if is_doubled else name)


MUSE = Muse()
ATEM = AtemFormat(
    first=MUSE.end + BEFORE_NAME,  # its first tag tells the parser that the call before it is over
    between='</atem:invoke>\n<atem:invoke name="',
    last="</atem:invoke>\n</atem:function_calls>",
    after_name='">\n',
    before_key='<atem:parameter name="',
    after_key='">',
    after_value="</atem:parameter>\n",
)
BOUNDS = (MUSE.end, MUSE.start)


def parse_muse(cursor: Cursor, parts: Parts) -> Parsing[None]:
    recipient = "user" if parts.expected.starts_in_content else (yield from _read_header(cursor))
    while (yield from _read_body(cursor, parts, recipient)):
        recipient = yield from _read_header(cursor)


def _read_header(cursor: Cursor) -> Parsing[str]:
    """Gives the recipient. The prompt ends after `assistant`, and a message to the user may name none."""
    yield from cursor.take(MUSE.start)
    if cursor.text.endswith(MUSE.start, 0, cursor.position):
        yield from cursor.take("assistant")
    yield from cursor.peek()
    recipient = (yield from cursor.run(FUNCTION_NAME)) if (yield from cursor.take("to=")) else ""
    yield from cursor.take(MUSE.message)
    return recipient or "user"


def _read_body(cursor: Cursor, parts: Parts, recipient: str) -> Parsing[bool]:
    """False at the end of the answer."""
    expected, start = parts.expected, cursor.position
    parts.break_paragraph()
    if expected.calls and (recipient in expected.tools or recipient not in ("self", "user")):
        if (yield from ATEM.parse_calls(cursor, parts, BEFORE_NAME)):
            return bool((yield from cursor.until(BOUNDS, len)))
        if cursor.is_cut and not (yield from cursor.next_character()):
            return False
        cursor.position = start
    # What it writes to a tool that it does not have is not meant for the user.
    parts.is_reasoning = recipient != "user"
    kind: Kind = "reasoning" if parts.is_reasoning else "content"
    emit = partial(parts.emit, kind)
    bound = yield from cursor.until(() if expected.is_constrained and kind == "content" else BOUNDS, emit)
    if not bound:
        cursor.finish(emit)
    parts.is_reasoning = False
    return bool(bound)


def muse_rule(lark: Lark, expected: Expected, structured: StructuredOutputsParams | None) -> str:
    """It ends before `<|eot|>`, which the engine takes for the end of any grammar."""
    free = lark.without(*BOUNDS)
    content = lark.rule(structured.rule()) if structured else free
    if expected.starts_in_content and not expected.must_call:
        return content
    whole_body, next_message = lark.up_to(MUSE.next_message, free), lark.markup(MUSE.next_message)
    to_user = lark.markup(MUSE.content_header)
    endings = [] if expected.must_call else [f"{to_user} {content}"]
    if expected.tools:
        call = _call_rule(lark, expected)
        calls = f"{call} ({next_message} {call})*" if expected.is_parallel else call
        endings.append(calls if structured or expected.must_call else f"({to_user} {whole_body})? {calls}")
    start = f"({lark.markup(MUSE.reasoning_header)} {whole_body})? {lark.rule(' | '.join(endings))}"
    return f"{next_message} {start}" if expected.starts_in_content else start


def _call_rule(lark: Lark, expected: Expected) -> str:
    options = []
    for name, tool in expected.tools.items():
        try:
            options.append(f"{lark.markup(MUSE.header(name) + BEFORE_NAME)} {ATEM.call_rule(lark, tool)}")
        except SchemaError as error:
            raise tool.schema_error(error) from None
    return lark.rule(f"({' | '.join(options)}) {lark.markup(ATEM.last)}")
