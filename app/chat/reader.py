"""Splits an answer into reasoning, content and tool calls as it arrives. How it is cut into pieces changes nothing."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from nybble.app.chat.cursor import Cursor, Reading
from nybble.app.chat.syntax import CallSyntax, JsonObject, Marks, NameThenJson, Tagged, atoms
from nybble.app.chat.tools import Tool

Kind = Literal["reasoning", "content", "call", "arguments"]
NAME_RUN, BEFORE_BRACE = re.compile(r"[\w.:/-]*"), re.compile(r"[^{]*")
ARGUMENT_KEYS = ("arguments", "parameters")  # models mix the two up


class Part(NamedTuple):
    """A call's text is the function's name, and the arguments after it are its own."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class Expected:
    """What one request's answers may hold."""

    reasoning: Marks | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    calls: CallSyntax | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    is_parallel: bool = True
    is_constrained: bool = False  # content follows a grammar, so a marker within it is just text


class Reader:
    def __init__(self, expected: Expected) -> None:
        self._expected, self._cursor, self._parts = expected, Cursor(), list[Part]()
        self.is_reasoning = False
        self.num_calls, self.is_call_open, self._is_cut = 0, False, False
        self._held_space, self._trims_start = "", False
        self._reading = self._read()

    def feed(self, text: str, finish_reason: str | None = None) -> list[Part]:
        cursor = self._cursor
        cursor.text, cursor.has_ended = cursor.text + text, finish_reason is not None
        self._is_cut = finish_reason == "length"
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish_reason(self, of_engine: str | None) -> str | None:
        return "tool_calls" if of_engine == "stop" and self.num_calls and not self.is_call_open else of_engine

    def _read(self) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        if expected.reasoning:
            yield from self._read_reasoning(expected.reasoning)
        write, openings = partial(self._write, "content"), _openings(expected.calls)
        if (syntax := expected.calls) and (not syntax.trigger or expected.is_constrained or expected.must_call):
            start = cursor.position  # here a call can only start the answer
            if not (yield from self._read_calls(syntax, syntax.first)):
                cursor.position = len(cursor.text) if expected.must_call and cursor.has_ended else start
            openings = openings if self.num_calls else {}
        while syntax and (trigger := (yield from cursor.until(list(openings), write))):
            start = cursor.position
            is_call = yield from self._read_calls(syntax, openings[trigger])
            if not is_call and ((yield from cursor.next_character()) or not self._is_cut):
                write(trigger)  # nothing that the model wrote is lost
                cursor.position = start
        if not syntax:
            yield from cursor.until((), write)
        self._release("content")
        if not self.num_calls and not expected.must_call:
            self._emit("content", self._held_space)

    def _emit(self, kind: Kind, text: str) -> None:
        is_unwanted = self.num_calls > 1 and not self._expected.is_parallel and kind in ("call", "arguments")
        if text and not is_unwanted:
            self._parts.append(Part(kind, text))

    def _write(self, kind: Kind, text: str) -> None:
        """White space beside markup belongs to the markup."""
        text = self._held_space + text
        text = text.lstrip() if self._trims_start else text
        shown = text.rstrip() if kind == "reasoning" or self._expected.calls else text
        self._held_space, self._trims_start = text[len(shown) :], self._trims_start and not text
        self._emit(kind, shown)

    def _pass_markup(self) -> None:
        self._held_space, self._trims_start = "", True

    def _release(self, kind: Kind) -> None:
        """What was held back since it began like a marker. In a cut answer it most likely is one."""
        rest = self._cursor.rest
        self._cursor.position += len(rest)
        if not self._is_cut or len(rest.strip()) <= 1:
            self._write(kind, rest)

    def _read_reasoning(self, marks: Marks) -> Reading[None]:
        cursor, start = self._cursor, self._cursor.position
        if (opened := (yield from cursor.take(marks.open))) is None:
            cursor.position = start
            if not self._expected.starts_in_reasoning and (self._expected.must_call or self._is_cut):
                cursor.position = start if len(cursor.rest.strip()) == 1 else len(cursor.text)
        if opened or self._expected.starts_in_reasoning:
            self.is_reasoning, self._trims_start = True, True
            if not (yield from cursor.until([marks.close], partial(self._write, "reasoning"))):
                self._release("reasoning")
            self.is_reasoning = False
            self._pass_markup()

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
            self._open_call(name)
            if isinstance(syntax.body, NameThenJson):
                yield from cursor.run(BEFORE_BRACE)
                self.is_call_open = not (yield from cursor.json_value(partial(self._emit, "arguments")))
            else:
                yield from self._read_tagged(syntax.body, self._expected.tools.get(name, Tool(name)))

    def _open_call(self, name: str) -> None:
        self.num_calls, self.is_call_open = self.num_calls + 1, True
        self._pass_markup()
        self._emit("call", name)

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
                self._open_call(name() or "")
                is_streamed = True
                self.is_call_open = not (yield from cursor.json_value(partial(self._emit, "arguments")))
            else:
                members[key] = yield from self._whole_value()
            goes_on = yield from cursor.take(",")
        given = next((members[key] for key in argument_keys if key in members), None)
        if (yield from cursor.take("}")) and not is_streamed and name() and (given or not is_bare):
            self._open_call(name() or "")
            unquoted = _decoded(given or "null")
            self._emit("arguments", "{}" if not unquoted else unquoted if isinstance(unquoted, str) else given or "")
            self.is_call_open = False

    def _whole_value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._cursor.json_value(pieces.append)
        return "".join(pieces)

    def _read_tagged(self, body: Tagged, tool: Tool) -> Reading[None]:
        cursor, emit, separator = self._cursor, partial(self._emit, "arguments"), "{"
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
            self.is_call_open = False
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
