"""gpt-oss's harmony format, for both its reasoning and its calls.

The model often garbles a header, so one is searched for its facts rather than parsed.
"""

import re
from functools import partial
from typing import Any, NamedTuple

from nybble.app.chat.cursor import Cursor, Parsing
from nybble.app.chat.lark import Lark
from nybble.app.chat.parts import Expected, Kind, Parts
from nybble.app.chat.tools import simplified_tool
from nybble.engine.structured import StructuredOutputsParams, literal


class Harmony(NamedTuple):
    """An answer is a row of messages, and each one's header says what it is."""

    start: str = "<|start|>"
    channel: str = "<|channel|>"
    constrain: str = "<|constrain|>"
    message: str = "<|message|>"
    end: str = "<|end|>"  # of a message, not of the answer

    def header(self, channel: str) -> str:
        return self.channel + channel + self.message

    @property
    def reasoning_header(self) -> str:
        return self.header("analysis")

    @property
    def content_header(self) -> str:
        return self.header("final")

    @property
    def next_message(self) -> str:
        return f"{self.end}{self.start}assistant"

    @property
    def markup(self) -> list[str]:
        return list(self)

    def shown_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        return simplified_tool(tool, needs_text_defaults=True)

    def __str__(self) -> str:
        return "in harmony's channels"


HARMONY = Harmony()
MAX_HEADER_LENGTH = 256  # characters; a tool's name may have 128
WORDS = (*HARMONY, "assistant", "analysis", "commentary", "final", "json", "to=")
RECIPIENT = re.compile(r"(?:\b|(?<=assistant)|(?<=commentary))to=([\w.:/-]*)")
CHANNEL = re.compile(re.escape(HARMONY.channel) + r"\s*(analysis|commentary|final)")
WELL_FORMED = re.compile(rf"(?:\s*(?:to=[\w.:/-]*|{'|'.join(map(re.escape, WORDS))}))*")
BOUNDS = (HARMONY.end, HARMONY.start, HARMONY.channel)  # the first is sometimes left out


class MessageHeader(NamedTuple):
    channel: str = ""
    recipient: str = ""


def parse_harmony(cursor: Cursor, parts: Parts) -> Parsing[None]:
    has_header = not parts.expected.starts_in_content and (yield from _starts_with_header(cursor))
    header = (yield from _read_header(cursor)) if has_header else MessageHeader()
    while True:
        parts.break_paragraph()
        bound = yield from _read_body(cursor, parts, header)
        if not bound:
            return
        if bound != HARMONY.end:
            cursor.position -= len(bound)
        header = yield from _read_header(cursor)


def _starts_with_header(cursor: Cursor) -> Parsing[bool]:
    start = cursor.position
    for opening in (*HARMONY, "to=", f"assistant{HARMONY.channel}"):
        if (yield from cursor.take(opening)) is not False:
            cursor.position = start
            return True
    return False


def _read_header(cursor: Cursor) -> Parsing[MessageHeader]:
    start = cursor.position
    while HARMONY.message not in (text := cursor.text[start : start + MAX_HEADER_LENGTH]):
        if cursor.has_ended or len(text) == MAX_HEADER_LENGTH:
            break
        yield
    text, mark, _ = text.partition(HARMONY.message)
    if mark:
        cursor.position += len(text + mark)
        text = text.rpartition(HARMONY.end)[2]  # a header that was given up may come first
    else:  # the text has ended within it, or the model went on to the body without the mark
        found = WELL_FORMED.match(text)
        known = found[0] if found else ""
        is_unfinished = any(word.startswith(text[len(known) :].lstrip()) for word in WORDS)
        if is_unfinished and len(text) < MAX_HEADER_LENGTH:
            cursor.position += len(text)
            return MessageHeader()
        text = known
        cursor.position += len(known)
    channel, recipient = CHANNEL.search(text), RECIPIENT.search(text)
    return MessageHeader(
        channel[1] if channel else "", recipient[1] if recipient and recipient[1] != "assistant" else ""
    )


def _read_body(cursor: Cursor, parts: Parts, header: MessageHeader) -> Parsing[str | None]:
    """Returns the markup that ended it."""
    expected = parts.expected
    name = header.recipient.removeprefix("functions.")
    is_function = name != header.recipient or name in expected.tools
    if name and expected.calls and (is_function or (yield from cursor.peek()) == "{"):
        parts.open_call(name)
        return (yield from _read_arguments(cursor, parts))
    # What it writes to a tool that it does not have, such as Python, is not meant for the user.
    parts.is_reasoning = header.channel == "analysis" or bool(header.recipient and header.channel != "final")
    kind: Kind = "reasoning" if parts.is_reasoning else "content"
    bounds = () if expected.is_constrained and kind == "content" else BOUNDS
    emit = partial(parts.emit, kind)
    while (bound := (yield from cursor.until(bounds, emit))) == HARMONY.end:
        if not (yield from cursor.next_character()) or (yield from _starts_with_header(cursor)):
            break
        cursor.pass_on(cursor.position - len(HARMONY.end), emit)  # the model only speaks of it
    if not bound:
        cursor.finish(emit)
    parts.is_reasoning = False
    return bound


def _read_arguments(cursor: Cursor, parts: Parts) -> Parsing[str | None]:
    emit = parts.emit_arguments
    rest: list[str] = []
    is_json = (yield from cursor.peek()) == "{"
    if is_json:  # read by its brackets, since a string in it may spell a bound
        parts.close_call((yield from cursor.json_value(emit)))
    bound = yield from cursor.until(BOUNDS, rest.append)
    if not is_json and (bound or not cursor.is_cut):
        emit("".join(rest).strip() or "{}")
        parts.close_call()
    return bound


def harmony_rule(lark: Lark, expected: Expected, structured: StructuredOutputsParams | None) -> str:
    """It ends before `<|call|>` or `<|return|>`, which the engine takes for the end of any grammar."""
    free = lark.without(*BOUNDS)
    whole_body = lark.up_to(HARMONY.next_message, free)
    content_type = f'(" "? {lark.markup(HARMONY.constrain)} ("json" | "JSON") | " json")?'
    before_json = lark.rule(f"{content_type} {lark.markup(HARMONY.message)}")
    commentary = lark.markup(HARMONY.channel + "commentary")
    endings = []
    for name, tool in expected.tools.items():
        recipient = f" to=functions.{name}"
        header = f"{literal(recipient)} {commentary} | {lark.markup(f'{HARMONY.channel}commentary{recipient}')}"
        endings.append(f"({header}) {before_json} {lark.rule(tool.json_arguments_rule())}")
    content = lark.rule(structured.rule()) if structured else free
    if expected.starts_in_content and not expected.must_call:
        return content
    if not expected.must_call:
        endings.append(f"{lark.markup(HARMONY.channel + 'final')} {before_json} {content}")
    start = f"({lark.markup(HARMONY.header('analysis'))} {whole_body})?"
    if not structured and not expected.must_call:
        start += f" ({commentary} {lark.markup(HARMONY.message)} {whole_body})?"  # a preamble
    if expected.starts_in_content:
        start = f"{lark.markup(HARMONY.next_message)} {start}"
    return f"{start} {lark.rule(' | '.join(endings))}"
