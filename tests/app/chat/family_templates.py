"""Small templates with the marks of the newer families, and an answer as each family's models write it."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.app.chat.templates import OSLO, ROME, SAMPLES


def deepseek(text):
    """Its tokens are spelled with a wide bar and a low block."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


TOKENS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|im_start|>", "<|im_end|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<|start|>", "<|message|>", "<|eom|>", "<|eot|>"),
    *("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|user|>", "<|assistant|>", "<|observation|>", "<SPECIAL_11>", "<SPECIAL_12>"),
    *deepseek("<|tool~calls~begin|> <|tool~calls~end|> <|tool~call~begin|> <|tool~call~end|> <|tool~sep|>").split(),
    *deepseek("<|User|> <|end~of~sentence|>").split(),
]
CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}"
PARAMETERS = "{% for key, value in f.arguments.items() %}PARAMETER{% endfor %}"
TEXT_OR_JSON = "{{ value if value is string else value | tojson }}"
COMMA = "{{ ', ' if not loop.last }}"


def _calls(call, parameter=""):
    return CALLS.replace("CALL", call.replace("PARAMETERS", PARAMETERS.replace("PARAMETER", parameter)))


def _lfm2(turn):
    return (
        "{% if tools %}<|im_start|>system\nList of tools: {{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + turn + "<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


def _glm(gap, opening):
    parameter = "<arg_key>{{ key }}</arg_key>" + gap + "<arg_value>" + TEXT_OR_JSON + "</arg_value>" + gap
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|>"
        + (gap + "<think>{{ m.reasoning_content }}</think>{{ m.content }}")
        + _calls(gap + "<tool_call>{{ f.name }}" + gap + "PARAMETERS</tool_call>", parameter)
        + "{% else %}{{ '<|observation|>' if m.role == 'tool' else '<|user|>' }}{{ m.content }}{% endif %}{% endfor %}"
        + ("{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}")
    )


def _deepseek(call, opening):
    """As published, it lists no tools, and fails on arguments that are not text."""
    turn = (
        "{% for m in messages %}<|User|>{{ m.role }}: {{ m.content }}CALLS<|end~of~sentence|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: " + opening + "{% endif %}"
    )
    return deepseek(turn.replace("CALLS", _calls(call)))


LFM2_CALL = _calls(
    "{{ f.name }}(PARAMETERS)" + COMMA,
    "{{ key }}={% if value is string %}'{{ value }}'{% else %}{{ value | tojson if value is mapping else value }}"
    "{% endif %}" + COMMA,
)
LFM2_5 = _lfm2(
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_call_start|>[" + LFM2_CALL + "]<|tool_call_end|>{% endif %}"
)
MUSE = (
    "<|start|>system<|message|>Reasoning strength: {{ reasoning_strength or 'high' }}. {{ tools | tojson if tools }}"
    "<|eot|>{% for m in messages %}{% if m.reasoning_content %}"
    "<|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|eom|>{% endif %}"
    + _calls(
        "<|start|>assistant to={{ f.name }}<|message|><atem:function_calls>\n"
        '<atem:invoke name="{{ f.name }}">\nPARAMETERS</atem:invoke>\n</atem:function_calls>'
        "{{ '<|eot|>' if loop.last else '<|eom|>' }}",
        '<atem:parameter name="{{ key }}">' + TEXT_OR_JSON + "</atem:parameter>\n",
    )
    + "{% if not m.tool_calls %}<|start|>{{ m.role }}{{ ' to=user' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}{{ '<|eom|>' if m.end_turn is false else '<|eot|>' }}{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
NANO_V2 = (
    "{{ tools | tojson if tools }}{% for m in messages %}<SPECIAL_11>{{ m.role }}\n"
    "{{ m.content.replace('/no_think', '').replace('/think', '') }}{% if m.tool_calls %}<TOOLCALL>["
    + _calls('{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}' + COMMA)
    + "]</TOOLCALL>{% endif %}{{ '<SPECIAL_12>' if m.role == 'assistant' }}{% endfor %}{% if add_generation_prompt %}"
    "<SPECIAL_11>assistant\n{{ '<think></think>' if '/no_think' in messages[0].content else '<think>\\n' }}{% endif %}"
)
MINISTRAL_3 = (
    "{# [THINK] [/THINK] #}{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
    + "</s>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)

IN_LFM2 = """<|tool_call_start|>[weather(city='Oslo', days=2), weather(city="7")]<|tool_call_end|>"""
IN_GLM = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n"
    "</tool_call>"
)
IN_MUSE = "<|eom|><|start|>assistant".join(
    f' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n<atem:parameter name="city">{city}'
    f"</atem:parameter>\n{more}</atem:invoke>\n</atem:function_calls>"
    for city, more in [("Oslo", '<atem:parameter name="days">2</atem:parameter>\n'), ("7", "")]
)
IN_V3 = deepseek(
    f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>weather\n```json\n{OSLO}\n```<|tool~call~end|>\n"
    f"<|tool~call~begin|>function<|tool~sep|>weather\n```json\n{ROME}\n```<|tool~call~end|><|tool~calls~end|>"
)
IN_V31 = deepseek(
    f"<|tool~calls~begin|><|tool~call~begin|>weather<|tool~sep|>{OSLO}<|tool~call~end|>"
    f"<|tool~call~begin|>weather<|tool~sep|>{ROME}<|tool~call~end|><|tool~calls~end|>"
)
IN_NANO_V2 = (
    f'<TOOLCALL>[{{"name": "weather", "arguments": {OSLO}}}, {{"name": "weather", "arguments": {ROME}}}]</TOOLCALL>'
)


class Family(NamedTuple):
    template: str
    published: str  # its file in llama.cpp
    thought: str  # the reasoning "Hm", when that is turned on
    calls: str  # with the arguments OSLO and ROME
    ends: tuple[str, ...] = ("<|im_end|>",)
    parser: str = ""  # vLLM's


GLM_ENDS, DEEPSEEK_ENDS = ("<|user|>", "<|observation|>"), (deepseek("<|end~of~sentence|>"),)
FAMILIES = {
    "lfm2": Family(_lfm2("{{ m.content }}"), "LFM2-8B-A1B", "", IN_LFM2, parser="lfm2"),
    "lfm2.5": Family(LFM2_5, "LFM2.5-8B-A1B", "<think>Hm</think>", IN_LFM2, parser="lfm2"),
    "glm-4.6": Family(
        _glm("{{ '\\n' }}", "{{ '\\n<think></think>' if enable_thinking is false }}"),
        *("GLM-4.6", "\n<think>Hm</think>\n", IN_GLM, GLM_ENDS, "glm45"),
    ),
    "glm-4.7": Family(
        _glm("", "{{ '</think>' if enable_thinking is false else '<think>' }}"),
        *("GLM-4.7-Flash", "Hm</think>", IN_GLM.replace("\n", ""), GLM_ENDS, "glm47"),
    ),
    "muse": Family(
        MUSE, "muse-glimmer", " to=self<|message|>Hm<|eom|><|start|>assistant", IN_MUSE, ("<|eot|>",), "muse_glimmer"
    ),
    "deepseek-r1": Family(
        _deepseek("{{ '<|tool~sep|>' + f.name + '\\n```json\\n' + f.arguments }}", "<think>"),
        *("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "Hm\n</think>\n\n", IN_V3, DEEPSEEK_ENDS, "deepseek_v3"),
    ),
    "deepseek-v3.1": Family(
        _deepseek("{{ f.name + '<|tool~sep|>' + f.arguments }}", "{{ '<think>' if thinking else '</think>' }}"),
        *("deepseek-ai-DeepSeek-V3.1", "Hm</think>", IN_V31, DEEPSEEK_ENDS, "deepseek_v31"),
    ),
    "nano-v2": Family(
        NANO_V2,
        *("NVIDIA-Nemotron-Nano-v2", "Hm\n</think>\n\n", IN_NANO_V2, ("<SPECIAL_11>", "<SPECIAL_12>"), "nemotron_json"),
    ),
    "ministral-3": Family(
        MINISTRAL_3,
        *("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm[/THINK]", SAMPLES["mistral-args"].written),
        *((), "mistral"),
    ),
}
# Their formats have small templates of their own among the above, or in SAMPLES.
IN_XML = SAMPLES["qwen-xml"].written
ONLY_PUBLISHED = [
    Family("", "LFM2.5-Instruct", "<think>Hm</think>", IN_LFM2, parser="lfm2"),
    Family("", "LFM2.5-VL", "<think>Hm</think>", IN_LFM2, parser="lfm2"),
    Family("", "LFM3", "Hm</think>", IN_XML.replace("l>\n<t", "l>\n\n<t"), parser="qwen3_coder"),
    Family("", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Hm\n</think>\n", IN_XML, parser="qwen3_coder"),
    Family("", "Qwen3.5-4B", "Hm\n</think>\n\n", IN_XML, parser="qwen3_xml"),
    Family("", "Qwen3-Coder", "", IN_XML, parser="qwen3_coder"),
    Family("", "unsloth-mistral-Devstral-Small-2507", "", SAMPLES["mistral-args"].written, (), "mistral"),
    Family("", "mistralai-Mistral-Nemo-Instruct-2407", "", SAMPLES["mistral-list"].written, (), "mistral"),
]


def published_template(name):
    path = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models/templates", f"{name}.jinja")
    if not path.exists():
        pytest.skip("LLAMA_CPP_SOURCE does not name a checkout of llama.cpp")
    return path.read_text()
