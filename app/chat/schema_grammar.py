"""A JSON schema as a grammar, for the formats whose arguments are not JSON. llguidance itself writes only JSON."""

import json
import re
from typing import Any, ClassVar

from nybble.app.chat.lark import Lark
from nybble.app.chat.tools import Tool
from nybble.engine.enforceable import is_beyond_llguidance, is_plain_set, patterns_of
from nybble.engine.schema import Flat, SchemaError, listed, properties_of, required_of, types_of
from nybble.engine.structured import json_rule, literal

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS = {  # those that are enforced, by the type that they apply to
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": NUMBER_KEYWORDS,
    "integer": NUMBER_KEYWORDS,
    "boolean": (),
    "null": (),
}
UNENFORCED = {
    *("not", "if", "uniqueItems", "contains", "additionalItems", "unevaluatedItems", "propertyNames"),
    *("patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
SAYS_NOTHING = {"propertyNames": {"type": "string"}, "uniqueItems": False}
MAX_ITEMS = 10_000
MAX_SCHEMAS = 20_000  # unions beside references can multiply them


def skip_unenforced(tool: Tool, option: Flat) -> None:
    for key in sorted(UNENFORCED.intersection(option)):
        if (key, option[key]) not in SAYS_NOTHING.items() and not (key == "uniqueItems" and is_plain_set(option)):
            tool.skip_rule(key)


def written_types(option: Flat) -> list[str]:
    """With no type named, its keywords say which one was meant."""
    types = types_of(option)
    if unknown := [name for name in types if name not in KEYWORDS]:
        raise SchemaError(f"{json.dumps(unknown[0])[:80]} is not a type")
    implied = [name for name in types if "type" not in option and not option.keys().isdisjoint(KEYWORDS[name])]
    return implied or types


def choices_of(tool: Tool, option: Flat) -> list[Any]:
    choices = [choice for choice in listed(option, "enum") if tool.schema.fits(option | {"enum": [choice]}, choice)]
    if not choices:
        raise SchemaError("an enum has no value of its type")
    if is_beyond_llguidance(option.get("pattern")) and str in map(type, choices):
        tool.skip_rule("look-around in a pattern")
    return choices


def count_of(option: Flat, key: str) -> int | None:
    count = option.get(key)
    if count is not None and (type(count) is not int or count < 0):
        raise SchemaError(f"{key} must be a count")
    return count


def string_terminal(lark: Lark, tool: Tool, option: Flat) -> str | None:
    """None for any text."""
    from llguidance import regex_to_lark

    rules = []
    min_count, max_count = count_of(option, "minLength"), count_of(option, "maxLength")
    if min_count or max_count is not None:
        rules.append(f"/(?s:.{{{min_count or 0},{'' if max_count is None else max_count}}})/")
    for pattern in patterns_of(option):
        if not isinstance(pattern, str):
            raise SchemaError("a pattern must be text")
        if is_beyond_llguidance(pattern):
            tool.skip_rule("look-around in a pattern")
            continue
        options = []
        for branch in _branches(pattern):  # a pattern is searched for, while a terminal matches the whole
            tail = branch.removeprefix("^")
            core = re.sub(r"(?<!\\)((?:\\\\)*)\$$", r"\1", tail)
            before, after = "ANY " if tail == branch else "", " ANY" if core == tail else ""
            options.append(f"{before}/(?:{regex_to_lark(core, 'dw')})/{after}")
        rules.append(f"({' | '.join(options)})")
    return lark.rule(" & ".join(rules), "T") if rules else None


def _branches(pattern: str) -> list[str]:
    """Of `^a$|^b`, each of which has anchors of its own."""
    starts, depth = [0], 0
    for found in re.finditer(r"\\.|\[(?:\\.|[^\]\\])*\]|[()|]", pattern):
        depth += {"(": 1, ")": -1}.get(found[0], 0)
        if found[0] == "|" and not depth:
            starts.append(found.end())
    return [pattern[start : end - 1] for start, end in zip(starts, [*starts[1:], len(pattern) + 1], strict=True)]


class LiteralGrammar:
    """Of values in JSON's shape and another spelling. A subclass spells keys, strings and constants."""

    BRACES: ClassVar[str] = "{}"
    COMMA: ClassVar[str]
    FREE_KEY: ClassVar[str]  # a terminal for a key that the schema does not list, with its colon

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._names: dict[str, str] = {}  # by schema
        self._undefined: list[tuple[str, object]] = []

    def rule(self, options: list[Flat]) -> str:
        start = self._lark.rule(self._any_of(options))
        while self._undefined:  # a list of work, since a schema may refer to itself
            name, schema = self._undefined.pop()
            self._lark.define(name, self._any_of(self._tool.schema.options(schema)))
        return start

    def _value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            if len(self._names) == MAX_SCHEMAS:
                raise SchemaError("it is too complex")
            self._names[key] = self._lark.declare()
            self._undefined.append((self._names[key], schema))
        return self._names[key]

    def _any_of(self, options: list[Flat]) -> str:
        if not options:
            raise SchemaError("no value fits a part of it")
        rules: list[str] = []
        for option in options:
            skip_unenforced(self._tool, option)
            if "enum" in option:
                rules += map(self._constant, choices_of(self._tool, option))
            else:
                rules += [self._typed(name, option) for name in written_types(option)]
        return " | ".join(rules)

    def _typed(self, kind: str, schema: Flat) -> str:
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "string":
            return self._string(schema)
        if kind in ("boolean", "null"):
            return " | ".join(map(self._constant, [None] if kind == "null" else [True, False]))
        bounds = {key: schema[key] for key in KEYWORDS[kind] if key in schema}
        return self._lark.rule(json_rule({"type": kind, **bounds}, not self._tool.is_strict))

    def _object(self, schema: Flat) -> str:
        lark, properties, required = self._lark, properties_of(schema), required_of(schema)
        others = schema.get("additionalProperties", not properties)
        all_keys = list(dict.fromkeys([*properties, *required]))
        # `first` is the members from some key on, with no comma before them. `rest` has a comma before each.
        first, rest = "", ""
        if others is not False:
            taken = " | ".join(filter(None, map(self._key_terminal, all_keys)))
            free_key = lark.rule(f"{self.FREE_KEY} & ~({taken})" if taken else self.FREE_KEY, "T")
            member = f"{free_key} {self._value(others)}"
            rest = lark.rule(f"({self.COMMA} {member})*")
            first = lark.rule(f"{member} {rest}")
        for key in reversed(self._ordered([key for key in all_keys if properties.get(key) is not False])):
            member = f"{self._key(key)} {self._value(properties.get(key, others or True))}"
            if key in required:
                first, rest = lark.rule(f"{member} {rest}"), lark.rule(f"{self.COMMA} {member} {rest}")
            else:
                first = lark.rule(f"{member} {rest} | {first}" if first else f"{member} {rest}")
                rest = lark.rule(f"({self.COMMA} {member})? {rest}")
        opener, closer = map(literal, self.BRACES)
        return f"{opener} {first}? {closer}" if first and not required else f"{opener} {first} {closer}"

    def _array(self, schema: Flat) -> str:
        leading = [*map(self._value, listed(schema, "prefixItems"))]
        min_count, max_count = count_of(schema, "minItems") or 0, count_of(schema, "maxItems")
        items = schema.get("items", True)
        if items is False:
            items = True
            max_count = len(leading) if max_count is None else min(max_count, len(leading))
        if min_count > (MAX_ITEMS if max_count is None else max_count):
            raise SchemaError(f"an array cannot have {min_count} items")
        if max_count == 0:
            return '"[" "]"'
        item = self._value(items)
        leading = leading[:max_count] or [item]
        members = f" {self.COMMA} ".join(leading)
        if max_count != len(leading):
            upper = "" if max_count is None else min(max_count, max(min_count, MAX_ITEMS)) - len(leading)
            members += f" ({self.COMMA} {item}){{{max(min_count - len(leading), 0)},{upper}}}"
        return f'"[" {members} "]"' if min_count else f'"[" ({members})? "]"'

    def _ordered(self, keys: list[str]) -> list[str]:
        return keys

    def _key(self, key: str) -> str:
        """With its colon."""
        return self._key_terminal(key)

    def _key_terminal(self, key: str) -> str:
        """Empty if that takes more than a terminal."""
        raise NotImplementedError

    def _string(self, schema: Flat) -> str:
        raise NotImplementedError

    def _constant(self, value: object) -> str:
        raise NotImplementedError
