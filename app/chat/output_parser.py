"""Splits an answer into reasoning, content and tool calls as it arrives: vLLM's reasoning and tool parsers in one.

How the text is cut into pieces changes nothing.
"""

from functools import partial

from nybble.app.chat.cursor import Cursor, Parsing
from nybble.app.chat.parts import Expected, Part, Parts, ReasoningTags
from nybble.app.chat.tool_formats.base import ToolCallFormat
from nybble.app.chat.tool_formats.harmony import Harmony, parse_harmony
from nybble.app.chat.tool_formats.hermes import PYTHON_TAG
from nybble.app.chat.tool_formats.muse import Muse, parse_muse

MAX_TRIALS = 16  # of what may be calls within reasoning. Each can read to the end of the answer


class OutputParser:
    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._cursor = Cursor()
        self._num_trials = 0
        self.parts = Parts(expected, self._cursor)
        tags, calls = expected.reasoning, expected.calls
        if isinstance(tags, Harmony) or isinstance(calls, Harmony):
            self._parsing = parse_harmony(self._cursor, self.parts)
        elif isinstance(tags, Muse) or isinstance(calls, Muse):
            self._parsing = parse_muse(self._cursor, self.parts)
        else:
            self._parsing = self._read(tags, calls)

    def feed(self, text: str, finish_reason: str | None = None) -> list[Part]:
        cursor = self._cursor
        cursor.text += text
        cursor.has_ended = finish_reason is not None
        cursor.is_cut = finish_reason == "length"
        next(self._parsing, None)
        if cursor.has_ended:
            self.parts.finish()
        return self.parts.take()

    def finish_reason(self, of_engine: str | None) -> str | None:
        """An answer with a damaged call ends with `length`, the one reason that tells every client not to run it."""
        if of_engine != "stop" or not self.parts.num_calls:
            return of_engine
        return "tool_calls" if self.parts.are_calls_whole else "length"

    def _read(self, tags: ReasoningTags | None, tool_format: ToolCallFormat | None) -> Parsing[None]:
        cursor, expected, parts = self._cursor, self._expected, self.parts
        write = partial(parts.write, "content")
        openings = tool_format.openings if tool_format else {}
        if tags and (yield from self._opens_reasoning(tags)):
            yield from self._read_reasoning(tags, tool_format)
        if tool_format and (not tool_format.trigger or expected.is_constrained or expected.must_call):
            yield from self._read_leading_calls(tool_format)
            openings = openings if parts.num_calls else {}
        channel_tags = [tags.open, tags.close] if tags and tags.label and not expected.is_constrained else []
        while marker := (yield from cursor.until([*openings, *channel_tags], write)):
            start = cursor.position
            if tool_format and marker in openings:
                is_call = yield from tool_format.parse_calls(cursor, parts, openings[marker])
                if not is_call and ((yield from cursor.peek()) or not cursor.is_cut):
                    cursor.position = start
                    cursor.pass_on(start - len(marker), write)  # nothing that the model wrote is lost
            elif tags and marker == tags.open:
                yield from cursor.take(tags.label)
                parts.break_paragraph()
                yield from self._read_reasoning(tags, tool_format)
        cursor.finish(write)
        if not parts.num_calls and not expected.must_call:
            parts.release_space()

    def _read_leading_calls(self, tool_format: ToolCallFormat) -> Parsing[None]:
        """Where a call can only start the answer."""
        cursor, start = self._cursor, self._cursor.position
        if not tool_format.trigger and (yield from cursor.take(PYTHON_TAG)) is None and not cursor.is_cut:
            cursor.position = start
        start = cursor.position
        if not (yield from tool_format.parse_calls(cursor, self.parts, tool_format.first)):
            cursor.position = len(cursor.text) if self._expected.must_call and cursor.has_ended else start

    def _opens_reasoning(self, tags: ReasoningTags) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.position
        if opened := (yield from cursor.take(tags.open)):
            yield from cursor.take(tags.label)
        elif opened is None:
            cursor.position = start
            if not self._expected.starts_in_reasoning and (self._expected.must_call or cursor.is_cut):
                cursor.position = start if len(cursor.rest.strip()) == 1 else len(cursor.text)
        return opened or self._expected.starts_in_reasoning

    def _read_reasoning(self, tags: ReasoningTags, tool_format: ToolCallFormat | None) -> Parsing[None]:
        cursor, parts = self._cursor, self.parts
        parts.is_reasoning = True
        parts.pass_markup()
        write = partial(parts.write, "reasoning")
        openings = tool_format.openings if tool_format and not self._expected.is_guided else {}
        while marker := (yield from cursor.until([tags.close, *openings], write)):
            if not tool_format or marker not in openings:
                break
            start = cursor.position - len(marker)
            if (yield from self._are_last_calls(tags, tool_format, openings[marker])):
                cursor.position = start
                break
            cursor.pass_on(start, write)
        if not marker:
            cursor.finish(write)
        parts.is_reasoning = False
        parts.pass_markup()

    def _are_last_calls(self, tags: ReasoningTags, tool_format: ToolCallFormat, opening: str) -> Parsing[bool]:
        """Whether whole calls come next, and the reasoning is never closed. Otherwise they are a draft within it.

        The cursor goes past what is sure to be reasoning.
        """
        cursor, start = self._cursor, self._cursor.position
        self._num_trials += 1
        if self._num_trials > MAX_TRIALS:
            return False
        trial = Parts(self._expected, cursor)
        is_whole = (yield from tool_format.parse_calls(cursor, trial, opening)) and trial.are_calls_whole
        # An argument may hold the closing tag. If it holds a call too, it is an unfinished draft that ran on.
        text = cursor.text[start : cursor.position]
        is_whole = is_whole and not (tags.close in text and text.count(tool_format.trigger) >= trial.num_calls)
        if is_whole and (yield from cursor.until([tags.close], len)):
            cursor.position -= len(tags.close)
            return False
        cursor.position = start
        return is_whole and not cursor.is_cut
