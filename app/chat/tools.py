"""A function that the model may call."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from nybble.errors import RequestError

NAME = re.compile(r"[\w.:/-]{1,128}")
COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates print these, so models do too
ANNOTATIONS = {"type", "title", "description", "default", "examples", "enum"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    is_strict: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Tool":
        """From OpenAI's shape."""
        function = given.get("function")
        if given.get("type") not in ("function", None) or not isinstance(function, Mapping):
            raise RequestError('Each tool must be {"type": "function", "function": {"name": …}}.', "tools")
        if not isinstance(name := function.get("name"), str) or not NAME.fullmatch(name):
            raise RequestError("A tool's name must be 1 to 128 letters, digits or any of _ . : / -", "tools")
        if not isinstance(parameters := function.get("parameters"), Mapping | None):
            raise RequestError(f"The parameters of {name} must be a JSON schema.", "tools")
        return cls(name, parameters or {}, function.get("strict") is True)

    @property
    def properties(self) -> Mapping[str, Any]:
        properties = self._resolved(self.parameters).get("properties")
        return properties if isinstance(properties, Mapping) else {}

    @property
    def required(self) -> list[str]:
        required = self._resolved(self.parameters).get("required")
        return [each for each in required if isinstance(each, str)] if isinstance(required, list) else []

    @property
    def closed_parameters(self) -> dict[str, Any]:
        """A function takes the parameters that it lists, where JSON Schema would allow any others."""
        schema = self.parameters
        listed, required = schema.get("properties"), schema.get("required", [])
        is_whole = (
            isinstance(listed, Mapping) and isinstance(required, list) and all(str(key) in listed for key in required)
        )
        is_closed = (is_whole or not schema) and not {*COMBINERS, "patternProperties", "minProperties"} & set(schema)
        return {"type": "object", **({"additionalProperties": False} if is_closed else {}), **schema}

    def referred(self, reference: object) -> Mapping[str, Any] | None:
        """The part of its schema that a `$ref` names."""
        root, *steps = str(reference).split("/")
        target: Any = self.parameters if root == "#" else None
        for step in (unquote(each).replace("~1", "/").replace("~0", "~") for each in steps):
            target = {str(index): each for index, each in enumerate(target)} if isinstance(target, list) else target
            target = target.get(step) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping) else None

    def is_plain_text(self, key: str) -> bool:
        """A string with no rule but perhaps a list of choices, so it can be written with no quotes."""
        schema = self._resolved(self.properties.get(key))
        return schema.get("type") == "string" and set(schema) <= ANNOTATIONS

    def choices(self, key: str) -> list[str]:
        listed = self._resolved(self.properties.get(key)).get("enum")
        return [each for each in listed if isinstance(each, str)] if isinstance(listed, list) else []

    def value_of(self, key: str, text: str) -> Any:
        """For a syntax that writes 7 and "7" alike. The schema tells them apart."""
        try:
            value = json.loads(PYTHON_WORDS.get(text.strip(), text), strict=False)
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError):
            return text
        types = self._types(self.properties.get(key), 4)
        return text if "string" in types and JSON_TYPES.get(type(value), "null") not in types else value

    def _types(self, schema: object, depth: int) -> set[str]:
        resolved = self._resolved(schema)
        named = resolved.get("type", [])
        types = {str(each).replace("integer", "number") for each in (named if isinstance(named, list) else [named])}
        listed = [resolved["const"]] if "const" in resolved else resolved.get("enum")
        types |= {JSON_TYPES.get(type(each), "null") for each in listed} if isinstance(listed, list) else set()
        for options in (resolved.get(key) for key in COMBINERS):
            for option in options[:16] if isinstance(options, list) and depth else ():
                types |= self._types(option, depth - 1)
        return types

    def _resolved(self, schema: object) -> Mapping[str, Any]:
        if not isinstance(schema, Mapping):
            return {}
        if (target := self.referred(schema.get("$ref"))) is None:
            return schema
        return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
