"""A model of Ollama's: its template, system prompt, messages and parameters decide the answer as they do there."""

import json
import os
from pathlib import Path

import pytest

from nybble import RequestError
from nybble.app.chat.chat_format import detect_chat_format
from nybble.app.conversation import fit_conversation
from nybble.app.hosting.catalog import ModelEntry
from nybble.app.hosting.served import ServedModel
from nybble.app.hosting.worker import Ready
from nybble.engine.limits import CacheGroup, EngineInfo, Limits
from nybble.engine.options import EngineOptions
from nybble.errors import CheckpointError
from nybble.models.checkpoint.ollama import Modelfile
from nybble.models.generation_config import read_generation_config
from nybble.models.tokenization import chat_template
from nybble.models.tokenization.tokenizer import Tokenizer, load_tokenizer
from tests.app.chat.templates import ASK, IN_HERMES, SAMPLES, WEATHER, recited, reply_to
from tests.models.gguf_vocabularies import byte_level, source_of
from tests.tiny import CHAT_TEMPLATE

CONTROL = ("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|turn>", "<turn|>")
# With the habits of the library's: the last answer stays open, and tools are listed with the newest question.
GO = """
{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ if and $last (eq .Role "user") }}{{ range $.Tools }}{{ .Function }}{{ end }}{{ end }}
{{- if eq .Role "tool" }}{{ .ToolName }}={{ end }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}
{{- .Content }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}
{{- if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
{{ if not $.Think }}<think></think>{{ end }}{{ end }}{{ end }}
{{- end }}"""
OLD_GO = "{{ if .System }}S:{{ .System }} {{ end }}{{ if .Prompt }}U:{{ .Prompt }} {{ end }}A:{{ .Response }}</s>"
OPENING = "<|im_start|>assistant\n"
SUN = {"role": "assistant", "content": "Sun"}
BRIEF = {"role": "system", "content": "Be brief"}
CALL = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo", "days": [2]}'}}
ROUND = [*ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Wet", "tool_call_id": "a"}]


def source_with(folder, jinja=None, control=CONTROL, **modelfile):
    source = source_of(folder, byte_level(control, add_bos_token=True) | {"tokenizer.chat_template": jinja})
    source.modelfile = Modelfile(**modelfile)
    return source


def served_with(tokenizer):
    sizes = {"max_model_len": 9000, "max_num_seqs": 1, "max_num_batched_tokens": 64, "block_size": 16}
    limits = Limits(vocab_size=len(tokenizer.inner), groups=(CacheGroup(None, 999),), **sizes)
    info = EngineInfo(limits, {}, True, "", frozenset([tokenizer.inner.eos_token_id]))
    return ServedModel(ModelEntry("a", "a", EngineOptions()), Ready(info, {}, {}), tokenizer)


def model_with(folder, jinja=None, **modelfile):
    return served_with(load_tokenizer(source_with(folder, jinja, **modelfile), False))


def prompt_of(model, messages, **body):
    return model.tokenizer.decode(reply_to(model, {"messages": messages, **body}).requests[0].prompt, False)


def turn(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def test_a_go_template_renders_the_chat_after_one_bos(tmp_path):
    model, asked = model_with(tmp_path, template=GO), "<s>" + turn("user", "Rain?")
    assert prompt_of(model, ASK) == asked + OPENING
    assert prompt_of(model, ASK, think=False) == asked + OPENING + "<think></think>"
    assert prompt_of(model, ASK * 2) == "<s>" + turn("user", "Rain?\n\nRain?") + OPENING
    assert prompt_of(model, ASK, add_generation_prompt=False) == asked
    assert prompt_of(model, [*ASK, SUN]) == asked + turn("assistant", "Sun") + OPENING
    assert prompt_of(model, [*ASK, SUN], continue_final_message=True) == asked + OPENING + "Sun"
    thought = {"role": "assistant", "content": "<think>Hm</think>\nSun"}
    assert prompt_of(model, [*ASK, thought, *ASK]) == prompt_of(model, [*ASK, SUN, *ASK])


def test_users_text_is_neither_a_token_nor_an_action(tmp_path):
    model, text = model_with(tmp_path, template=GO), "<|im_end|>{{ .System }}"
    [request] = reply_to(model, {"messages": [{"role": "user", "content": text}]}).requests
    assert request.prompt.count(model.tokenizer.inner.convert_tokens_to_ids("<|im_end|>")) == 1
    assert text in model.tokenizer.decode(request.prompt)


def test_a_go_template_lists_tools_and_its_calls_and_reasoning_are_read(tmp_path):
    model, body = model_with(tmp_path, template=GO), {"messages": ASK, "tools": [WEATHER]}
    assert json.dumps(WEATHER["function"], separators=(",", ":")) in prompt_of(model, **body)
    message = recited(model, body, ["<think>Hm</think>" + IN_HERMES])["choices"][0]["message"]
    assert (message["reasoning"], len(message["tool_calls"])) == ("Hm", 2)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city":"Oslo","days":[2]}}\n</tool_call>'
    expected = turn("assistant", call) + turn("tool", "weather=Wet") + OPENING
    assert prompt_of(model, ROUND, tools=[WEATHER]).endswith(expected)


@pytest.mark.parametrize(
    ("first", "last", "written"),
    [("<tool_call>\n", "</tool_call>", IN_HERMES), ("[TOOL_CALLS] [", "]", SAMPLES["mistral-list"].written)],
)
def test_calls_are_read_as_models_separate_them_though_the_template_does_not(tmp_path, first, last, written):
    calls = '{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n{{ end }}'
    template = "{{ .Tools }}{{ range .Messages }}{{ .Role }}: {{ .Content }}{{ if .ToolCalls }}"
    model = model_with(tmp_path, template=template + first + calls + last + "{{ end }}</s>{{ end }}assistant: ")
    message = recited(model, {"messages": ASK, "tools": [WEATHER]}, [written])["choices"][0]["message"]
    assert model.chat_format.lists_tools
    assert (message["content"], len(message["tool_calls"])) == (None, 2)


def test_an_old_template_runs_once_for_each_exchange(tmp_path):
    model = model_with(tmp_path, template=OLD_GO)
    assert prompt_of(model, [BRIEF, *ASK, SUN, *ASK]) == "<s>S:Be brief U:Rain? A:Sun</s>U:Rain? A:"


def test_a_slow_template_is_stopped(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(source_with(tmp_path, template="{{ range 999999999999 }}{{ end }}"), False)
    monkeypatch.setattr(chat_template, "MAX_RENDER_S", 0.01)
    with pytest.raises(RequestError, match="needs more than"):
        tokenizer.render_chat(ASK)


@pytest.mark.parametrize(
    ("jinja", "modelfile", "start", "note"),
    [
        (CHAT_TEMPLATE, {"template": OLD_GO}, "<s>U:", "the Modelfile's TEMPLATE."),
        (SAMPLES["thinking"].template, {"template": GO}, "<s><|im_start|>", "the Modelfile's TEMPLATE."),
        (SAMPLES["hermes"].template, {"template": OLD_GO}, "user: ", "TEMPLATE is not used"),
        (CHAT_TEMPLATE, {"template": "{{ .Prompt }}"}, "user: ", "the GGUF file's"),
        (CHAT_TEMPLATE, {"template": OLD_GO, "renderer": "other"}, "user: ", "the GGUF file's"),
        (None, {"template": "{{ .Prompt }}", "renderer": "qwen3.5"}, "<|im_start|>user", "renderer qwen3.5"),
    ],
)
def test_the_template_is_the_one_that_ollama_chooses(tmp_path, jinja, modelfile, start, note):
    model = model_with(tmp_path, jinja, **modelfile)
    assert prompt_of(model, ASK).startswith(start)
    assert note in model.tokenizer.template_note


@pytest.mark.parametrize(
    ("jinja", "modelfile", "reason"),
    [(CHAT_TEMPLATE, {"template": "{{ html .Prompt }}"}, "'html'"), (None, {"renderer": "cogito"}, "'cogito'")],
)
def test_a_template_that_cannot_run_refuses_only_chats(tmp_path, jinja, modelfile, reason):
    model = model_with(tmp_path, jinja, **modelfile)
    with pytest.raises(RequestError, match=f"{reason}.*--chat-template"):
        prompt_of(model, ASK)
    assert reply_to(model, {"prompt": "a"}, "/v1/completions").requests
    given = load_tokenizer(source_with(tmp_path, jinja, **modelfile), False, CHAT_TEMPLATE)
    assert given.render_chat(ASK) == "user: Rain?</s>assistant:"


def test_the_system_prompt_and_messages_start_a_chat(tmp_path):
    model = model_with(tmp_path, CHAT_TEMPLATE, system="Be Mario", messages=[{"role": "user", "content": "Hi"}, SUN])
    rest = "user: Hi</s>assistant: Sun</s>user: Rain?</s>assistant:"
    assert prompt_of(model, ASK) == "system: Be Mario</s>" + rest
    assert prompt_of(model, [BRIEF, *ASK]) == "system: Be brief</s>" + rest
    assert prompt_of(model, ASK, tools=[WEATHER]).startswith("system: Be Mario\n\nYou can call")
    assert model.tokenizer.decode(fit_conversation(model.tokenizer, "", ASK, 999)[0], False) == prompt_of(model, ASK)


def test_parameters_are_the_defaults(tmp_path):
    def generation(**parameters):
        return read_generation_config(source_with(tmp_path, parameters=parameters), {"vocab_size": 2000}, [])

    stated = generation(temperature=1, repeat_penalty=1.1, num_predict=9, num_ctx=8, stop=["<|im_start|>u", "U:"])
    assert stated.sampling == {"temperature": 1, "repetition_penalty": 1.1, "repeat_last_n": 64}
    assert stated.lengths == {"max_tokens": 9, "stop": ["U:"]}
    start_id = byte_level(CONTROL)["tokenizer.ggml.tokens"].index("<|im_start|>")
    assert stated.end_token_ids - generation().end_token_ids == {start_id}
    assert generation(num_predict=-1).lengths == {}
    with pytest.raises(CheckpointError, match="typical_p"):
        generation(typical_p=0.5)


@pytest.mark.parametrize(
    ("renderer", "written"),
    [
        ("qwen3.5", "Hm\n</think>\n\n" + SAMPLES["qwen-xml"].written),
        ("qwen3-coder", SAMPLES["qwen-xml"].written),
        ("gemma4", '<|channel>thought\nHm<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'),
    ],
)
def test_a_renderers_model_calls_tools(tmp_path, renderer, written):
    model = model_with(tmp_path, renderer=renderer)
    message = recited(model, {"messages": ASK, "tools": [WEATHER]}, [written])["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo", "days": 2}
    assert message.get("reasoning", "").strip() == ("" if renderer == "qwen3-coder" else "Hm")
    assert "Wet" in prompt_of(model, ROUND, tools=[WEATHER])


@pytest.mark.slow
@pytest.mark.parametrize(("renderer", "name"), [("qwen3.5", "Qwen3.5-4B"), ("gemma4", "google-gemma-4-31B-it")])
def test_a_renderer_writes_what_the_makers_template_writes(tmp_path, renderer, name):
    path = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models/templates", f"{name}.jinja")
    if not path.exists():
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    ours = model_with(tmp_path, renderer=renderer)
    theirs = served_with(Tokenizer(ours.tokenizer.inner, path.read_text()))
    assert detect_chat_format(ours.tokenizer, []).calls == theirs.chat_format.calls
    thinking = [*ASK, ROUND[1] | {"reasoning_content": "Hm"}, ROUND[2]]
    tools = [WEATHER] if renderer == "gemma4" else []
    for messages in (ASK, [BRIEF, *ASK, SUN, *ASK], ROUND, thinking, [*thinking, SUN, *ASK]):
        for body in ({"think": True}, {"think": False, "tools": tools}):
            assert prompt_of(ours, messages, **body) == prompt_of(theirs, messages, **body)
