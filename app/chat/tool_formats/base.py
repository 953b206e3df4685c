"""What the tool-call formats share: the markup around a row of calls."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, Self

from nybble.app.chat.cursor import Cursor, Parsing
from nybble.app.chat.lark import Lark
from nybble.app.chat.parts import Expected, Parts
from nybble.app.chat.tools import Tool
from nybble.engine.schema import SchemaError

ATOM = re.compile(r"\s+|<[^<>]*>|\[/?[A-Z_]+\]|<[^<>\s]*|\w+|.")
FUNCTION_NAME = re.compile(r"[\w.:/-]*")
PROBE_ARGUMENTS = {"probe_a": "ProbeValue", "probe_b": 70707}


@dataclass(frozen=True, kw_only=True)
class ToolCallFormat:
    """Calls are written as `first`, a call, any number of `between` and a call, and `last`.

    A subclass says how one call is written. Its own fields hold the markup within a call.
    """

    DESCRIPTION: ClassVar[str]  # for the log
    MAY_BE_BARE: ClassVar[bool] = False  # whether a call can be told from content without a trigger

    first: str = ""
    between: str | None = None  # None where a turn has one call at most
    last: str = ""

    @classmethod
    def find(cls, written: str, name: str) -> tuple[Self, int, int]:
        """How a template has written a call of `name` with PROBE_ARGUMENTS, and where that call starts and ends.

        Raises ValueError if it is not in this format.
        """
        raise NotImplementedError

    def parse_call(self, cursor: Cursor, parts: Parts) -> Parsing[None]:
        """Opens no call in `parts` if the text turns out to be none. Most formats start with the function's name."""
        yield from cursor.peek()
        name = yield from cursor.run(FUNCTION_NAME)
        if name and (yield from cursor.next_character()):  # or the text has ended within it
            yield from self.parse_arguments(cursor, parts, name)

    def parse_arguments(self, cursor: Cursor, parts: Parts, name: str) -> Parsing[None]:
        raise NotImplementedError

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """The grammar of one call. Raises SchemaError."""
        raise NotImplementedError

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Needed only of the formats in `implied`."""
        raise NotImplementedError

    def write_calls(self, functions: Iterable[Mapping[str, Any]]) -> str:
        calls = [self.write_call(function["name"], function["arguments"]) for function in functions]
        return self.first + (self.between or "").join(calls) + self.last

    def refined(self, render_call: Callable[[dict[str, Any]], str]) -> Self:
        """For a format that learns more from how the template writes other arguments. Raises ValueError."""
        return self

    def shown_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """As the template is given it."""
        return tool

    def shown_arguments(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of an earlier call, as the template is given them."""
        return arguments

    @property
    def trigger(self) -> str:
        """What shows that calls begin. Empty where a call is bare JSON, which must then start the answer."""
        first = self.first.strip()
        tag = re.search(r"<[^<>]*>|\[[A-Z_]+\]", first)
        return first[: tag.end()] if tag else first

    @property
    def openings(self) -> dict[str, str]:
        """Each text that begins calls in the middle of an answer, with the markup between it and the first call."""
        return {self.trigger: self.first.lstrip().removeprefix(self.trigger)} if self.trigger else {}

    @property
    def markup(self) -> list[str]:
        return [value for value in astuple(self) if isinstance(value, str)]

    def parse_calls(self, cursor: Cursor, parts: Parts, opening: str) -> Parsing[bool]:
        """After a trigger, and then `opening`. False if they were no calls after all."""
        num_before = parts.num_calls
        is_next = yield from cursor.take(opening)
        while is_next:
            start, count = cursor.position, parts.num_calls
            yield from self.parse_call(cursor, parts)
            if parts.num_calls == count:
                if (yield from cursor.next_character()):
                    cursor.position = start
                break
            is_next = yield from cursor.take(self.between or ";")
        if parts.num_calls == num_before:
            return False
        if not is_next or not (self.between or "").strip(", \n"):  # that much may also follow the last call
            for atom in atoms(self.last):
                yield from cursor.take(atom)
        return True

    def calls_rule(self, lark: Lark, expected: Expected) -> str:
        """The grammar of all that follows `first`."""
        options = []
        for tool in expected.tools.values():
            try:
                options.append(self.call_rule(lark, tool))
            except SchemaError as error:
                raise tool.schema_error(error) from None
        rule = call = lark.rule(" | ".join(options))
        if self.between is not None and expected.is_parallel:
            rule += f" ({lark.markup(self.between)} {call})*"
        if not self.last:
            return rule
        # Some templates write a line break after the last call. Were it forbidden, it could only lead to another call.
        endings = dict.fromkeys(filter(None, [self.last.rstrip(), self.last]))
        rule += f" ({' | '.join(map(lark.markup, endings))})"
        return rule if self.last.strip() else f"{rule}?"

    def __str__(self) -> str:
        return f"{self.DESCRIPTION} after {self.trigger}" if self.trigger else f"bare {self.DESCRIPTION}"


def atoms(markup: str) -> list[str]:
    """Tags, words, runs of white space and single signs."""
    return ATOM.findall(markup)
