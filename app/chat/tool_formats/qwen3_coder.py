"""Tagged parameters, `f><parameter=key>value</parameter>`, as in Qwen3-Coder and GLM. A string has no quotes.

Nothing in a value is escaped, so a value may hold any tag. The template's own delimiter, before the next parameter or
the end of the call, always ends it. Any other tag is either a slip or text, and the rest of the answer tells which.
"""

import ast
import json
import re
import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, Self

from nybble.app.chat.cursor import SPACE, Cursor, Parsing, Sink, to_json
from nybble.app.chat.lark import Lark
from nybble.app.chat.parts import Parts
from nybble.app.chat.schema_grammar import (
    NUMBER_KEYWORDS,
    LiteralGrammar,
    choices_of,
    count_of,
    skip_unenforced,
    string_terminal,
    written_types,
)
from nybble.app.chat.tool_formats.base import ToolCallFormat, atoms
from nybble.app.chat.tools import PYTHON_WORDS, Tool
from nybble.engine.enforceable import patterns_of
from nybble.engine.schema import Flat, Schema, SchemaError, listed, member_of, properties_of, required_of, types_of
from nybble.engine.structured import json_rule, literal

PROBED_ARGUMENTS = re.compile(r"(.*?)probe_a(.*?)ProbeValue(.*?)probe_b\2(70707)", re.DOTALL)
MAX_STEPS = 10_000  # this runs in the server's event loop
FREE_KEY = r"/[\w$@][\w$@.\/-]{0,127}/"
NUMBERS = {"integer": "/-?(0|[1-9][0-9]{0,99})/"}
NUMBERS["number"] = rf"({NUMBERS['integer']} /(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?/)"
QUOTES = "'\""


@dataclass(frozen=True)
class Qwen3CoderFormat(ToolCallFormat):
    DESCRIPTION = "tagged parameters"

    after_name: str
    before_key: str
    after_key: str
    after_value: str
    prints_python: bool = False  # a list or a dict, and not its JSON

    @classmethod
    def find(cls, written: str, name: str) -> tuple[Self, int, int]:
        start = written.index(name)
        found = PROBED_ARGUMENTS.match(written, start + len(name))
        if not found:
            raise ValueError
        tag_start = found[1].rindex("<")
        after_name, before_key = found[1][:tag_start], found[1][tag_start:]
        after_key, after_value = found[2], found[3].removesuffix(before_key)
        if not (after_key.strip() and after_value.strip()):
            raise ValueError
        end = written.index(after_value.rstrip(), found.end()) + len(after_value)
        return cls(after_name, before_key, after_key, after_value), start, end

    def parse_arguments(self, cursor: Cursor, parts: Parts, name: str) -> Parsing[None]:
        return TaggedParser(cursor, parts, self, name).parse()

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        return TaggedGrammar(lark, tool, self).call()

    def refined(self, render_call: Callable[[dict[str, Any]], str]) -> Self:
        if "<![CDATA[" in render_call({"probe_a": "<\n"}):  # MiniCPM5 quotes such a value, and this format does not
            raise ValueError
        return replace(self, prints_python=repr(["ProbeItem"]) in render_call({"probe_a": ["ProbeItem"]}))

    @property
    def openings(self) -> dict[str, str]:
        """Qwen3-Coder often leaves the outer tag out."""
        openings = super().openings
        inner = openings[self.trigger]
        return openings | {inner.strip(): ""} if "<" in inner else openings


class TaggedValues:
    """What a parameter's text stands for. The format writes 7 and "7" alike, so the schema must tell."""

    def __init__(self, tool: Tool) -> None:
        self._schema = Schema(tool.parameters, max_steps=MAX_STEPS)
        self._signatures: list[Flat] = [{}]
        self.keys: set[str] = set()  # that the tool lists
        with suppress(SchemaError):
            signatures = tool.signatures(self._schema)
            self.keys = {key for signature in signatures for key in properties_of(signature)}
            self._signatures = signatures

    def is_text(self, key: str) -> bool:
        """Whatever it spells."""
        with suppress(SchemaError):
            options = [option for member in self._members(key) for option in self._schema.options(member)]
            return bool(options) and all(map(_holds_only_text, options))
        return False

    def needs_others(self, key: str) -> bool:
        """Whether its type depends on the other parameters."""
        members = self._members(key)
        return any(member != members[0] for member in members)

    def is_unfinished(self, key: str, text: str) -> bool:
        """Whether it can only be the start of a list or an object, in one of whose strings it has stopped."""
        if not text.lstrip().startswith(("[", "{")) or any(self._fits(member, text) for member in self._members(key)):
            return False
        return self._value(True, text) is text

    def as_json(self, key: str, text: str) -> str:
        return _as_json(self._value(next(iter(self._members(key)), True), text), text)

    def all_as_json(self, texts: Mapping[str, str]) -> dict[str, str]:
        """All of a call's parameters, by the first signature that they fit."""
        for signature in self._signatures:
            values = {key: self._value(member_of(signature, key), text) for key, text in texts.items()}
            if self._fits(signature, values):
                return {key: _as_json(values[key], text) for key, text in texts.items()}
        return {key: self.as_json(key, text) for key, text in texts.items()}

    def _members(self, key: str) -> list[Any]:
        members = [member_of(signature, key) for signature in self._signatures]
        return [member for member in members if member is not False]

    def _value(self, schema: object, text: str) -> Any:
        try:
            value = _parsed(text)
        except ValueError:
            return text
        may_be_text = self._fits(schema, text)
        return text if may_be_text and (isinstance(value, str) or not self._fits(schema, value)) else value

    def _fits(self, schema: object, value: object) -> bool:
        try:
            return Schema(self._schema.root, max_steps=MAX_STEPS).fits(schema, value)
        except SchemaError:
            return True


class TaggedParser:
    """Turns one call's parameters into JSON as they arrive."""

    def __init__(self, cursor: Cursor, parts: Parts, tool_format: Qwen3CoderFormat, name: str) -> None:
        self._cursor, self._parts, self._format, self._name = cursor, parts, tool_format, name
        self._opener, self._closer = tool_format.before_key.strip(), tool_format.after_value.strip()
        self._delimiter = tool_format.after_value.rstrip()  # the closer, with the line break before it
        self._ends = [atom for atom in atoms(tool_format.last) if atom.strip()]  # the tags after a call
        self._starts = [atom for atom in atoms(tool_format.first) if len(atom.strip()) > 1]
        self._texts: dict[str, str] = {}  # the parameters so far
        self._late_keys: list[str] = []  # whose type only the other parameters tell
        self._separator = "{"
        self._is_consistent = True

    @cached_property
    def _values(self) -> TaggedValues:
        return TaggedValues(self._parts.expected.tools.get(self._name, Tool(self._name)))

    def parse(self) -> Parsing[None]:
        """After the name. If neither a parameter nor the call's end follows, the model only spoke of the tag."""
        cursor = self._cursor
        if (yield from cursor.take(self._format.after_name)) is None:
            return
        if self._ends and not (yield from cursor.comes_next(self._opener, *self._ends)):
            if cursor.is_cut and (yield from cursor.peek()) and (yield from cursor.take(self._opener)) is not None:
                yield from cursor.take(self._ends[0])
            return
        self._parts.open_call(self._name)
        is_whole = True
        while is_whole and (yield from cursor.take(self._opener)):
            is_whole = yield from self._read_parameter()
        if is_whole and ((yield from cursor.comes_next(*self._ends)) if self._ends else not cursor.is_cut):
            self._close()
            return
        yield from cursor.end()  # it is cut or broken, and its rest is not content
        cursor.position = len(cursor.text)

    def _read_parameter(self) -> Parsing[bool]:
        """False if the answer ends first. A value that can only be a string is sent as it arrives."""
        key = yield from self._read_key()
        if key is None:
            return False
        pieces: list[str] = []
        is_streamed = key not in self._texts and self._values.is_text(key)

        def sink(text: str) -> None:
            pieces.append(text)
            if is_streamed:
                self._parts.emit_arguments(to_json(text)[1:-1])

        if is_streamed:
            self._emit_member(key, '"')
        is_guided = self._parts.expected.is_guided
        if not (yield from self._read_guided_value(key, sink, pieces) if is_guided else self._read_value(key, sink)):
            return False
        text = "".join(pieces)
        if key in self._texts:  # JSON would lose one of the two
            self._is_consistent = self._is_consistent and self._texts[key] == text
        elif is_streamed:
            self._parts.emit_arguments('"')
        elif self._values.needs_others(key):
            self._late_keys.append(key)
        else:
            self._emit_member(key, self._values.as_json(key, text))
        self._texts[key] = text
        return True

    def _emit_member(self, key: str, value: str) -> None:
        self._parts.emit_arguments(f"{self._separator}{to_json(key)}: {value}")
        self._separator = ", "

    def _close(self) -> None:
        if self._late_keys:
            values = self._values.all_as_json(self._texts)
            for key in self._late_keys:
                self._emit_member(key, values[key])
        self._parts.emit_arguments("}" if self._texts else "{}")
        self._parts.close_call(self._is_consistent)

    def _read_key(self) -> Parsing[str | None]:
        cursor, keys = self._cursor, self._values.keys
        first, *others = self._format.after_key.split()
        pieces: list[str] = []
        while (yield from cursor.until([first], pieces.append)):
            key = "".join(pieces)
            if key in keys or not any(listed_key.startswith(key + first) for listed_key in keys):
                break
            pieces.append(first)  # it is a part of the key, as in `a->b`
        else:
            return None
        if others and not (yield from cursor.peek()):
            return None
        yield from cursor.take("".join(others))
        if self._format.after_key.endswith("\n") and (yield from cursor.next_character()) == "\n":
            cursor.position += 1
        return key if key in keys else key.strip()

    def _read_guided_value(self, key: str, sink: Sink, pieces: list[str]) -> Parsing[bool]:
        """A grammar allows no slip, and the delimiter only within a quoted string."""
        while delimiter := (yield from self._cursor.until([self._format.after_value], sink)):
            if not self._values.is_unfinished(key, "".join(pieces)):
                return True
            sink(delimiter)
        return False

    def _read_value(self, key: str, sink: Sink) -> Parsing[bool]:
        """False if the answer ends first."""
        cursor = self._cursor
        is_in_lines = self._delimiter != self._closer
        has_slipped = is_in_lines and not cursor.text.endswith("\n", 0, cursor.position)
        line_starts = [f"\n{tag}" for tag in (self._opener, *self._ends)] if is_in_lines else []
        while tag := (yield from cursor.until([self._delimiter, self._closer, *line_starts], sink)):
            start = cursor.position - len(tag)
            if tag == self._delimiter and (yield from self._is_surely_followed()):
                return True
            yield from cursor.end()
            after = start if tag in line_starts else cursor.position
            if self._ends_value(key, after, tag == self._delimiter or has_slipped):
                cursor.position = after
                return True
            cursor.position = start + 1 if tag in line_starts else cursor.position
            cursor.pass_on(start, sink)
        return False

    def _is_surely_followed(self) -> Parsing[bool]:
        """By a parameter, or by the end of the call and no prose."""
        cursor, start = self._cursor, self._cursor.position
        is_sure = yield from cursor.comes_next(self._opener)
        if not is_sure:
            for tag in self._ends:
                yield from cursor.take(tag)
            is_sure = not (yield from cursor.peek()) or (
                cursor.position > start and (yield from cursor.comes_next(*self._starts[:1]))
            )
        cursor.position = start
        return is_sure

    def _ends_value(self, key: str, position: int, may_be_any_key: bool) -> bool:
        """Whether the markup of the call goes on at `position`, in an answer that has ended."""
        cursor, text = self._cursor, self._cursor.text
        space = SPACE.match(text, position)
        position = space.end() if space else position
        if text.startswith(self._opener, position):
            if self._has_unopened_delimiter(position):
                return False
            rest = text[position + len(self._opener) :]
            next_key, mark, rest = rest.partition(self._format.after_key.split()[0])
            rest_of_call = rest.partition(self._starts[0])[0] if self._starts else rest
            is_repeated = self._opener + next_key + mark in rest_of_call
            is_due = next_key.strip() in self._values.keys - {key, *self._texts} or not self._values.keys
            is_last_chance = self._delimiter not in rest and not cursor.is_cut
            return not is_repeated and (is_due or may_be_any_key or is_last_chance)
        if text.startswith(tuple(self._ends), position):
            next_opener = text.find(self._opener, position)
            is_stray = next_opener >= 0 and not any(tag in text[position:next_opener] for tag in self._starts)
            return not is_stray and not self._has_unopened_delimiter(position)
        return position == len(text) or (cursor.is_cut and self._opener.startswith(text[position:]))

    def _has_unopened_delimiter(self, position: int) -> bool:
        """Then it is the one that ends the value."""
        starts, first_openers = _delimiters(self._cursor.text, self._opener, self._delimiter, tuple(self._ends))
        index = bisect_left(starts, position)
        return index < len(starts) and first_openers[index] < position


@lru_cache(maxsize=1)  # every value of an answer may ask
def _delimiters(text: str, opener: str, delimiter: str, ends: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """Where each delimiter before markup starts, and the first of the openers that it and the later ones close."""
    followers = "|".join(map(re.escape, [opener, *ends]))
    unclosed: list[int] = []
    starts, openers = [], []
    for found in re.finditer(rf"({re.escape(opener)})|{re.escape(delimiter.strip())}(?=\s*(?:{followers}))", text):
        if found[1]:
            unclosed.append(found.start())
            continue
        opened_at = unclosed.pop() if unclosed else -1
        if text.endswith(delimiter, 0, found.end()):
            starts.append(found.start())
            openers.append(opened_at)
    return starts, [*accumulate(reversed(openers), min)][::-1]


class TaggedGrammar:
    """A value may be written as JSON writes it, or as the template does where that differs."""

    def __init__(self, lark: Lark, tool: Tool, tool_format: Qwen3CoderFormat) -> None:
        self._lark, self._tool, self._format = lark, tool, tool_format
        self._python = PythonGrammar(lark, tool)

    def call(self) -> str:
        head = self._lark.markup(self._tool.name + self._format.after_name)
        signatures = [f"{head} {self._parameters(option)}" for option in self._tool.signatures(self._tool.schema)]
        return self._lark.rule(" | ".join(signatures))

    def _parameters(self, signature: Flat) -> str:
        lark, tool_format = self._lark, self._format
        required = required_of(signature)
        skip_unenforced(self._tool, signature)
        keys = dict.fromkeys([*properties_of(signature), *required])
        parameters = []
        for key in keys:
            if value := self._value(member_of(signature, key)):
                parameter = f"{lark.markup(tool_format.before_key + key + tool_format.after_key)} {value}"
                parameters.append(parameter if key in required else f"({parameter})?")
            elif key in required:
                raise SchemaError(f"no value fits {key[:80]}")
        if value := self._value(signature.get("additionalProperties", True)):
            name = f"{FREE_KEY} & ~({' | '.join(map(literal, keys))})" if keys else FREE_KEY
            parameters.append(
                f"({lark.between(tool_format.before_key, lark.rule(name, 'T'), tool_format.after_key)} {value})*"
            )
        if not tool_format.after_value[0].isspace():  # as in GLM: llguidance fails if only a control token can follow
            parameters.append('" "?')
        return " ".join(parameters)

    def _value(self, schema: object) -> str | None:
        """With the markup after it. None if nothing fits."""
        options = [rule for option in self._tool.schema.options(schema) for rule in self._rules(option)]
        return self._lark.rule(" | ".join(dict.fromkeys(options))) if options else None

    def _rules(self, option: Flat) -> list[str]:
        lark, tool, closing = self._lark, self._tool, self._format.after_value
        if "enum" in option:
            skip_unenforced(tool, option)
            choices = choices_of(tool, option)
            texts = [json.dumps(choice, ensure_ascii=False) for choice in choices if not isinstance(choice, str)]
            return [self._one_of([*map(str, choices), *texts])]
        rules = []
        for name in written_types(option):
            if name not in ("array", "object"):
                skip_unenforced(tool, {key: option[key] for key in ("not", "if") if key in option})
            if name == "string":
                rules.append(lark.up_to(closing, string_terminal(lark, tool, option)))
            elif name in ("boolean", "null"):
                rules.append(self._one_of(["null", "None"] if name == "null" else ["true", "false", "True", "False"]))
            elif name in NUMBERS and option.keys().isdisjoint(NUMBER_KEYWORDS):
                # One terminal with the markup, as a string is. The lexer would prefer another signature's string.
                rules.append(lark.up_to(closing, NUMBERS[name]))
            else:
                schema = tool.schema.standalone(option | {"type": name})
                rules.append(f"{lark.rule(json_rule(schema, not tool.is_strict))} {lark.markup(closing)}")
            if name in ("array", "object") and self._format.prints_python:
                rules.append(f"{self._python.rule([option | {'type': name}])} {lark.markup(closing)}")
        # Free text already holds every other spelling, and the lexer could not tell them apart.
        free = lark.up_to(closing)
        return [free] if free in rules else rules

    def _one_of(self, texts: list[str]) -> str:
        terminal = self._lark.rule(" | ".join(literal(text) if text else "EMPTY" for text in texts), "T")
        return self._lark.up_to(self._format.after_value, terminal)


class PythonGrammar(LiteralGrammar):
    """Lists and dicts as Python prints them, which is what some templates do."""

    COMMA = '", "'
    FREE_KEY = r"/'[^'\\\x00-\x1f]{0,128}': /"
    ESCAPE = r"\\([\\'nrt]|x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3})"
    NEEDS_ESCAPE = r"\x00-\x1f"

    def _key_terminal(self, key: str) -> str:
        return literal(f"{key!r}: ")

    def _string(self, schema: Flat) -> str:
        options = []
        max_count = count_of(schema, "maxLength")
        count = f"{{{count_of(schema, 'minLength') or 0},{'' if max_count is None else max_count}}}"
        for quote in QUOTES:
            unescaped = rf"[^{quote}\\{self.NEEDS_ESCAPE}]"
            text = f"/({unescaped}|{self.ESCAPE}){count}/"
            if patterns_of(schema):  # a pattern is of the text itself, so that has no escapes
                text = f"(/{unescaped}*/ & {string_terminal(self._lark, self._tool, schema) or 'ANY'})"
            options.append(f"{literal(quote)} {text} {literal(quote)}")
        return self._lark.rule(" | ".join(options), "T")

    def _constant(self, value: object) -> str:
        return literal(repr(value))


def _holds_only_text(option: Flat) -> bool:
    if "enum" in option:
        return all(isinstance(choice, str) for choice in listed(option, "enum"))
    return types_of(option) == ["string"]


def _as_json(value: object, text: str) -> str:
    """The model's own JSON is kept, with every digit."""
    with suppress(ValueError):
        if not isinstance(value, str) and json.loads(text) == value:
            return text.strip()
    return json.dumps(value, ensure_ascii=False)


def _parsed(text: str) -> Any:
    """JSON, or a list or a dict as Python prints one. Raises ValueError."""
    try:
        with suppress(ValueError):
            return json.loads(PYTHON_WORDS.get(text.strip(), text), strict=False, parse_constant=int)  # and not NaN
        if not text.lstrip().startswith(("[", "{")):
            raise ValueError
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError from error
