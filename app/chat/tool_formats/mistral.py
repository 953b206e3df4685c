"""A name and then JSON, `f[ARGS]{…}`, as in Mistral Small, Ministral 3 and DeepSeek-V3."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from nybble.app.chat.cursor import Cursor, Parsing, to_json
from nybble.app.chat.lark import Lark
from nybble.app.chat.parts import Parts
from nybble.app.chat.tool_formats.base import ToolCallFormat
from nybble.app.chat.tools import Tool

BEFORE_BRACE = re.compile(r"[^{\n]*")


@dataclass(frozen=True)
class MistralFormat(ToolCallFormat):
    DESCRIPTION = "a name and JSON"

    after_name: str

    @classmethod
    def find(cls, written: str, name: str) -> tuple[Self, int, int]:
        start = written.index(name)
        brace = written.index("{", start)
        _, end = json.JSONDecoder().raw_decode(written, brace)
        return cls(written[start + len(name) : brace]), start, end

    def parse_arguments(self, cursor: Cursor, parts: Parts, name: str) -> Parsing[None]:
        parts.open_call(name)
        yield from cursor.take(self.after_name)
        yield from cursor.run(BEFORE_BRACE)
        parts.close_call((yield from cursor.json_value(parts.emit_arguments)))

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.markup(tool.name + self.after_name)} {lark.rule(tool.json_arguments_rule())}"

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return name + self.after_name + to_json(arguments)
