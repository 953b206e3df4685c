"""A model with random weights writes valid calls only if the grammar makes it."""

import json

import jsonschema
import pytest

from tests.app.chat.channel_templates import allows, tool_of
from tests.app.chat.templates import ASK, OPENS_THOUGHT, PARAMETERS, SAMPLES, WEATHER, generated, reply_to, served
from tests.app.chat.test_output_parser import joined, summary

SHORT = PARAMETERS | {"properties": PARAMETERS["properties"] | {"city": {"type": "string", "enum": ["Oslo", "7"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SHORT}},
    {"type": "function", "function": {"name": "now"}},
]
FORCED = {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "max_tokens": 600, "seed": 0, "n": 6}


def token_id(engine, text):
    return str(engine.tokenizer.inner.convert_tokens_to_ids(text))


@pytest.fixture
def brief(engine):
    """Ends a thought, and an answer, soon after it may."""
    return {"logit_bias": {token_id(engine, "</think>"): 8, token_id(engine, "</s>"): 2}}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_required_call_is_valid(engine, models, brief, name):
    names = set()
    for choice in generated(engine, models[name], FORCED | brief)["choices"]:
        _, content, calls, reason = summary(choice)
        assert calls and (content, reason) == ("", "tool_calls")
        for function, arguments in calls:
            jsonschema.validate(json.loads(arguments), SHORT if function == "weather" else {"maxProperties": 0})
            names.add(function)
    assert names <= {"weather", "now"}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.long
def test_a_named_call_at_each_length_is_the_same_streamed(engine, models, brief, name):
    body = FORCED | brief | {"n": 1, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    whole = generated(engine, models[name], body)
    assert [function for function, _ in summary(whole["choices"][0])[2]] == ["weather"]
    for max_tokens in range(1, whole["usage"]["completion_tokens"], 7):
        cut = summary(generated(engine, models[name], body | {"max_tokens": max_tokens})["choices"][0])
        assert cut == joined(generated(engine, models[name], body | {"max_tokens": max_tokens, "stream": True}))
        assert (cut[1], cut[3]) == ("", "length")


def test_allowed_tools_hold_also_where_the_model_may_answer_in_words(engine, models):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    texts = ["No.", '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', SAMPLES["hermes"].written]
    verdicts = [allows(engine, models["hermes"], text, tools=TOOLS, tool_choice=choice) for text in texts]
    assert verdicts == [True, True, False]


def test_look_around_in_a_tool_that_is_not_strict_is_passed_over(channel_engine, gemma):
    tools = [tool_of({"properties": {"to": {"type": "string", "pattern": "^(?!a)"}}}, strict=False)]
    written = '<|tool_call>call:f{to:<|"|>b<|"|>}<tool_call|>'
    assert allows(channel_engine, gemma, written, tools=tools, tool_choice="required")


def test_free_text_in_a_tagged_parameter_ends_at_its_tag(engine, models):
    grammar = reply_to(models["qwen-xml"], FORCED | {"tools": [WEATHER]}).requests[0].grammar
    written = SAMPLES["qwen-xml"].written
    for text, is_valid in [(written.replace("Oslo", "a <b>\n</p"), True), (written.replace("\n2\n", "\n12\n"), False)]:
        guide = engine.grammars.compile(grammar)
        for token_id in engine.tokenizer.encode(text, False):
            guide.advance(token_id)
        assert (not guide.error) == is_valid


@pytest.mark.parametrize("template", [OPENS_THOUGHT, SAMPLES["no-tools"].template])
def test_a_form_holds_for_the_answer_and_leaves_the_reasoning_free(engine, template):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SHORT | {"additionalProperties": False}}}
    body = {"messages": ASK, "response_format": form, "n": 4, "seed": 1, "max_tokens": 900}
    choices = generated(engine, served(engine, template), body | {"logit_bias": {token_id(engine, "</think>"): 3}})
    for _, content, _, reason in map(summary, choices["choices"]):
        jsonschema.validate(json.loads(content), SHORT)
        assert reason == "stop"
    assert any(summary(choice)[0] for choice in choices["choices"]) == (template == OPENS_THOUGHT)


def test_logprobs_spell_the_content_and_nothing_else(engine):
    body = {"messages": ASK, "guided_choice": ["yes 龘", "no"], "logprobs": True, "n": 4, "seed": 1, "max_tokens": 900}
    body["logit_bias"] = {token_id(engine, "</think>"): 4}
    reply = generated(engine, served(engine, OPENS_THOUGHT), body)
    for choice in reply["choices"]:
        spelled = bytes(byte for token in choice["logprobs"]["content"] for byte in token["bytes"])
        assert spelled.decode() == choice["message"]["content"] in body["guided_choice"]
    assert any(summary(choice)[0] for choice in reply["choices"])
