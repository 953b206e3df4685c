"""The grammar of a whole answer: reasoning, if the model reasons, then tool calls or content of a given form."""

import re
from collections.abc import Mapping
from typing import Any

from nybble.app.chat.reader import Expected
from nybble.app.chat.syntax import CALL_ID, CallSyntax, JsonObject, NameThenJson, Tagged
from nybble.app.chat.tools import COMBINERS, Tool
from nybble.engine.structured import StructuredOutputsParams, json_rule, literal

TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/", "ID: /[a-zA-Z0-9]{9}/"]


def answer_grammar(expected: Expected, form: StructuredOutputsParams | None, control_tokens: Mapping[str, int]) -> str:
    lark, options = _Lark(control_tokens), []
    if syntax := expected.calls:
        calls = lark.calls(syntax, expected)
        if form or expected.must_call or not syntax.trigger:
            options.append(f"{lark.markup(syntax.first)} {calls}")
        else:
            options.append(f"{lark.up_to(syntax.trigger)} {lark.markup(syntax.first[len(syntax.trigger) :])} {calls}")
    if form and not expected.must_call:
        options.append(lark.rule(form.rule()))
    elif syntax and not expected.must_call:
        options.append(lark.without(syntax.trigger) if syntax.trigger else r"/\s*[^{\s](?s:.*)/")
    start = lark.rule(" | ".join(options))
    if marks := expected.reasoning:
        thought = f"{lark.up_to(marks.close)} SPACE?"
        if expected.starts_in_reasoning:
            start = f"{thought} {start}"
        else:
            start = f"({lark.markup(marks.open)} {thought})? {start}"
    return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in lark.rules.items()), *TERMINALS])


class _Lark:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens, self.rules = control_tokens, dict[str, str]()

    def rule(self, body: str, prefix: str = "r") -> str:
        return self.rules.setdefault(body, f"{prefix}{len(self.rules)}")

    def markup(self, text: str) -> str:
        names = {CALL_ID: "ID"} | {token: f"<[{token_id}]>" for token, token_id in self._control_tokens.items()}
        return " ".join(names.get(piece) or literal(piece) for piece in self._pieces(text))

    def without(self, marker: str) -> str:
        return self.rule(f"ANY & ~(ANY {literal(marker.strip())} ANY)", "T")

    def up_to(self, marker: str) -> str:
        """Any text, then the marker."""
        pieces = self._pieces(marker)
        if any(piece in self._control_tokens for piece in pieces) and not pieces[0].strip():
            return self.up_to(marker.lstrip())
        if pieces[0] in self._control_tokens:  # which the model must not spell out in its place
            return f"{self.without(pieces[0])} {self.markup(marker)}"
        # One terminal, or the lexer would take the marker's start for more text.
        closed = self.rule(f"{self.without(pieces[0])} {literal(pieces[0])}", "T")
        return f"{closed} {self.markup(''.join(pieces[1:]))}"

    def calls(self, syntax: CallSyntax, expected: Expected) -> str:
        call = self.rule(" | ".join(self._call(syntax.body, tool) for tool in expected.tools.values()))
        more = f"({self.markup(syntax.between)} {call})*" if syntax.between is not None and expected.is_parallel else ""
        return f"{call} {more} {self.markup(syntax.last)}"

    def _call(self, body: JsonObject | NameThenJson | Tagged, tool: Tool) -> str:
        if isinstance(body, Tagged):
            keys = dict.fromkeys([*tool.properties, *tool.required])
            parameters = [f"({self._parameter(body, tool, key)}){'?' * (key not in tool.required)}" for key in keys]
            return " ".join([self.markup(tool.name + body.after_name), *parameters])
        arguments = self.rule(json_rule(_closed(tool.parameters), not tool.is_strict))
        if isinstance(body, NameThenJson):
            return f"{self.markup(tool.name + body.after_name)} {arguments}"
        head = f"{{{literal(body.name_key)}: {literal(tool.name)}, {literal(body.arguments_key)}: "
        return f'{literal(head)} {arguments} "}}"'

    def _parameter(self, body: Tagged, tool: Tool, key: str) -> str:
        head, tail = self.markup(body.before_key + key + body.after_key), self.markup(body.after_value)
        if not tool.is_plain_text(key):
            shared = {name: tool.parameters[name] for name in ("$defs", "definitions") if name in tool.parameters}
            schema = {"allOf": [tool.properties.get(key, True)], **shared}
            return f"{head} {self.rule(json_rule(schema, not tool.is_strict))} {tail}"
        if choices := tool.choices(key):
            return f"{head} ({' | '.join(map(literal, choices))}) {tail}"
        return f"{head} {self.up_to(body.after_value)}"

    def _pieces(self, text: str) -> list[str]:
        tokens = sorted((each for each in (CALL_ID, *self._control_tokens) if each in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]))


def _closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes the parameters that it lists, where JSON Schema would allow any others."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_whole = (
        isinstance(listed, Mapping) and isinstance(required, list) and all(str(key) in listed for key in required)
    )
    is_closed = (is_whole or not schema) and not {*COMBINERS, "patternProperties", "minProperties"} & set(schema)
    return {"type": "object", **({"additionalProperties": False} if is_closed else {}), **schema}
