"""Splits an answer into reasoning, content and tool calls as it arrives. How it is cut into pieces changes nothing."""

import json
import re
from contextlib import suppress
from functools import partial

from nybble.app.chat.bare_keys_reading import read_bare_keys
from nybble.app.chat.cursor import Cursor, Reading
from nybble.app.chat.harmony_reading import read_channels
from nybble.app.chat.parts import Expected, Kind, Part, Parts
from nybble.app.chat.syntax import (
    PYTHON_TAG,
    BareKeys,
    CallSyntax,
    Channels,
    JsonObject,
    Marks,
    NameThenJson,
    Tagged,
    atoms,
)
from nybble.app.chat.tools import Tool

__all__ = ["Expected", "Part", "Reader"]

NAME_RUN, BEFORE_BRACE = re.compile(r"[\w.:/-]*"), re.compile(r"[^{]*")
ARGUMENT_KEYS = ("arguments", "parameters")  # models mix the two up


class Reader:
    def __init__(self, expected: Expected) -> None:
        self._expected, self._cursor, self._parts = expected, Cursor(), Parts(expected)
        marks, calls = expected.reasoning, expected.calls
        if isinstance(marks, Channels) or isinstance(calls, Channels):
            self._reading = read_channels(self._cursor, self._parts, expected)
        else:
            self._reading = self._read(marks, calls)

    @property
    def is_reasoning(self) -> bool:
        return self._parts.is_reasoning

    @property
    def num_calls(self) -> int:
        return self._parts.num_calls

    def feed(self, text: str, finish_reason: str | None = None) -> list[Part]:
        cursor = self._cursor
        cursor.text, cursor.has_ended = cursor.text + text, finish_reason is not None
        cursor.is_cut = finish_reason == "length"
        next(self._reading, None)
        return self._parts.take()

    def finish_reason(self, of_engine: str | None) -> str | None:
        return "tool_calls" if of_engine == "stop" and self.num_calls and not self._parts.is_call_open else of_engine

    def _read(self, marks: Marks | None, syntax: CallSyntax | None) -> Reading[None]:
        cursor, expected, parts = self._cursor, self._expected, self._parts
        write, openings = partial(parts.write, "content"), _openings(syntax)
        if marks and (yield from self._opens_reasoning(marks)):
            yield from self._read_reasoning(marks, syntax)
        start = cursor.position
        if syntax and not syntax.trigger and (yield from cursor.take(PYTHON_TAG)) is None and not cursor.is_cut:
            cursor.position = start
        if syntax and (not syntax.trigger or expected.is_constrained or expected.must_call):
            start = cursor.position  # here a call can only start the answer
            if not (yield from self._read_calls(syntax, syntax.first)):
                cursor.position = len(cursor.text) if expected.must_call and cursor.has_ended else start
            openings = openings if self.num_calls else {}
        channel_marks = [marks.open, marks.close] if marks and marks.label and not expected.is_constrained else []
        while marker := (yield from cursor.until([*openings, *channel_marks], write)):
            start = cursor.position
            if syntax and marker in openings:
                is_call = yield from self._read_calls(syntax, openings[marker])
                if not is_call and ((yield from cursor.next_character()) or not cursor.is_cut):
                    write(marker)  # nothing that the model wrote is lost
                    cursor.position = start
            elif marks and marker == marks.open:
                yield from cursor.take(marks.label)
                parts.break_paragraph()
                yield from self._read_reasoning(marks, syntax)
        self._release("content")
        if not self.num_calls and not expected.must_call:
            parts.release_space()

    def _release(self, kind: Kind) -> None:
        self._parts.write(kind, self._cursor.leftover())

    def _opens_reasoning(self, marks: Marks) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.position
        if opened := (yield from cursor.take(marks.open)):
            yield from cursor.take(marks.label)
        elif opened is None:
            cursor.position = start
            if not self._expected.starts_in_reasoning and (self._expected.must_call or cursor.is_cut):
                cursor.position = start if len(cursor.rest.strip()) == 1 else len(cursor.text)
        return opened or self._expected.starts_in_reasoning

    def _read_reasoning(self, marks: Marks, syntax: CallSyntax | None) -> Reading[None]:
        cursor, parts = self._cursor, self._parts
        parts.is_reasoning = True
        parts.pass_markup()
        # A call ends a channel that was left open. Within <think>, it may be only a draft.
        ends = [marks.close, *([syntax.trigger] if marks.label and syntax and syntax.trigger else [])]
        if not (end := (yield from cursor.until(ends, partial(parts.write, "reasoning")))):
            self._release("reasoning")
        elif end != marks.close:
            cursor.position -= len(end)
        parts.is_reasoning = False
        parts.pass_markup()

    def _read_calls(self, syntax: CallSyntax, opening: str) -> Reading[bool]:
        """After a trigger, and then `opening`. False if they were no calls after all."""
        cursor, num_before = self._cursor, self.num_calls
        is_next = yield from cursor.take(opening)
        while is_next:
            start, count = cursor.position, self.num_calls
            yield from self._read_body(syntax)
            if self.num_calls == count:
                cursor.position = start if (yield from cursor.next_character()) else cursor.position
                break
            is_next = yield from cursor.take(syntax.between or ";")
        if self.num_calls == num_before:
            return False
        if not is_next:
            for atom in atoms(syntax.last):
                yield from cursor.take(atom)
        return True

    def _read_body(self, syntax: CallSyntax) -> Reading[None]:
        cursor = self._cursor
        if isinstance(syntax.body, JsonObject):
            yield from self._read_object(syntax.body, is_bare=not syntax.trigger)
            return
        yield from cursor.sign()
        if (name := (yield from cursor.run(NAME_RUN))) and cursor.rest:
            self._parts.open_call(name)
            if isinstance(syntax.body, NameThenJson):
                yield from cursor.run(BEFORE_BRACE)
                self._parts.is_call_open = not (yield from cursor.json_value(partial(self._parts.emit, "arguments")))
            elif isinstance(syntax.body, BareKeys):
                yield from read_bare_keys(cursor, self._parts, syntax.body.quote, syntax.last.strip())
            else:
                yield from self._read_tagged(syntax.body, self._expected.tools.get(name, Tool(name)))

    def _read_object(self, body: JsonObject, is_bare: bool) -> Reading[None]:
        """Its members may come in any order. Bare JSON is a call only if it names a tool and has arguments."""
        cursor, members, is_streamed = self._cursor, dict[object, str](), False
        argument_keys = (body.arguments_key, *ARGUMENT_KEYS)

        def name() -> str | None:
            found = _decoded(members.get(body.name_key, ""))
            return found if isinstance(found, str) and (not is_bare or found in self._expected.tools) else None

        goes_on = yield from cursor.take("{")
        while goes_on and (yield from cursor.sign()) == '"':
            key = _decoded((yield from self._whole_value()))
            is_foreign = is_bare and not is_streamed and key not in (body.name_key, *argument_keys, "type", "id")
            if is_foreign or not (yield from cursor.take(":")):
                return
            if key in argument_keys and not is_streamed and name() and (yield from cursor.sign()) == "{":
                self._parts.open_call(name() or "")
                is_streamed = True
                self._parts.is_call_open = not (yield from cursor.json_value(partial(self._parts.emit, "arguments")))
            else:
                members[key] = yield from self._whole_value()
            goes_on = yield from cursor.take(",")
        given = next((members[key] for key in argument_keys if key in members), None)
        if (yield from cursor.take("}")) and not is_streamed and name() and (given or not is_bare):
            self._parts.open_call(name() or "")
            unquoted = _decoded(given or "null")
            self._parts.emit(
                "arguments", "{}" if not unquoted else unquoted if isinstance(unquoted, str) else given or ""
            )
            self._parts.is_call_open = False

    def _whole_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._cursor.json_value(pieces.append)
        return "".join(pieces)

    def _read_tagged(self, body: Tagged, tool: Tool) -> Reading[None]:
        cursor, emit, separator = self._cursor, partial(self._parts.emit, "arguments"), "{"
        closing = body.after_value.strip()
        yield from cursor.take(body.after_name)
        while has_key := (yield from cursor.take(body.before_key)):
            pieces: list[str] = []
            if not (yield from cursor.until([body.after_key.split()[0]], pieces.append)):
                break
            yield from cursor.take("".join(body.after_key.split()[1:]))
            if body.after_key.endswith("\n") and (yield from cursor.next_character()) == "\n":
                cursor.position += 1
            key, pieces = "".join(pieces).strip(), []
            emit(f"{separator}{_encoded(key)}: ")
            separator, markers = ", ", list({closing, body.after_value.rstrip()})
            if tool.is_plain_text(key):
                emit('"')
                if not (yield from cursor.until(markers, lambda text: emit(_encoded(text)[1:-1]))):
                    break
                emit('"')
            elif (yield from cursor.until(markers, pieces.append)):
                emit(_encoded(tool.value_of(key, "".join(pieces))))
            else:
                break
        if has_key is False and (yield from cursor.sign()):
            emit("{}" if separator == "{" else "}")
            self._parts.is_call_open = False
        else:
            cursor.position = len(cursor.text)


def _openings(syntax: CallSyntax | None) -> dict[str, str]:
    """Each trigger, with the markup between it and a call."""
    if syntax is None or not syntax.trigger:
        return {}
    rest = syntax.first.strip().removeprefix(syntax.trigger)
    # Qwen3-Coder often leaves the outer tag out.
    return {syntax.trigger: rest} | ({rest.strip(): ""} if isinstance(syntax.body, Tagged) and "<" in rest else {})


def _decoded(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    return None


def _encoded(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
