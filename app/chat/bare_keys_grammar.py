"""A tool's JSON schema as a grammar of Gemma 4's arguments. llguidance's own compiler writes only JSON."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nybble.app.chat.lark import Lark
from nybble.app.chat.tools import Tool
from nybble.engine.structured import is_beyond_llguidance, json_rule, literal
from nybble.errors import RequestError

Schema = Mapping[str, Any]
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS = {  # those that are enforced, by the type that they apply to
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": NUMBER_KEYWORDS,
    "integer": NUMBER_KEYWORDS,
    "boolean": (),
    "null": (),
}
UNENFORCED = {
    *("format", "not", "if", "uniqueItems", "contains", "additionalItems", "unevaluatedItems", "propertyNames"),
    *("patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
CONSTRAINTS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}.union(*KEYWORDS.values(), UNENFORCED)
BARE_KEY = re.compile(r'(?!["\[\]\s])[^:,{}<]+(?<!\s)')
FREE_KEY = r"/[\w$@][\w$@.\/-]{0,127}:/"
MOST_ITEMS, MOST_MERGES = 10_000, 32
MOST_SCHEMAS = 20_000  # unions beside references can multiply them


class BareKeysGrammar:
    def __init__(self, lark: Lark, tool: Tool, quote: str) -> None:
        self._lark, self._tool, self._quote = lark, tool, quote
        self._names, self._undefined = dict[str, str](), list[tuple[str, Schema]]()

    def arguments(self) -> str:
        start = self._value(self._tool.closed_parameters)
        while self._undefined:  # a list of work, since a schema may refer to itself
            name, schema = self._undefined.pop()
            self._lark.define(name, " | ".join(self._options(self._flattened(schema))))
        return start

    def _value(self, schema: object) -> str:
        schema = self._constraints(schema)
        if (key := json.dumps(schema)) not in self._names:
            if len(self._names) == MOST_SCHEMAS:
                raise self._refusal("it is too complex")
            self._names[key] = self._lark.declare()
            self._undefined.append((self._names[key], schema))
        return self._names[key]

    def _constraints(self, schema: object) -> dict[str, Any]:
        if schema is not True and not isinstance(schema, Mapping):
            raise self._refusal(f"{json.dumps(schema)[:80]} stands where a value needs a schema")
        return {} if schema is True else {key: value for key, value in schema.items() if key in CONSTRAINTS}

    def _flattened(self, schema: Schema) -> Schema:
        """With its `$ref` and `allOf` merged in."""
        for _ in range(MOST_MERGES):
            own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
            if len(own) == len(schema):
                return schema
            others = self._listed(schema, "allOf")
            if "$ref" in schema:
                if (target := self._tool.referred(schema["$ref"])) is None:
                    raise self._refusal(f"its $ref {str(schema['$ref'])[:80]} leads nowhere")
                others = [*others, target]
            schema = self._merged([own, *others])
        raise self._refusal("its $ref leads in a circle")

    def _merged(self, schemas: Iterable[object]) -> Schema:
        merged: dict[str, Any] = {}
        for schema in map(self._constraints, schemas):
            if "$ref" in schema and "$ref" in merged:  # the next round takes it
                merged["allOf"] = [*self._listed(merged, "allOf"), {"$ref": schema.pop("$ref")}]
            if schema.get("additionalProperties") is False and self._properties(merged).keys() - self._properties(
                schema
            ):
                self._pass_over("additionalProperties in one of several combined schemas")
            if merged.get("additionalProperties") is False and self._properties(schema).keys() - self._properties(
                merged
            ):
                self._pass_over("additionalProperties in one of several combined schemas")
            for key, value in schema.items():
                if merged.setdefault(key, value) == value:
                    continue
                if key in ("required", "allOf"):
                    merged[key] = self._listed(merged, key) + self._listed(schema, key)
                elif key == "properties":
                    old, new = self._properties(merged), self._properties(schema)
                    merged[key] = {
                        **old,
                        **new,
                        **{each: {"allOf": [old[each], new[each]]} for each in old if each in new},
                    }
                else:
                    self._pass_over(f"{key} in two combined schemas")
        return merged

    def _options(self, schema: Schema) -> list[str]:
        for key in sorted(UNENFORCED.intersection(schema)):
            if schema[key] is not False or key != "uniqueItems":
                self._pass_over(key)
        for key in ("anyOf", "oneOf"):
            if options := self._listed(schema, key):
                if key == "oneOf":
                    self._pass_over("oneOf (anyOf has one)")
                shared = {each: value for each, value in schema.items() if each != key}
                return [self._value(self._merged([shared, each])) for each in options]
        if "const" in schema or "enum" in schema:
            choices = [schema["const"]] if "const" in schema else self._listed(schema, "enum")
            return [self._constant(each) for each in self._allowed(choices, schema)]
        return [self._typed(each, schema) for each in self._types(schema)]

    def _types(self, schema: Schema) -> list[str]:
        named = schema.get("type") or [each for each in KEYWORDS if each != "integer"]
        types = named if isinstance(named, list) else [named]
        if unknown := [each for each in types if not isinstance(each, str) or each not in KEYWORDS]:
            raise self._refusal(f"{json.dumps(unknown[0])[:80]} is not a type")
        # With no type named, `properties` still means an object to whoever wrote it.
        implied = [each for each in types if "type" not in schema and not schema.keys().isdisjoint(KEYWORDS[each])]
        return implied or types

    def _allowed(self, choices: list[Any], schema: Schema) -> list[Any]:
        for key in sorted(schema.keys() & set().union(*KEYWORDS.values())):
            self._pass_over(f"{key} beside a list of choices")
        types = self._types({"type": schema.get("type")})
        names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
        types = [*types, "integer"] if "number" in types else types
        if not (allowed := [each for each in choices if names.get(type(each), "null") in types]):
            raise self._refusal("an enum has no value of its type")
        return allowed

    def _typed(self, kind: str, schema: Schema) -> str:
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "string":
            return self._string(schema)
        # These are written as in JSON.
        bounds = {key: schema[key] for key in KEYWORDS[kind] if key in schema}
        return self._lark.rule(json_rule({"type": kind, **bounds}, not self._tool.is_strict))

    def _object(self, schema: Schema) -> str:
        properties, required = self._properties(schema), {*map(str, self._listed(schema, "required"))}
        others = schema.get("additionalProperties", not properties)
        keys = {key for key, value in properties.items() if value is not False} | required
        # `first` is the members from some key on, with no comma before them. `rest` has a comma before each.
        first, rest, is_needed = "", "", False
        if others is not False:
            taken = " | ".join(literal(f"{key}:") for key in [*properties, *sorted(required)])
            member = f"{self._lark.rule(f'{FREE_KEY} & ~({taken})' if taken else FREE_KEY, 'T')} {self._value(others)}"
            rest = self._lark.rule(f'("," {member})*')
            first = self._lark.rule(f"{member} {rest}")
        # The template sorts the keys, so that is the order that the model has learnt.
        for key in sorted(keys, key=lambda each: (each.lower(), each), reverse=True):
            member = f"{self._key(key)} {self._value(properties.get(key, others or True))}"
            is_optional = key not in required
            first = self._lark.rule(f"{member} {rest}" + (f" | {first}" if first and is_optional else ""))
            rest = self._lark.rule(f'("," {member}){"?" * is_optional} {rest}')
            is_needed = is_needed or not is_optional
        return f'"{{" {first}{"?" * (bool(first) and not is_needed)} "}}"'

    def _array(self, schema: Schema) -> str:
        leading = [*map(self._value, self._listed(schema, "prefixItems"))]
        least, most = self._count(schema, "minItems") or 0, self._count(schema, "maxItems")
        if (items := schema.get("items", True)) is False:
            items, most = True, len(leading) if most is None else min(most, len(leading))
        if least > (MOST_ITEMS if most is None else most):
            raise self._refusal(f"an array cannot have {least} items")
        if most == 0:
            return '"[" "]"'
        item = self._value(items)
        leading = leading[:most] or [item]
        members = ' "," '.join(leading)
        if most != len(leading):
            upper = "" if most is None else min(most, max(least, MOST_ITEMS)) - len(leading)
            members += f' ("," {item}){{{max(least - len(leading), 0)},{upper}}}'
        return f'"[" ({members}){"?" * (not least)} "]"'

    def _string(self, schema: Schema) -> str:
        from llguidance import regex_to_lark

        rules, least, most = [], self._count(schema, "minLength"), self._count(schema, "maxLength")
        if least or most is not None:
            rules.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
        if is_beyond_llguidance(pattern := schema.get("pattern")):
            self._pass_over("look-around in a pattern")
        elif pattern is not None:
            if not isinstance(pattern, str):
                raise self._refusal("a pattern must be text")
            # A pattern is searched for, while a terminal matches the whole.
            core = re.sub(r"(?<!\\)((?:\\\\)*)\$$", r"\1", tail := pattern.removeprefix("^"))
            before, after = "ANY " * (tail == pattern), " ANY" * (core == tail)
            rules.append(f"({before}/(?:{regex_to_lark(core, 'dw')})/{after})")
        text = self._lark.rule(" & ".join(rules), "T") if rules else None
        return f"{self._lark.markup(self._quote)} {self._lark.up_to(self._quote, text)}"

    def _constant(self, value: object) -> str:
        if isinstance(value, str):
            if self._quote in value:
                raise self._refusal(f"a string cannot hold {self._quote}")
            quote = self._lark.markup(self._quote)
            return f"{quote} {literal(value) if value else ''} {quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            return '"{" ' + ' "," '.join(f"{self._key(key)} {self._constant(value[key])}" for key in value) + ' "}"'
        return literal(json.dumps(value))

    def _key(self, key: str) -> str:
        return literal(f"{key}:") if BARE_KEY.fullmatch(key) else f'{self._constant(key)} ":"'

    def _properties(self, schema: Schema) -> Schema:
        if not isinstance(properties := schema.get("properties", {}), Mapping):
            raise self._refusal("properties must be an object")
        return properties

    def _listed(self, schema: Schema, key: str) -> list[Any]:
        if not isinstance(listed := schema.get(key, []), list):
            raise self._refusal(f"{key} must be a list")
        return listed

    def _count(self, schema: Schema, key: str) -> int | None:
        if (count := schema.get(key)) is not None and (type(count) is not int or count < 0):
            raise self._refusal(f"{key} must be a count")
        return count

    def _pass_over(self, what: str) -> None:
        if self._tool.is_strict:
            raise self._refusal(f"this model's syntax for calls has no rule for {what}. Drop that, or strict")

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(
            f"The schema of {self._tool.name} cannot be enforced: {reason}.", "tools", "invalid_grammar"
        )
