"""Sampled answers of a real model, checked by jsonschema."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema

from tests.app.serving import running_server
from tests.clients.conftest import MODEL


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def some(items, **more):
    return {"type": "array", "items": items, "maxItems": 3, **more}


WORD, COUNT = {"type": "string", "maxLength": 24}, {"type": "integer", "minimum": -5, "maximum": 120}
TREE = record(name=WORD, children=some({"$ref": "#/$defs/tree"}, maxItems=1))
SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer"}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 99.5}, dozen=COUNT | {"multipleOf": 12}),
    record(mood={"enum": ["glad", "sad", None, 3]}, version={"const": {"major": 1}}, sure={"type": "boolean"}),
    some(record(city=WORD, people=COUNT), minItems=2),
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2,4}$"}, note=WORD | {"minLength": 10}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(value={"anyOf": [COUNT, some(WORD), record(inner={"type": "null"})]}),
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"type": "array", "prefixItems": [WORD, COUNT, {"type": ["boolean", "null"]}], "items": False, "minItems": 3},
    record(**{'naïve "key"': WORD}) | {"additionalProperties": COUNT, "maxProperties": 2},
]


def test_200_finished_answers_validate(tmp_path):
    def answers(seed):
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": (schema := SCHEMAS[seed % 10])}}
        body = {"messages": [{"role": "user", "content": "Make up an example, in JSON."}], "response_format": form}
        reply = server.http.post(
            "/v1/chat/completions", json=body | {"temperature": 1, "seed": seed, "max_tokens": 150}
        )
        assert reply.is_success, reply.text
        return [
            (each["message"]["content"], schema) for each in reply.json()["choices"] if each["finish_reason"] == "stop"
        ]

    flags = ["--no-ui", "--quantization", "int8", "--speculative-model", "ngram"]
    with running_server(MODEL, tmp_path, *flags, defaults=[]) as server, ThreadPoolExecutor(16) as pool:
        finished = [each for some in pool.map(answers, range(220)) for each in some]
    print(f"{len(finished)} of 220 answers ended before max_tokens")
    assert len(finished) >= 200
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
