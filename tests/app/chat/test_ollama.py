"""Ollama's chat and generate, through its Python client, with a model that recites."""

import json
import math
from types import SimpleNamespace

import httpx
import ollama
import pytest

from nybble import RequestError
from nybble.app.api.errors import ApiError
from nybble.app.api.ollama.cards import abilities
from nybble.app.api.ollama.protocol import OllamaChatBody, OllamaGenerateBody
from nybble.app.api.ollama.routes import ANSWERS
from nybble.app.api.validation import validate
from nybble.engine.outputs import Choice, Update
from nybble.errors import EngineError
from tests.app.chat.templates import ASK, OPENS_THOUGHT, SAMPLES, WEATHER, reply_to, served
from tests.tiny import EOS

CHAT, GENERATE = "/api/chat", "/api/generate"
CALLS = SAMPLES["hermes"].written
OSLO, ROME = {"city": "Oslo", "days": 2}, {"city": "7"}


def prepared(model, body, path=CHAT):
    return ANSWERS[path](model, validate(ANSWERS[path].BODY, body))


def prompt_of(reply):
    return reply.model.tokenizer.decode(reply.requests[0].prompt, skip_special_tokens=False)


def reciting(model, text, finish_reason="stop", error=None):
    """A client whose server always answers with this text."""
    token_ids = model.tokenizer.encode(text, False)
    updates = [
        Update(0, 0, [Choice(token_id, -1.0, 1, [(token_id, -1.0)])], model.tokenizer.decode([token_id], False))
        for token_id in token_ids
    ]
    updates.append(Update(0, 0, [Choice(EOS, 0.0)] if finish_reason == "stop" else [], "", finish_reason))
    replies = []

    def answer(request):
        replies.append(reply := prepared(model, json.loads(request.content), request.url.path))
        lines = "".join(reply.feed(0, update) for update in updates)
        return httpx.Response(
            200, text=lines + reply.closing(error) if reply.is_streamed else json.dumps(reply.whole())
        )

    client = ollama.Client("http://localhost", transport=httpx.MockTransport(answer), trust_env=False)
    return SimpleNamespace(chat=client.chat, generate=client.generate, replies=replies)


@pytest.mark.parametrize("name", SAMPLES)
def test_calls_arrive_whole_in_every_format(models, name):
    client = reciting(models[name], SAMPLES[name].written)
    whole = client.chat("tiny", ASK, tools=[WEATHER])
    *chunks, last = client.chat("tiny", ASK, tools=[WEATHER], stream=True)
    expected = [OSLO] if name == "llama" else [OSLO, ROME]
    assert [call.function.arguments for call in whole.message.tool_calls] == expected
    assert [chunk.message.tool_calls for chunk in chunks] == [whole.message.tool_calls]
    assert (last.done, last.done_reason, last.message.tool_calls) == (True, "stop", None)


def test_a_call_that_was_cut_short_is_text_that_no_client_runs(models):
    client = reciting(models["hermes"], CALLS[: CALLS.index("days")], "length")
    reply = client.chat("tiny", ASK, tools=[WEATHER])
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")
    assert "weather" in reply.message.content and "Oslo" in reply.message.content


def test_thinking_is_apart_and_the_counts_are_true(models):
    model, text = models["thinking"], "<think>Clouds.</think>It rains."
    client = reciting(model, text)
    chunks = list(client.chat("tiny:latest", ASK, think=True, stream=True, logprobs=True, top_logprobs=1))
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == "Clouds."
    assert "".join(chunk.message.content for chunk in chunks) == "It rains."
    scores = [score for chunk in chunks for score in chunk.logprobs or ()]
    assert "".join(score.token for score in scores) == "".join(score.top_logprobs[0].token for score in scores) == text
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    last = chunks[-1]
    assert (last.model, last.eval_count) == ("tiny:latest", len(model.tokenizer.encode(text, False)) + 1)
    assert last.prompt_eval_count == len(model.tokenizer.encode_chat(ASK))
    assert last.total_duration == last.load_duration + last.prompt_eval_duration + last.eval_duration
    whole = client.generate("tiny", "Rain?")
    assert (whole.thinking, whole.response, whole.logprobs) == ("Clouds.", "It rains.", None)


def test_show_says_which_models_think(models, harmony):
    assert abilities(models["hermes"].tokenizer)["capabilities"] == ["completion", "tools"]
    assert all("thinking" in abilities(model.tokenizer)["capabilities"] for model in (models["thinking"], harmony))


def test_an_error_ends_a_stream_and_a_heartbeat_is_an_empty_line(models):
    client = reciting(models["hermes"], "It", error=ApiError.of(EngineError("The engine has stopped.")))
    with pytest.raises(ollama.ResponseError, match="The engine has stopped"):
        list(client.chat("tiny", ASK, stream=True))
    beat = ollama.ChatResponse.model_validate_json(client.replies[0].heartbeat())
    assert (beat.message.content, beat.done) == ("", False)


def test_think_is_a_switch_or_a_level(engine, harmony):
    model = served(engine, OPENS_THOUGHT)
    assert prompt_of(prepared(model, {"messages": ASK, "think": True})).endswith("<think>\n")
    assert "<think>" not in prompt_of(prepared(model, {"messages": ASK, "think": False}))
    assert prepared(model, {"messages": ASK, "think": False}).requests[0].budget.num_tokens == 0
    assert prepared(model, {"messages": ASK, "thinking_token_budget": 5}).requests[0].budget.num_tokens == 5
    for level, effort in (("low", "low"), ("max", "high")):
        expected = reply_to(harmony, {"messages": ASK, "reasoning_effort": effort}).requests[0].prompt
        assert prepared(harmony, {"messages": ASK, "think": level}).requests[0].prompt == expected


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    "results",
    [
        [{"content": "Rain"}, {"content": "Noon"}, {"content": "Sun"}],
        [{"content": "Noon", "tool_name": "clock"}, {"content": "Rain", "tool_name": "weather"}, {"content": "Sun"}],
        [{"content": "Sun", "tool_call_id": "call_2"}, {"content": "Rain"}, {"content": "Noon", "tool_name": "other"}],
    ],
    ids=["order", "name", "id"],
)
def test_results_find_their_calls(models, name, results):
    functions = [("weather", OSLO, "Rain"), ("clock", {}, "Noon"), ("weather", ROME, "Sun")]
    calls = [{"function": {"name": function, "arguments": arguments}} for function, arguments, _ in functions]
    theirs = [*ASK, {"role": "assistant", "tool_calls": calls}, *({"role": "tool", **result} for result in results)]
    ours = [*ASK, {"role": "assistant", "tool_calls": [{"id": f"call_{i}", **call} for i, call in enumerate(calls)]}]
    for index, (function, _, text) in enumerate(functions):
        ours.append({"role": "tool", "tool_call_id": f"call_{index}", "name": function, "content": text})
    expected = reply_to(models[name], {"messages": ours, "tools": [WEATHER]})
    assert prompt_of(prepared(models[name], {"messages": theirs, "tools": [WEATHER]})) == prompt_of(expected)


CALLED = {"name": "weather", "arguments": OSLO}
SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Rain"}
HISTORY = [SYSTEM, *ASK, {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"function": CALLED}]}, RESULT]
SCHEMA = {"type": "object", "properties": {"rain": {"type": "boolean"}}}
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
# What each sends, and the same in OpenAI's shape.
CLIENTS = {
    "Open WebUI": (
        {
            "messages": [
                *ASK,
                {
                    "role": "assistant",
                    "content": "",
                    "thinking": "Hm.",
                    "tool_calls": [{"index": 0, "id": None, "function": CALLED}],
                },
                RESULT | {"tool_call_id": "call_9f"},
            ],
            "system": "Be brief.",
            "num_predict": 50,
            "metadata": {"chat_id": "a"},
            "options": {"seed": 3, "mirostat": 0, "mirostat_eta": 0.1, "num_keep": 24, "num_batch": 512, "num_gpu": 0},
        },
        {"max_tokens": 50, "seed": 3},
    ),
    "Continue": (
        {
            "messages": [
                SYSTEM,
                *ASK,
                {"role": "thinking", "content": "Hm."},
                {"role": "assistant", "content": "", "tool_calls": [{"function": CALLED}]},
                RESULT,
            ],
            "options": {"num_predict": 4096, "num_ctx": 8192, "stop": ["END"], "use_mmap": True, "num_thread": 4},
            "keep_alive": 1800,
        },
        {"max_tokens": 4096, "stop": ["END"]},
    ),
    "Home Assistant": (
        {
            "messages": [
                SYSTEM,
                *ASK,
                {"role": "assistant", "thinking": "Hm.", "tool_calls": [{"function": CALLED}]},
                RESULT,
            ],
            "stream": True,
            "options": {"num_ctx": 8192.0},
            "keep_alive": "-1.0s",
            "format": SCHEMA,
        },
        {"guided_json": SCHEMA},
    ),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_what_clients_send_means_the_same_as_a_chat_completion(models, client):
    theirs, ours = CLIENTS[client]
    reply = prepared(models["thinking"], {"model": "tiny:latest", "tools": [WEATHER]} | theirs)
    expected = reply_to(models["thinking"], {"messages": HISTORY, "tools": [WEATHER]} | DEFAULTS | ours)
    assert reply.is_streamed and reply.requests == expected.requests and "Hm." in prompt_of(reply)


HONOURED = {
    "num_predict": ("max_tokens", 7),
    "repeat_penalty": ("repetition_penalty", 1.2),
    **{name: (name, 5) for name in ("seed", "top_k", "repeat_last_n")},
    **{name: (name, 0.5) for name in ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "stop": ("stop", ["END"]),
}
REFUSED = {"tfs_z": 0.5, "typical_p": 0.7, "mirostat": 2}
HARMLESS = {
    *("numa", "num_ctx", "num_batch", "num_gpu", "main_gpu", "low_vram", "f16_kv", "logits_all", "vocab_only"),
    *("use_mmap", "use_mlock", "embedding_only", "num_thread", "draft_num_predict"),
    *("num_keep", "mirostat_tau", "mirostat_eta", "penalize_newline"),
}


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, {"messages": ASK}), (GENERATE, {"prompt": "a"}), (GENERATE, {"prompt": "a", "raw": True})]
)
def test_every_option_is_honoured_harmless_or_refused(models, path, body):
    def params(**options):
        return prepared(models["hermes"], body | {"options": options}, path).params

    assert ollama.Options.model_fields.keys() <= {*HONOURED, *REFUSED, *HARMLESS}
    for option, (name, value) in HONOURED.items():
        assert getattr(params(**{option: value}), name) == value != getattr(params(), name)
    for option, value in REFUSED.items():
        with pytest.raises(RequestError, match=option):
            params(**{option: value})
    assert params(**dict.fromkeys(HARMLESS, 1), mirostat=0, tfs_z=1, typical_p=1, seed=-1, stop=None) == params()
    assert params().max_tokens is None and params(num_predict=-2).max_tokens > models["hermes"].context
    assert {name: getattr(params(), name) for name in DEFAULTS} == DEFAULTS


def test_the_models_sampling_comes_before_ollamas(models, monkeypatch):
    monkeypatch.setitem(models["hermes"].info.sampling_defaults, "temperature", 0.3)
    params = prepared(models["hermes"], {"messages": ASK}).params
    assert (params.temperature, params.top_k) == (0.3, 40)


def test_only_a_requests_own_penalty_gets_ollamas_window(models, monkeypatch):
    model = models["hermes"]
    monkeypatch.setitem(model.info.sampling_defaults, "repetition_penalty", 1.1)
    params = prepared(model, {"messages": ASK}).params
    assert (params.repetition_penalty, params.repeat_last_n) == (1.1, -1)
    assert reply_to(model, {"messages": ASK}).params.repeat_last_n == -1
    for penalty in ("repeat_penalty", "presence_penalty", "frequency_penalty"):
        assert prepared(model, {"messages": ASK, "options": {penalty: 1.2}}).params.repeat_last_n == 64


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, {"messages": [ASK[0] | {"images": ["AAAA"]}]}, "only text"),
        (CHAT, {"messages": ASK, "think": "hard"}, "think must be"),
        (CHAT, {"messages": ASK, "format": "yaml"}, "format"),
        (CHAT, {"messages": ASK, "options": {"num_predict": "many"}}, "options.num_predict"),
        (CHAT, {"messages": ASK, "options": {"n": 2}}, "support n"),
        (CHAT, {"messages": ASK, "_debug_render_only": True}, "_debug_render_only"),
        (CHAT, {"prompt": "a"}, "/api/generate"),
        (GENERATE, {"messages": ASK}, "/api/chat"),
        (GENERATE, {"prompt": "a", "tools": [WEATHER]}, "/api/chat"),
        (CHAT, {"messages": [ASK[0] | {"images": ["AAAA"]}, {"role": "assistant", "content": "a"}, *ASK]}, "only text"),
        (GENERATE, {"prompt": "a", "images": ["AAAA"]}, "only text"),
        (GENERATE, {"prompt": "a", "width": 64}, "width"),
        (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "raw"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "suffix"),
        (GENERATE, {"prompt": "a", "context": [-1]}, "in context is out of range"),
        (GENERATE, {"prompt": "a", "context": [5] * 4096}, "maximum context length"),
        (GENERATE, {"prompt": "a", "system": "b", "template": "{{ .Prompt }}"}, "system has no place"),
        (GENERATE, {"prompt": "a", "template": "{{ range .Messages }}{{ end }}"}, "range in a request"),
        (GENERATE, {"prompt": "a", "template": "{{ .Prompt"}, "no end"),
        (GENERATE, {"prompt": "a", "template": "{{ .Tools }}"}, "Tools in a request"),
        (GENERATE, {"prompt": "a" * 2**17, "template": "{{.Prompt}}" * 600}, "makes more than 16,777,216 characters"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(models, path, body, words):
    with pytest.raises(RequestError, match=words):
        assert not validate(ANSWERS[path].BODY, body).is_empty
        prepared(models["hermes"], body, path)


def test_a_tools_image_is_noted_and_a_last_answer_is_continued(models):
    result = {"role": "tool", "content": "Read.", "images": ["AAAA"]}
    messages = [*ASK, {"role": "Assistant", "content": "Wait."}, result, *ASK]
    prompt = prompt_of(prepared(models["hermes"], {"messages": [*messages, {"role": "assistant", "content": "It"}]}))
    assert "An image was left out" in prompt and prompt.endswith("It")


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *((given, math.inf) for given in (-1, -0.5, "-1", "-1s", "-1.0s", "-1m")),
        *((given, 0) for given in (0, 0.0, "0", "0s", "-0s")),
        *((given, 5400) for given in (5400, "5400", "1h30m", "1h30m0s", "+1.5h", "90m", " 5400000ms ")),
        *((given, None) for given in (None, "")),
    ],
)
def test_keep_alive_in_every_spelling(given, seconds):
    assert validate(OllamaChatBody, {"keep_alive": given}).keep_alive_s() == seconds


@pytest.mark.parametrize("given", ["soon", "5 m", "1d", "m", "1h30", True, [], math.nan, 10**400, "1s" * 99])
def test_another_keep_alive_is_refused(given):
    with pytest.raises(RequestError, match="keep_alive"):
        validate(OllamaGenerateBody, {"keep_alive": given}).keep_alive_s()


def long_chat(num_turns):
    turn = [{"role": "assistant", "tool_calls": [{"function": CALLED}]}, {"role": "tool", "content": "z" * 300}]
    questions = [{"role": "user", "content": f"Question {number}."} for number in range(num_turns)]
    return [SYSTEM, *(message for question in questions for message in (question, *turn))]


@pytest.mark.parametrize("consent", [{"truncate": True}, {"options": {"num_ctx": 2048}}])
def test_old_turns_go_only_when_the_context_is_full_and_the_reply_says_so(models, consent):
    model = models["hermes"]
    assert "Question 0." in prompt_of(prepared(model, {"messages": long_chat(7)} | consent))
    messages = long_chat(40)
    reply = prepared(model, {"messages": messages} | consent)
    num_dropped = reply.whole()["num_dropped_messages"]
    assert num_dropped % 3 == 0
    kept, more = (reply_to(model, {"messages": [SYSTEM, *messages[1 + num_dropped - n :]]}) for n in (0, 3))
    assert prompt_of(reply) == prompt_of(kept)
    assert kept.num_prompt_tokens <= model.context * 7 / 8 < more.num_prompt_tokens
    with pytest.raises(RequestError, match="maximum context length"):
        prepared(model, {"messages": [*messages, {"role": "user", "content": "z" * 5000}]} | consent)


@pytest.mark.parametrize("body", [{}, {"options": {"num_ctx": 8192}}, {"options": {"num_ctx": 9}, "truncate": False}])
def test_a_client_that_expects_to_be_read_whole_gets_an_error(models, body):
    with pytest.raises(RequestError, match=r"maximum context length.*num_ctx to 4096"):
        prepared(models["hermes"], {"messages": long_chat(40)} | body)


def test_a_context_goes_on_as_the_chat_would(models):
    client, chat = reciting(models["hermes"], "It rains."), [SYSTEM, *ASK]
    context = client.generate("tiny", "Rain?", system=SYSTEM["content"]).context
    for question, system in (("Sure?", SYSTEM["content"]), ("And now?", None)):
        context = client.generate("tiny", question, system=system, context=context).context
        chat += [{"role": "assistant", "content": "It rains."}, {"role": "user", "content": question}]
        assert prompt_of(client.replies[-1]) == prompt_of(reply_to(models["hermes"], {"messages": chat}))
    client.generate("tiny", "Why?", system="Rhyme.", context=context)
    assert "Rhyme." in prompt_of(client.replies[-1])


def test_a_context_leaves_out_the_stop_string(models):
    reply = prepared(models["hermes"], {"prompt": "a", "options": {"stop": ["END"]}}, GENERATE)
    choices = [Choice(token_id, 0.0) for token_id in reply.model.tokenizer.encode("zzEND", False)]
    reply.feed(0, Update(0, 0, choices, "zz", "stop", "END"))
    assert reply.model.tokenizer.decode(reply.whole()["context"], False) == prompt_of(reply) + "zz"


def test_a_raw_prompt_and_a_template_are_all_that_the_model_reads(models):
    client = reciting(models["thinking"], "<think>z")
    reply = client.generate("tiny", "<s>Once", raw=True, format="json")
    assert (prompt_of(client.replies[0]), reply.response, reply.context) == ("<s>Once", "<think>z", None)
    assert client.replies[0].requests[0].grammar
    client.generate(
        "tiny", "{{ .System }}", system="b", template="{{ if .System }}{{ .System }}|{{ end }}{{ .Prompt }}|"
    )
    assert prompt_of(client.replies[1]) == "b|{{ .System }}|"


@pytest.mark.parametrize(("system", "expected"), [("", "none Q: a\nA:"), ("b", "S: b Q: a\nA:")])
def test_a_template_has_conditions_and_ends_at_the_response(models, system, expected):
    template = "\n{{- with .System }}S: {{ . }}{{ else }}none{{ end }} Q: {{.Prompt}}\nA: {{- .Response }}</s>"
    assert (
        prompt_of(prepared(models["hermes"], {"prompt": "a", "system": system, "template": template}, GENERATE))
        == expected
    )
