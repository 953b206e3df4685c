"""What an answer must look like, and the same as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from nybble.errors import RequestError

PARAM = "structured_outputs"
# With no bound on white space, a model that is stuck can write it until the context ends.
JSON_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
# llguidance's dates include the year 0, every 29 February and leap seconds, which clients cannot parse.
FOURTH = "(0[48]|[2468][048]|[13579][26])"
YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
REAL_DAY = f"^({YEAR}-(0[13-9]|1[0-2]|02-([01][0-9]|2[0-8]))|([0-9]{{2}}{FOURTH}|{FOURTH}00)-02-29)"
REAL_SECOND = "[^:]*:..:[0-5]"
PATTERN_OF_FORMAT = {"date": REAL_DAY, "date-time": REAL_DAY + REAL_SECOND, "time": f"^{REAL_SECOND}"}
# Look-around, word boundaries and references back, unless their first sign is escaped.
BEYOND_LLGUIDANCE = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9bBk])")
NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")  # their keys are no keywords
SAYS_NOTHING = {"propertyNames": {"type": "string"}, "uniqueItems": False}  # yet llguidance refuses these


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one. The names are vLLM's."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark

    def __post_init__(self) -> None:
        names = [each.name for each in fields(self)]
        if sum(getattr(self, name) is not None for name in names) != 1 or self.json_object not in (None, True):
            raise RequestError(f"{PARAM} takes exactly one of {', '.join(names)}.", PARAM)
        if not isinstance(self.regex, str | None) or not isinstance(self.grammar, str | None):
            raise RequestError("A regex or a grammar must be text.", PARAM)
        choice = self.choice
        if choice is not None and not (
            isinstance(choice, list | tuple) and choice and all(isinstance(each, str) for each in choice)
        ):
            raise RequestError("choice must be a list of texts, and have at least one.", PARAM)
        if isinstance(self.json, str):
            try:
                object.__setattr__(self, "json", json.loads(self.json))
            except (ValueError, RecursionError) as error:
                raise RequestError(f"The schema is not valid JSON: {error}.", PARAM) from None
            if self.json is None:
                raise RequestError("A JSON schema must be an object.", PARAM)
        if not isinstance(self.json, Mapping | None):
            raise RequestError("A JSON schema must be an object.", PARAM)

    @classmethod
    def of(cls, given: object) -> "StructuredOutputsParams":
        if isinstance(given, cls):
            return given
        names = [each.name for each in fields(cls)]
        if not isinstance(given, Mapping) or any(value and key not in names for key, value in given.items()):
            raise RequestError(f"{PARAM} must be an object with one of {', '.join(names)}.", PARAM)
        return cls(**{key: value for key, value in given.items() if key in names and value is not False})

    def rule(self) -> str:
        """The right side of a Lark rule."""
        if self.grammar is not None:
            return f"%lark {{\n{self.grammar}\n}}"
        if self.regex is not None:
            from llguidance import regex_to_lark

            return f"/(?:{regex_to_lark(self.regex, 'dw')})/"
        if self.choice is not None:
            return " | ".join(map(literal, dict.fromkeys(self.choice)))
        return json_rule(self.json if isinstance(self.json, Mapping) else {"type": "object"})

    def lark(self) -> str:
        return f"start: {self.rule()}" if self.grammar is None else self.grammar


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(schema: Mapping[str, Any], is_lenient: bool = False) -> str:
    """`is_lenient` passes over the keywords that cannot be enforced, where otherwise they are an error."""
    try:
        return "%json " + json.dumps(
            _prepared(schema, is_lenient) | {"x-guidance": JSON_LAYOUT | {"lenient": is_lenient}}, allow_nan=False
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", PARAM) from None


def is_beyond_llguidance(pattern: object) -> bool:
    return isinstance(pattern, str) and bool(BEYOND_LLGUIDANCE.search(pattern))


def _prepared(schema: Any, is_lenient: bool) -> Any:
    if isinstance(schema, list):
        return [_prepared(each, is_lenient) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    prepared: dict[str, Any] = {}
    if isinstance(form := schema.get("format"), str) and form in PATTERN_OF_FORMAT:
        prepared["pattern"] = PATTERN_OF_FORMAT[form]
    for key, value in schema.items():
        if (key, value) in SAYS_NOTHING.items() or (is_lenient and key == "pattern" and is_beyond_llguidance(value)):
            continue
        if key in NAMING_KEYWORDS and isinstance(value, Mapping):
            prepared[key] = {name: _prepared(each, is_lenient) for name, each in value.items()}
        else:
            prepared[key] = value if key in ("const", "enum") else _prepared(value, is_lenient)
    return prepared
