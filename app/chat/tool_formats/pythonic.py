"""Calls as Python writes them, `f(city='Oslo', days=2)`: LFM2 and Olmo 3. They are read as text, and never evaluated.

Models mix Python's literals with JSON's, as their templates do, so both are taken.
"""

import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from nybble.app.chat.cursor import Cursor, Parsing, to_json
from nybble.app.chat.lark import Lark
from nybble.app.chat.parts import Parts
from nybble.app.chat.schema_grammar import LiteralGrammar
from nybble.app.chat.tool_formats.base import ToolCallFormat, atoms
from nybble.app.chat.tool_formats.gemma4 import JSON_SCALAR
from nybble.app.chat.tool_formats.qwen3_coder import PythonGrammar
from nybble.app.chat.tools import PYTHON_WORDS, Tool
from nybble.engine.schema import SchemaError
from nybble.engine.structured import literal

PROBED_ARGUMENTS = re.compile(r"""\(probe_a=(['"])ProbeValue\1, ?probe_b=70707\)""")
KEYWORD, WORD, HEX_DIGITS = re.compile(r"""[^=,()'"\n]*"""), re.compile(r"[\w.+-]*"), re.compile(r"[0-9a-fA-F]*")
QUOTE_RUNS = {"'": re.compile("'*"), '"': re.compile('"*')}
ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
CLOSERS = {"{": "}", "[": "]", "(": ")"}
AS_JSON = {"(": "[", ")": "]"}  # a tuple is an array


@dataclass(frozen=True)
class PythonicFormat(ToolCallFormat):
    DESCRIPTION = "Python calls"

    bare_quote: str = ""  # what the template puts around a string, if it escapes nothing within

    @classmethod
    def find(cls, written: str, name: str) -> tuple[Self, int, int]:
        start = written.index(name)
        found = PROBED_ARGUMENTS.match(written, start + len(name))
        if not found:
            raise ValueError
        return cls(found[1]), start, found.end()

    def parse_arguments(self, cursor: Cursor, parts: Parts, name: str) -> Parsing[None]:
        if not (yield from cursor.take("(")):
            return
        parts.open_call(name)
        is_whole = yield from ArgumentParser(cursor, parts).parse()
        if not is_whole:  # its rest is not content
            call_end = atoms(self.last.strip())[-1:]
            found = yield from cursor.until(call_end, len)
            cursor.position = cursor.position - len(found) if found else len(cursor.text)
        parts.close_call(is_whole)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        return f"{literal(tool.name)} {KeywordGrammar(lark, tool).rule(tool.signatures(tool.schema))}"

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        written = [
            f"{key}={to_json(value) if isinstance(value, str | Mapping) else repr(value)}"
            for key, value in arguments.items()
        ]
        return f"{name}({', '.join(written)})"

    def refined(self, render_call: Callable[[dict[str, Any]], str]) -> Self:
        return self if "Probe\\Value" in render_call({"probe_a": "Probe\\Value"}) else replace(self, bare_quote="")

    def shown_arguments(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The model imitates its earlier calls, so they must read back as they were."""
        if not (quote := self.bare_quote):
            return arguments
        escapes = {ord("\\"): "\\\\", ord(quote): f"\\{quote}"}
        return {key: value.translate(escapes) if isinstance(value, str) else value for key, value in arguments.items()}


class ArgumentParser:
    """Turns one call's arguments into JSON as they arrive. Each method gives False for a call that is broken or cut."""

    def __init__(self, cursor: Cursor, parts: Parts) -> None:
        self._cursor, self._emit, self._is_guided = cursor, parts.emit_arguments, parts.expected.is_guided

    def parse(self) -> Parsing[bool]:
        """After the opening parenthesis."""
        cursor = self._cursor
        keywords: set[str] = set()
        self._emit("{")
        while not (yield from cursor.take(")")):
            yield from cursor.peek()
            keyword = (yield from cursor.run(KEYWORD)).strip()
            if not keyword or keyword in keywords or not (yield from cursor.take("=")):
                return False
            self._emit(f"{', ' if keywords else ''}{to_json(keyword)}: ")
            keywords.add(keyword)
            if not (yield from self._read_value()):
                return False
            if not (yield from cursor.take(",")) and (yield from cursor.peek()) != ")":
                return False
        self._emit("}")
        return True

    def _read_value(self) -> Parsing[bool]:
        """A loop and not a recursion, so no depth of brackets can overflow the stack."""
        cursor = self._cursor
        closers: list[str] = []
        separator = ""
        while sign := (yield from cursor.peek()):
            if closers and sign == closers[-1]:
                cursor.position += 1
                self._emit(AS_JSON.get(sign, closers[-1]))
                closers.pop()
            else:
                self._emit(separator)
                if closers[-1:] == ["}"] and not (yield from self._read_key()):
                    return False
                if (sign := (yield from cursor.peek())) in CLOSERS:
                    cursor.position += 1
                    self._emit(AS_JSON.get(sign, sign))
                    closers.append(CLOSERS[sign])
                    separator = ""
                    continue
                if not (yield from self._read_scalar(is_argument=not closers)):
                    return False
            if not closers:
                return True
            separator = ", "
            if not (yield from cursor.take(",")) and (yield from cursor.peek()) != closers[-1]:
                return False
        return False

    def _read_key(self) -> Parsing[bool]:
        cursor = self._cursor
        if (yield from cursor.peek()) in QUOTE_RUNS:
            yield from self._read_string(is_argument=False)
        elif word := (yield from cursor.run(WORD)):  # such as a number, which JSON has to quote
            self._emit(to_json(word))
        if is_whole := bool((yield from cursor.take(":"))):
            self._emit(": ")
        return is_whole

    def _read_scalar(self, is_argument: bool) -> Parsing[bool]:
        cursor = self._cursor
        if (yield from cursor.peek()) in QUOTE_RUNS:
            return (yield from self._read_string(is_argument))
        word = yield from cursor.run(WORD)
        value = _scalar_as_json(word) if (yield from cursor.next_character()) else ""
        self._emit(value)
        return bool(value)

    def _read_string(self, is_argument: bool) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.position
        quotes = yield from cursor.run(QUOTE_RUNS[cursor.text[start]])
        quote = quotes[:3] if len(quotes) >= 3 else quotes[0]
        cursor.position = start + len(quote)
        may_slip = is_argument and len(quote) == 1 and not self._is_guided
        self._emit('"')
        while mark := (yield from cursor.until([quote, "\\"], self._emit_text)):
            if mark != quote:
                yield from self._read_escape()
            elif may_slip and not (yield from self._ends_argument()):
                self._emit_text(quote)
            else:
                self._emit('"')
                return True
        return False

    def _ends_argument(self) -> Parsing[bool]:
        """Some templates leave the quote in `'it's'` unescaped, so their models do too. What follows it tells."""
        cursor, start = self._cursor, self._cursor.position
        has_comma = yield from cursor.take(",")
        if (yield from cursor.take(")")):
            closed_at = cursor.position
            sign = yield from cursor.peek()
            is_end = sign in ("", "]", ",", "<") or "\n" in cursor.text[closed_at : cursor.position]
        else:
            yield from cursor.peek()
            keyword = (yield from cursor.run(KEYWORD)) if has_comma else ""
            sign = yield from cursor.next_character()
            is_end = not sign or (sign == "=" and bool(keyword))
        cursor.position = start
        return is_end

    def _read_escape(self) -> Parsing[None]:
        """After a backslash. As in Python, one that starts no escape stays."""
        cursor, start = self._cursor, self._cursor.position
        letter = yield from cursor.next_character()
        cursor.position += len(letter)
        if letter in ESCAPES:
            self._emit_text(ESCAPES[letter])
            return
        if count := NUM_HEX_DIGITS.get(letter):
            digits = (yield from cursor.run(HEX_DIGITS))[:count]
            if len(digits) == count and int(digits, 16) <= sys.maxunicode:
                cursor.position = start + 1 + count
                self._emit(json.dumps(chr(int(digits, 16)))[1:-1])  # in ASCII, as it may be half of a surrogate pair
                return
        if (yield from cursor.next_character()):  # or the text is cut within the escape
            cursor.position = start
            self._emit_text("\\")

    def _emit_text(self, text: str) -> None:
        self._emit(to_json(text)[1:-1])


def _scalar_as_json(word: str) -> str:
    """Empty for what is no literal."""
    word = PYTHON_WORDS.get(word, word)
    if JSON_SCALAR.fullmatch(word):
        return word
    with suppress(ValueError):
        return str(int(word))
    with suppress(ValueError):
        if math.isfinite(float(word)):
            return str(float(word))
    return ""


class ValueGrammar(PythonGrammar):
    """In Python's spelling or JSON's."""

    FREE_KEY = r"""/('[^'\\\x00-\x1f]{0,128}'|"[^"\\\x00-\x1f]{0,128}"): /"""
    ESCAPE = r"""\\([\\'"bfnrt]|x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3})"""
    NEEDS_ESCAPE = ""  # the templates write a line break as it is

    def _key_terminal(self, key: str) -> str:
        return self._spellings(key, ": ")

    def _constant(self, value: object) -> str:
        return self._spellings(value)

    def _spellings(self, value: object, after: str = "") -> str:
        return f"({' | '.join(literal(text + after) for text in dict.fromkeys([repr(value), to_json(value)]))})"


class KeywordGrammar(LiteralGrammar):
    """The arguments in their parentheses."""

    BRACES = "()"
    COMMA = '", "'
    FREE_KEY = r"/[\w$@][\w$@.\/-]{0,127}=/"

    def __init__(self, lark: Lark, tool: Tool) -> None:
        super().__init__(lark, tool)
        self._values = ValueGrammar(lark, tool)

    def _value(self, schema: object) -> str:
        return self._values.rule(self._tool.schema.options(schema))

    def _key_terminal(self, key: str) -> str:
        if not key or key != key.strip() or not KEYWORD.fullmatch(key):
            raise SchemaError(f"a Python call cannot name the parameter {key[:80]!r}")
        return literal(f"{key}=")

    def _constant(self, value: object) -> str:
        """An `enum` of whole calls."""
        members = value.items() if isinstance(value, dict) else ()
        written = [f"{self._key_terminal(key)} {self._values.rule([{'enum': [member]}])}" for key, member in members]
        return f'"(" {f" {self.COMMA} ".join(written)} ")"'
