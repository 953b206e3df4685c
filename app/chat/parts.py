"""What an answer may hold, and the parts that have been read from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nybble.app.chat.syntax import CallSyntax, Channels, Marks
from nybble.app.chat.tools import Tool

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A call's text is the function's name, and the arguments after it are its own."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Expected:
    """What one request's answers may hold."""

    reasoning: Marks | Channels | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    starts_in_content: bool = False  # the prompt is past the reasoning
    calls: CallSyntax | Channels | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    is_parallel: bool = True
    is_constrained: bool = False  # content follows a grammar, so a marker within it is just text


class Parts:
    def __init__(self, expected: Expected) -> None:
        self._expected, self._unread = expected, list[Part]()
        self.is_reasoning, self.num_calls, self.is_call_open = False, 0, False
        self._held_space, self._trims_start = "", False
        self._begun, self._broken = set[Kind](), set[Kind]()

    def take(self) -> list[Part]:
        parts, self._unread = self._unread, []
        return parts

    def emit(self, kind: Kind, text: str) -> None:
        is_unwanted = self.num_calls > 1 and not self._expected.is_parallel and kind in ("call", "arguments")
        if text and not is_unwanted:
            self._unread.append(Part(kind, "\n\n" + text if kind in self._broken else text))
            self._begun.add(kind)
            self._broken.discard(kind)

    def write(self, kind: Kind, text: str) -> None:
        """White space beside markup belongs to the markup."""
        text = self._held_space + text
        text = text.lstrip() if self._trims_start else text
        shown = text.rstrip() if kind == "reasoning" or self._expected.calls else text
        self._held_space, self._trims_start = text[len(shown) :], self._trims_start and not text
        self.emit(kind, shown)

    def pass_markup(self) -> None:
        self._held_space, self._trims_start = "", True

    def release_space(self) -> None:
        """No markup came after it."""
        self.emit("content", self._held_space)

    def break_paragraph(self) -> None:
        """Clients join all text of one kind, and two messages must not run into each other."""
        self._broken = self._begun & {"reasoning", "content"}

    def open_call(self, name: str) -> None:
        self.num_calls, self.is_call_open = self.num_calls + 1, True
        self.pass_markup()
        self.emit("call", name)
