"""What an answer may hold, and the parts that have been read from it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from nybble.app.chat.cursor import Cursor
from nybble.app.chat.tools import Tool
from nybble.engine.schema import Schema

if TYPE_CHECKING:
    from nybble.app.chat.tool_formats.base import ToolCallFormat
    from nybble.app.chat.tool_formats.harmony import Harmony
    from nybble.app.chat.tool_formats.muse import Muse

Kind = Literal["reasoning", "content", "call", "arguments"]


class ReasoningTags(NamedTuple):
    """Around reasoning, such as `<think>` and `</think>`."""

    open: str
    close: str
    label: str = ""  # after `open`, where that opens a named channel. A model may do so anywhere in its answer
    lead: str = ""  # white space before `open`, as GLM-4.5 writes it

    def __str__(self) -> str:
        return f"within {self.open}{self.label.strip()}"


class Part(NamedTuple):
    """A call's text is the function's name, and the arguments after it are its own."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Expected:
    """What one request's answers may hold."""

    reasoning: ReasoningTags | Harmony | Muse | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    starts_in_content: bool = False  # the prompt is past the reasoning
    calls: ToolCallFormat | Harmony | Muse | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    is_parallel: bool = True
    is_constrained: bool = False  # content follows a grammar, so a marker within it is just text
    is_guided: bool = False  # calls follow a grammar, so they have no slips
    sets: Schema | None = None  # of constrained content, if it has arrays of distinct items


class Parts:
    """Collects what a parser finds."""

    def __init__(self, expected: Expected, cursor: Cursor) -> None:
        self.expected, self._cursor = expected, cursor
        self.is_reasoning = self.is_call_open = False
        self.num_calls = self.num_whole_calls = 0
        self.num_settled = 0  # no content that is still to come stands before this many characters
        self.content_spans: list[range] = []  # where the content so far stands in the text. It only grows
        self._unread: list[Part] = []
        self._held_space = ""
        self._trims_start = False
        self._begun, self._broken = set[Kind](), set[Kind]()
        self._arguments, self._content = list[str](), list[str]()
        self._call_sets: Schema | None = None  # JSON with sets is held until it is whole

    @property
    def are_calls_whole(self) -> bool:
        return self.num_whole_calls == (self.num_calls if self.expected.is_parallel else min(self.num_calls, 1))

    def take(self) -> list[Part]:
        parts, self._unread = self._unread, []
        return parts

    def emit(self, kind: Kind, text: str, offset: int = 0) -> None:
        """Content starts at `offset` from the cursor."""
        start = self._cursor.position + offset
        if kind in ("call", "arguments"):
            self.num_settled = start
        elif text and kind == "content":
            self.content_spans.append(range(start, start + len(text)))
        elif text:
            self.num_settled = start + len(text)
        if kind == "arguments":
            self._arguments.append(text)
        if kind == "content" and self.expected.sets:
            self._content.append(text)
        elif kind != "arguments" or not self._call_sets:
            self._send(kind, text)

    def write(self, kind: Kind, text: str) -> None:
        """White space beside markup belongs to the markup."""
        length = len(text)
        text = self._held_space + text
        text = text.lstrip() if self._trims_start else text
        shown = text.rstrip() if kind == "reasoning" or self.expected.calls else text
        self._held_space = text[len(shown) :]
        self._trims_start = self._trims_start and not text
        self.emit(kind, shown, length - len(text))

    def pass_markup(self) -> None:
        self._held_space, self._trims_start = "", True

    def release_space(self) -> None:
        """No markup came after it."""
        self.emit("content", self._held_space, -len(self._held_space))

    def break_paragraph(self) -> None:
        """Clients join all text of one kind, and two messages must not run into each other."""
        self._broken = self._begun & {"reasoning", "content"}

    def emit_arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def open_call(self, name: str) -> None:
        self._release_arguments()
        self.num_calls += 1
        self.is_call_open = True
        tool = self.expected.tools.get(name) if self.expected.is_guided else None
        self._call_sets = tool.schema if tool and tool.schema.has_sets else None
        self.pass_markup()
        self.emit("call", name)

    def close_call(self, is_whole: bool = True) -> None:
        """A call that is never closed is damaged. So is one whose arguments are no JSON object."""
        if is_whole and not self._is_unwanted and _is_object("".join(self._arguments)):
            self.num_whole_calls += 1
        self.is_call_open = False
        self._release_arguments()

    def finish(self) -> None:
        self._release_arguments()
        if sets := self.expected.sets:
            self._send("content", sets.without_duplicates("".join(self._content)))
            self._content = []

    @property
    def _is_unwanted(self) -> bool:
        return self.num_calls > 1 and not self.expected.is_parallel

    def _release_arguments(self) -> None:
        if self._call_sets:
            self._send("arguments", self._call_sets.without_duplicates("".join(self._arguments)))
        self._arguments = []

    def _send(self, kind: Kind, text: str) -> None:
        if text and not (self._is_unwanted and kind in ("call", "arguments")):
            self._unread.append(Part(kind, "\n\n" + text if kind in self._broken else text))
            self._begun.add(kind)
            self._broken.discard(kind)


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
