"""Everything that a client can send is honoured, known to be harmless, or refused by name."""

import base64
import json

import pytest
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from nybble import RequestError
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.engine.outputs import Choice, Update
from tests.app.chat.templates import ASK, HERMES, THOUGHT, WEATHER, recited, reply_to, served
from tests.app.sdk_types import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    REQUESTS,
    RESPONSES,
    WORD,
    field_names,
    objects_at,
    sample,
)
from tests.tiny import EOS

TEMPLATE = (
    "{{ enable_thinking }} {{ reasoning_effort }} {% if tools %}tools: {{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}{{ m.role }}: " + THOUGHT + "{{ m.content }}{% if m.tool_calls %}" + HERMES + "{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
FUNCTION = {"type": "function", **WEATHER["function"]}
TOOL = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
BASE = {
    CHAT: {"messages": ASK, "tools": [WEATHER], "logprobs": True},
    COMPLETIONS: {"prompt": "Rain?"},
    RESPONSES: {"input": ASK, "tools": [FUNCTION]},
    MESSAGES: {"messages": ASK, "tools": [TOOL]},
}
HI, SCHEMA = [{"role": "user", "content": "Hi"}], {"type": "json_schema", "schema": {"type": "integer"}}
SAMPLING = {"temperature": 0.5, "top_p": 0.5, "stream": True}
OPENAI = SAMPLING | {"frequency_penalty": 1, "presence_penalty": 1, "logit_bias": {"5": 1}, "max_tokens": 3, "n": 2}
OPENAI |= {"seed": 1, "stop": "a", "user": "a"}
CALLING = {"tools": [], "tool_choice": "required", "parallel_tool_calls": False, "safety_identifier": "a"}
# A value for each field, with which the engine request or the reply differs.
HONOURED = {
    CHAT: OPENAI
    | CALLING
    | {"messages": HI, "logprobs": False, "top_logprobs": 2, "max_completion_tokens": 3, "reasoning_effort": "low"}
    | {"response_format": {"type": "json_object"}},
    COMPLETIONS: OPENAI | {"prompt": "Hi", "best_of": 2, "echo": True, "logprobs": 1},
    RESPONSES: SAMPLING
    | CALLING
    | {"input": "Hi", "instructions": "Hi", "max_output_tokens": 3, "user": "a", "metadata": {"a": "b"}}
    | {"reasoning": {"effort": "low"}, "text": {"format": SCHEMA}},
    MESSAGES: {"stream": True, "messages": HI, "system": "Hi", "max_tokens": 3, "stop_sequences": ["a"], "tools": []}
    | {"tool_choice": {"type": "any"}, "thinking": {"type": "adaptive"}, "metadata": {"user_id": "a"}}
    | {"output_config": {"format": SCHEMA}},
}
REFUSED = {
    CHAT: {"audio": {"voice": "a"}, "function_call": {"name": "a"}, "functions": [{}], "modalities": ["audio"]}
    | {"moderation": {"model": "a"}, "verbosity": "low", "web_search_options": {}},
    COMPLETIONS: {"suffix": "a"},
    RESPONSES: {"background": True, "conversation": "a", "include": ["message.output_text.logprobs"], "top_logprobs": 1}
    | {"moderation": {"model": "a"}, "previous_response_id": "a", "prompt": {"id": "a"}}
    | {"prompt_cache_options": {"prewarm": True}},
    MESSAGES: {
        "compaction": {"type": "summarize"},
        "container": "a",
        "mcp_servers": [{}],
        "thread": {"type": "create"},
    },
}
TESTED_ELSEWHERE = {"model", "stream_options"}
HARMLESS = {
    # Billing, routing, speed and the vendor's records.
    *("access_programs", "billing_policy", "betas", "diagnostics", "inference_geo", "metadata", "prediction", "speed"),
    *("service_tier", "server_timeout_minutes", "storage_routing", "store", "user_profile_id", "workspace_id"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "resumption"),
    # They matter only with what is refused, or never happens here.
    *("background_options", "image", "max_tool_calls", "fallbacks", "fallback_credit_token"),
    # They allow a prompt to be shortened. Here it is read whole, or refused.
    *("context_management", "truncation"),
}
# Of vLLM, llama.cpp and others, as the same request in OpenAI's or our words.
SYNONYMS = [
    ({"n_predict": 3}, {"max_tokens": 3}),
    ({"n_predict": -1, "max_tokens": 3}, {"max_tokens": 3}),
    ({"max_new_tokens": 3, "max_tokens": 3}, {"max_tokens": 3}),
    ({"repeat_penalty": 1.5, "repeat_last_n": -1}, {"repetition_penalty": 1.5}),
    ({"json_schema": {"type": "integer"}}, {"guided_json": {"type": "integer"}}),
    ({"regex": "a+"}, {"guided_regex": "a+"}),
    ({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "dry_multiplier": 0.0, "repeat_last_n": -1, "lora": []}, {}),
    ({"cache_prompt": True, "id_slot": -1, "priority": 1, "request_id": "a", "include_reasoning": True}, {}),
]
OTHERS_REFUSED = {
    **dict.fromkeys(["mirostat", "n_probs", "n_indent", "truncate_prompt_tokens"], 2),
    **dict.fromkeys(["typical_p", "dry_multiplier", "xtc_probability", "top_n_sigma", "dynatemp_range"], 0.5),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "post_sampling_probs"], True),
    **dict.fromkeys(["lora", "samplers", "bad_words", "logprob_token_ids"], (1,)),
    "include_reasoning": False,
    "reasoning_format": "none",
    "grammar": "a",
    "reasoning_budget": 0,
}
NEEDS_THE_VENDOR = {
    *("container_upload", "item_reference", "compaction", "compaction_trigger", "program", "program_output"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline"),
}
IMAGES = {"image", "image_url", "input_image"}
MEDIA = {*IMAGES, "input_audio", "input_video_reference", "file", "input_file", "document"}
MEDIA |= {"computer_call_output", "video_read_call_output", "image_generation_call"}
WORDLESS = {"redacted_thinking", "fallback", "mcp_tool_listing", "configuration_update", "clock_call"}
WORDLESS |= {"tool_removal", "tool_addition", "video_metadata_call_output"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "weather", "input": {}}]}


@pytest.fixture(scope="module")
def model(served_folder):
    return served(Engine(served_folder, EngineOptions(threads=1, num_blocks=512)), TEMPLATE)


def prompt_of(model, body, path):
    return model.tokenizer.decode(reply_to(model, body, path).requests[0].prompt, skip_special_tokens=False)


def cases(table):
    return [(path, name, value) for path, fields in table.items() for name, value in fields.items()]


@pytest.mark.parametrize("path", REQUESTS)
def test_every_field_of_the_sdks_is_accounted_for(path):
    assert not field_names(REQUESTS[path]) - {*HONOURED[path], *REFUSED[path], *HARMLESS, *TESTED_ELSEWHERE}


@pytest.mark.parametrize(("path", "name", "value"), cases(HONOURED))
def test_an_honoured_field_has_an_effect(model, path, name, value):
    def effect(body):
        reply = reply_to(model, body, path)
        shown = reply.whole().get(name) if path == RESPONSES else getattr(reply, "_echoes", None)
        return reply.requests, reply.is_streamed, shown

    base = BASE[path] | ({"tool_choice": "required"} if name == "parallel_tool_calls" else {})
    assert effect(base | {name: value}) != effect(base)


@pytest.mark.parametrize(("path", "name", "value"), cases(REFUSED) + cases(dict.fromkeys(BASE, OTHERS_REFUSED)))
def test_a_field_that_nybble_lacks_is_refused_by_name(model, path, name, value):
    with pytest.raises(RequestError, match=name) as refusal:
        reply_to(model, BASE[path] | {name: value}, path)
    assert (refusal.value.param, refusal.value.code) == (name, "unsupported_parameter")


@pytest.mark.parametrize("path", BASE)
def test_other_servers_names_mean_the_same(model, path):
    for theirs, ours in SYNONYMS:
        assert reply_to(model, BASE[path] | theirs, path).requests == reply_to(model, BASE[path] | ours, path).requests
    with pytest.raises(RequestError, match="n_predict"):
        reply_to(model, BASE[path] | {"n_predict": 3, "max_tokens": 4}, path)
    params = reply_to(model, BASE[path] | {"repeat_last_n": 64, "repeat_penalty": 1.1}, path).params
    assert (params.repeat_last_n, params.repetition_penalty) == (64, 1.1)


@pytest.mark.parametrize("path", BASE)
def test_the_models_stop_strings_hold_unless_a_request_has_its_own(model, path, monkeypatch):
    monkeypatch.setitem(model.info.length_defaults, "stop", ["END"])
    assert reply_to(model, BASE[path], path).params.stop == ["END"]
    assert reply_to(model, BASE[path] | {"stop": ["own"]}, path).params.stop == ["own"]


@pytest.mark.parametrize(
    "switch",
    [
        {"think": False},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
    ],
)
def test_every_switch_turns_reasoning_off(model, switch):
    assert prompt_of(model, BASE[CHAT] | switch, CHAT).startswith("False ")


def test_images_in_ollamas_place_are_not_passed_over(model):
    with pytest.raises(RequestError, match=r"images beside.*image_url"):
        prompt_of(model, {"messages": [ASK[0] | {"images": ["aGk="]}]}, CHAT)


def in_history(path, thing):
    """Before an answer and a new question."""
    later = [{"role": "assistant", "content": "Yes"}, *ASK]
    return {"input" if path == RESPONSES else "messages": [*HI, thing, *later]}


def sdk_samples():
    for path, key in [(CHAT, "messages"), (RESPONSES, "input")]:
        for kind in objects_at(REQUESTS[path], key):
            item = {name: value for name, value in sample(kind).items() if name != "audio"}
            yield path, item.get("type", "message"), item
        for part in map(sample, objects_at(REQUESTS[path], key, "content")):
            yield path, part["type"], {"role": "user", "content": [part]}
    for part in map(sample, objects_at(REQUESTS[RESPONSES], "input", "output")):
        if part.get("type", "").startswith("input_"):
            yield RESPONSES, part["type"], {"type": "function_call_output", "call_id": "c", "output": [part]}
    for block in map(sample, objects_at(REQUESTS[MESSAGES], "messages", "content")):
        yield (
            MESSAGES,
            block["type"],
            {"role": "assistant" if "thinking" in block["type"] else "user", "content": [block]},
        )
    results = [
        kind for kind in objects_at(REQUESTS[MESSAGES], "messages", "content") if sample(kind)["type"] == "tool_result"
    ]
    for block in map(sample, objects_at(results, "content")):
        yield MESSAGES, block["type"], {"role": "user", "content": [{"type": "tool_result", "content": [block]}]}


def test_every_block_and_item_of_the_sdks_reaches_the_model_or_is_refused_by_name(model):
    samples, wrong = list(sdk_samples()), []
    assert len(samples) > 100
    for path, kind, thing in samples:
        is_refused = kind in NEEDS_THE_VENDOR and (path, kind) != (MESSAGES, "compaction")
        is_users_image = kind in IMAGES and thing.get("role") == "user" and "tool_result" not in json.dumps(thing)
        try:
            prompt = prompt_of(model, in_history(path, thing), path)
        except RequestError as error:
            is_right = (is_refused and kind in str(error)) or (is_users_image and "not an image" in str(error))
            prompt = str(error)
        else:
            is_shown = "was left out" in prompt if kind in MEDIA else WORD in prompt
            is_right = not (is_refused or is_users_image)
            is_right &= is_shown or kind in WORDLESS or "_error" in json.dumps(thing)
        if not is_right:
            wrong.append((path, kind, prompt))
    assert not wrong


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_every_tool_of_the_sdks_is_offered_or_refused_by_name(model, path):
    offered = set()
    for tool in map(sample, objects_at(REQUESTS[path], "tools")):
        try:
            prompt = prompt_of(model, BASE[path] | {"tools": [tool]}, path)
        except RequestError as error:
            assert error.param == "tools" and (path == CHAT or tool["type"] in str(error))
        else:
            assert ("tools: " in prompt) != tool["type"].startswith(("web_search", "tool_search"))
            offered.add(tool["type"].partition("_20")[0])
    own = {CHAT: {"function"}, RESPONSES: {"function", "custom", "namespace", "local_shell", "apply_patch"}}
    assert offered >= own.get(path, {"custom", "bash", "text_editor", "memory"})


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ({"type": "local_shell"}, {"command": ["ls"]}),
        ({"type": "shell"}, {"commands": ["ls"]}),
        ({"type": "apply_patch"}, {"type": "delete_file", "path": "ls"}),
        ({"type": "tool_search", "execution": "client"}, {"query": "ls"}),
    ],
)
def test_a_call_to_a_tool_that_the_client_runs_has_its_own_type_and_can_be_sent_back(model, tool, arguments):
    written = f"<tool_call>{json.dumps({'name': tool['type'], 'arguments': arguments})}</tool_call>"
    [item] = recited(model, {"input": ASK, "tools": [tool]}, [written], path=RESPONSES)["output"]
    assert TypeAdapter(ResponseOutputItem).validate_python(item).type == f"{tool['type']}_call"
    assert json.dumps(arguments)[1:-1] in prompt_of(model, in_history(RESPONSES, item), RESPONSES)


def test_media_is_refused_only_where_it_is_the_question(model):
    result = {"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}
    for turns in (
        [CALL, {"role": "user", "content": [result]}],
        [CALL, {"role": "user", "content": [result | {"content": "a"}, IMAGE]}],
    ):
        assert prompt_of(model, {"messages": [*ASK, *turns]}, MESSAGES).count("An image was left out") == 1
    for path in (CHAT, RESPONSES, MESSAGES):
        turns = [{"role": "user", "content": [IMAGE]}, *ASK]
        with pytest.raises(RequestError, match="only text"):
            reply_to(model, {"input": turns, "messages": turns}, path)


def test_a_document_of_text_is_read(model):
    data = "data:text/plain;base64," + base64.b64encode("Été".encode("utf-8-sig")).decode()
    parts = [
        (MESSAGES, {"type": "document", "title": "a.txt", "source": {"type": "text", "data": "Été"}}),
        (MESSAGES, {"type": "document", "title": "a.txt", "source": {"type": "content", "content": "Été"}}),
        (RESPONSES, {"type": "input_file", "filename": "a.txt", "file_data": data}),
        (CHAT, {"type": "file", "file": {"filename": "a.txt", "file_data": data}}),
    ]
    for path, part in parts:
        turns = [{"role": "user", "content": [part]}]
        assert "user: a.txt\nÉté</s>" in prompt_of(model, {"input": turns, "messages": turns}, path)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_documents_reach_the_model(model, path):
    assert "Snow falls" in prompt_of(model, BASE[path] | {"documents": [{"title": "a", "text": "Snow falls"}]}, path)


def test_later_items_change_the_tools_and_the_effort(model):
    def words_after(*changes):
        updates = [
            {"type": "configuration_update", "tools": change, "reasoning": {"effort": "low"}} for change in changes
        ]
        prompt = prompt_of(model, BASE[RESPONSES] | {"input": [*updates, *ASK]}, RESPONSES)
        return [word for word in ("True low", "weather", "tides") if word in prompt]

    tides, weather = {"definition": FUNCTION | {"name": "tides"}}, {"type": "function", "name": "weather"}
    assert words_after({"add": [tides]}) == ["True low", "weather", "tides"]
    assert (
        words_after({"replace": [tides]}) == words_after({"add": [tides], "remove": [weather]}) == ["True low", "tides"]
    )
    assert words_after({"replace": [tides]}, {"replace": [{"reference": weather}]}) == ["True low", "weather"]


def test_the_logprobs_of_a_chat_cover_its_content(model):
    reply = reply_to(model, {"messages": ASK, "logprobs": True})
    for token_id in model.tokenizer.encode("<think>Hm</think>Yes", False):
        reply.feed(0, Update(0, 0, [Choice(token_id, -1.0)], model.tokenizer.decode([token_id])))
    reply.feed(0, Update(0, 0, [Choice(EOS, -1.0)], "", "stop"))
    [choice] = reply.whole()["choices"]
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == choice["message"]["content"] == "Yes"


def test_later_turns_change_the_tools_the_effort_and_the_history(model):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL | {"name": "tides"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    turns = [
        {"role": "user", "content": "Forgotten"},
        {"role": "assistant", "content": [{"type": "compaction", "content": "Summary"}]},
        {"role": "system", "content": "Fleeting", "clear_at": "next_user_message"},
        {"role": "system", "content": changes, "output_config": {"effort": "low"}},
    ]
    prompt = prompt_of(model, BASE[MESSAGES] | {"messages": [*turns, *ASK]}, MESSAGES)
    words = ["True low", "tides", "Summary", "weather", "Forgotten", "Fleeting"]
    assert [word for word in words if word in prompt] == words[:3]


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
def test_a_response_never_repeats_a_number_that_json_lacks(model, number):
    with pytest.raises(RequestError, match="metadata"):
        reply_to(model, BASE[RESPONSES] | {"metadata": {"a": number}}, RESPONSES)
