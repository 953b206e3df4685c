"""A call as one JSON object, `{"name": "f", "arguments": {…}}`: Hermes, Qwen3, Llama 3 and Mistral Nemo."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from nybble.app.chat.cursor import Cursor, Parsing, to_json
from nybble.app.chat.lark import CALL_ID, Lark
from nybble.app.chat.parts import Parts
from nybble.app.chat.tool_formats.base import PROBE_ARGUMENTS, ToolCallFormat
from nybble.app.chat.tools import Tool
from nybble.engine.structured import literal

PYTHON_TAG = "<|python_tag|>"  # Llama 3 may start a bare call with it, though its template does not
ARGUMENT_KEYS = ("arguments", "parameters")  # models mix the two up


@dataclass(frozen=True)
class HermesFormat(ToolCallFormat):
    DESCRIPTION = "JSON"
    MAY_BE_BARE = True

    name_key: str = "name"
    arguments_key: str = "arguments"
    id_key: str = ""  # of a last member, where the template writes the id of a call

    @classmethod
    def find(cls, written: str, name: str) -> tuple[Self, int, int]:
        written = written.replace(CALL_ID, "0")
        start = written.rindex("{", 0, written.index(name))
        members, end = json.JSONDecoder().raw_decode(written, start)
        keys, values = list(members), list(members.values())
        id_key = keys[values.index("0")] if "0" in values else ""
        return cls(keys[values.index(name)], keys[values.index(PROBE_ARGUMENTS)], id_key), start, end

    def parse_call(self, cursor: Cursor, parts: Parts) -> Parsing[None]:
        """Its members may come in any order. Bare JSON is a call only if it names a tool and has arguments."""
        is_bare, is_streamed = not self.trigger, False
        argument_keys = (self.arguments_key, *ARGUMENT_KEYS)
        members: dict[object, str] = {}
        name = ""
        goes_on = yield from cursor.take("{")
        while goes_on and (yield from cursor.peek()) == '"':
            key = _decoded((yield from _whole_value(cursor)))
            is_foreign = is_bare and not is_streamed and key not in (self.name_key, *argument_keys, "type", "id")
            if is_foreign or not (yield from cursor.take(":")):
                return
            if key in argument_keys and not is_streamed and name and (yield from cursor.peek()) == "{":
                parts.open_call(name)
                is_streamed = True
                parts.close_call((yield from cursor.json_value(parts.emit_arguments)))
            else:
                members[key] = yield from _whole_value(cursor)
            if key == self.name_key:
                found = _decoded(members[key])
                name = found if isinstance(found, str) and (not is_bare or found in parts.expected.tools) else ""
            goes_on = yield from cursor.take(",")
        given = next((members[key] for key in argument_keys if key in members), "")
        if (yield from cursor.take("}")) and not is_streamed and name and (given or not is_bare):
            parts.open_call(name)
            unquoted = _decoded(given) or "{}"
            parts.emit_arguments(unquoted if isinstance(unquoted, str) else given)
            parts.close_call()

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        head = f"{{{literal(self.name_key)}: {literal(tool.name)}, {literal(self.arguments_key)}: "
        rule = f"{literal(head)} {lark.rule(tool.json_arguments_rule())}"
        if self.id_key:
            id_member = f', {literal(self.id_key)}: "{CALL_ID}"'
            rule += f" ({lark.markup(id_member)})?"
        return f'{rule} "}}"'

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return to_json({self.name_key: name, self.arguments_key: arguments})


HERMES = HermesFormat(first="<tool_call>\n", between="\n</tool_call>\n<tool_call>\n", last="\n</tool_call>")


def _whole_value(cursor: Cursor) -> Parsing[str]:
    pieces: list[str] = []
    yield from cursor.json_value(pieces.append)
    return "".join(pieces)


def _decoded(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    return None
