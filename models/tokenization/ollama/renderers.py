"""Jinja templates for the formats that Ollama has built in, for a file that brings none of its own.

They write the tokens that each model was trained on. Only an introduction to the tools is in other words.
"""

from nybble.models.checkpoint.gguf.header import Header

LAST_QUESTION = r"""
{%- set last = namespace(question=-1) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif -%}
{%- endfor -%}
"""
XML_CALL = r"""
{%- set after_words = '\n\n' -%}
{%- macro written(function) -%}
  {{- '<tool_call>\n<function=' ~ function.name ~ '>\n' -}}
  {%- for key, value in function.arguments | items -%}
    {%- set is_nested = value is iterable and value is not string -%}
    {{- '<parameter=' ~ key ~ '>\n' ~ (value | tojson if is_nested else value) ~ '\n</parameter>\n' -}}
  {%- endfor -%}
  {{- '</function>\n</tool_call>' -}}
{%- endmacro -%}
"""
JSON_CALL = r"""
{%- set after_words = '\n' -%}
{%- macro written(function) -%}
  {{- '<tool_call>\n' ~ function | tojson ~ '\n</tool_call>' -}}
{%- endmacro -%}
"""
QWEN = r"""
{%- set system = messages[0].content | trim if messages[0].role == 'system' -%}
{%- if tools or effort_note or messages[0].role == 'system' -%}
  {{- '<|im_start|>system\n' -}}
  {{- effort_note ~ ('\n\n' if tools or system) if effort_note -}}
  {%- if tools -%}
    {{- '# Tools\n\nThese functions are available:\n\n<tools>\n' ~ tools | map('tojson') | join('\n') -}}
    {{- '\n</tools>\n\nTo call one, end your answer with this, giving every required parameter:\n\n' -}}
    {{- written({'name': 'NAME', 'arguments': {'KEY': 'VALUE'}}) ~ '\n\n' -}}
    {{- 'If no function fits, answer in words.' ~ ('\n\n' if system) -}}
  {%- endif -%}
  {{- system ~ '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {{- '<|im_start|>user' if loop.first or loop.previtem.role != 'tool' -}}
    {{- '\n<tool_response>\n' ~ message.content | trim ~ '\n</tool_response>' -}}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' -}}
  {%- elif message.role != 'system' or not loop.first -%}
    {%- set words = message.content | trim -%}
    {{- '<|im_start|>' ~ message.role ~ '\n' -}}
    THOUGHT
    {{- words -}}
    {%- for call in message.tool_calls -%}
      {{- '\n' if not loop.first else after_words if words -}}
      {{- written(call.function) -}}
    {%- endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- endif -%}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
"""
QWEN_THOUGHT = r"""
{%- if message.role == 'assistant' -%}
  {%- set thought, _, words = words.rpartition('</think>') -%}
  {%- set thought = (message.reasoning_content or thought.removeprefix('<think>')) | trim -%}
  {%- set words = words.lstrip('\n') -%}
  {{- '<think>\n' ~ thought ~ '\n</think>\n\n' if keeps_thoughts or loop.index0 > last.question -}}
{%- endif -%}
"""
QWEN_OPENING = r"""
{{- '<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false) if add_generation_prompt -}}
"""
QWEN_VL_OPENING = r"""
{{- '<think>\n' if add_generation_prompt -}}
"""
QWEN38_EFFORT = r"""
{%- set keeps_thoughts, effort = true, reasoning_effort or 'xhigh' -%}
{%- set advice = {'low': 'Think briefly.', 'medium': '', 'xhigh': 'Think with care, and check your assumptions.'} -%}
{%- if enable_thinking is not false -%}
  {{- raise_exception('The reasoning effort is low, medium or xhigh.') if effort not in advice -}}
  {%- set effort_note = 'Reasoning effort is set to ' ~ effort ~ '. ' ~ advice[effort] if advice[effort] -%}
{%- endif -%}
"""
NEMOTRON = r"""
{{- '<|im_start|>system\n' ~ (messages[0].content if messages[0].role == 'system') -}}
{%- if tools -%}
  {{- ('\n\n' if messages[0].role == 'system') ~ '# Tools\n\nThese functions are available:\n\n<tools>\n' -}}
  {{- tools | map('tojson') | join('\n') ~ '\n</tools>\n\nTo call one, end your answer with this:\n\n' -}}
  {{- written({'name': 'NAME', 'arguments': {'KEY': 'VALUE'}}) -}}
{%- endif -%}
{{- '<|im_end|>\n' -}}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {{- '<|im_start|>user\n' if loop.first or loop.previtem.role != 'tool' -}}
    {{- '<tool_response>\n' ~ message.content ~ '\n</tool_response>\n' -}}
    {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' -}}
  {%- elif message.role == 'assistant' -%}
    {%- set thought = message.reasoning_content if loop.index0 > last.question -%}
    {%- set words = message.content.rpartition('</think>')[2] -%}
    {%- set think = '<think>\n' ~ thought ~ '\n</think>\n' if thought else '<think></think>' -%}
    {{- '<|im_start|>assistant\n' ~ (think ~ words) | trim ~ ('\n' if message.tool_calls) -}}
    {%- for call in message.tool_calls %}{{ written(call.function) ~ '\n' }}{% endfor -%}
    {{- '<|im_end|>\n' -}}
  {%- elif message.role != 'system' or not loop.first -%}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n<think>' ~ ('</think>' if enable_thinking is false else '\n') -}}
{%- endif -%}
"""
GLM47 = r"""
{{- '[gMASK]<sop>' -}}
{%- if tools -%}
  {{- '<|system|>\n# Tools\n\nThese functions are available:\n<tools>\n' ~ tools | map('tojson') | join('\n') -}}
  {{- '\n</tools>\n\nWrite each call like this:\n' -}}
  <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {{- '<|observation|>' if loop.first or loop.previtem.role != 'tool' -}}
    <tool_response>{{ message.content }}</tool_response>
  {%- elif message.role == 'assistant' -%}
    {%- set thought = message.reasoning_content | trim if loop.index0 > last.question -%}
    <|assistant|>{{ '<think>' ~ thought if thought }}</think>{{ message.content.rpartition('</think>')[2] | trim }}
    {%- for call in message.tool_calls -%}
      <tool_call>{{ call.function.name }}
      {%- for key, value in call.function.arguments | items -%}
        <arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
      {%- endfor -%}
      </tool_call>
    {%- endfor -%}
  {%- elif message.role in ('system', 'user') -%}
    {{- ('<|user|>' if message.role == 'user' else '<|system|>') ~ message.content -}}
  {%- endif -%}
{%- endfor -%}
{{- '<|assistant|>' ~ ('</think>' if enable_thinking is false else '<think>') if add_generation_prompt -}}
"""
# nybble itself writes the calls of LFM2 and DeepSeek into the messages, as it does for the makers' templates.
LFM2 = r"""
{%- set system = messages[0].content if messages[0].role == 'system' -%}
{{- bos_token -}}
{%- if system or tools -%}
  {{- '<|im_start|>system\n' ~ system ~ ('\n' if system and tools) -}}
  {%- if tools -%}
    List of tools: <|tool_list_start|>{{ tools | map(attribute='function') | list | tojson }}<|tool_list_end|>
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if messages[0].role == 'system' else messages) -%}
  {{- '<|im_start|>' ~ message.role ~ '\n' -}}
  THOUGHT
  {%- if message.role == 'tool' -%}
    <|tool_response_start|>{{ message.content }}<|tool_response_end|>
  {%- else -%}
    {{- message.content -}}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
"""
LFM2_THOUGHT = r"""
{%- set is_current = loop.revindex0 < messages | length - 1 - last.question -%}
{{- '<think>' ~ message.reasoning_content ~ '</think>' if message.reasoning_content and is_current -}}
"""
# Its tokens are spelled here with ! for a wide bar, and ^ for a low block.
DEEPSEEK31 = r"""
{#- Calls have <!tool^sep!> between the name and the arguments. -#}
{{- bos_token ~ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n\n') -}}
{%- for message in messages | rejectattr('role', 'eq', 'system') -%}
  {%- if message.role == 'user' -%}
    <!User!>{{ message.content }}
  {%- elif message.role == 'tool' -%}
    <!tool^output^begin!>{{ message.content }}<!tool^output^end!>
  {%- elif message.role == 'assistant' -%}
    {{- '<!Assistant!></think>' if loop.first or loop.previtem.role == 'user' -}}
    {{- message.content.rpartition('</think>')[2] }}<!end^of^sentence!>
  {%- endif -%}
  {%- if loop.last and message.role == 'user' and add_generation_prompt -%}
    <!Assistant!>{{ '<think>' if enable_thinking else '</think>' }}
  {%- endif -%}
{%- endfor -%}
""".translate({ord("!"): "\uff5c", ord("^"): "\u2581"})
GLIMMER = r"""
{%- macro written(function) -%}
  {{- '<atem:function_calls>\n<atem:invoke name="' ~ function.name ~ '">\n' -}}
  {%- for key, value in function.arguments | items -%}
    <atem:parameter name="{{ key }}">{{ (value if value is string else value | tojson) ~ '</atem:parameter>\n' }}
  {%- endfor -%}
  {{- '</atem:invoke>\n</atem:function_calls>' -}}
{%- endmacro -%}
{%- set has_system = messages[0].role == 'system' -%}
{{- bos_token }}<|start|>system<|message|>{{ messages[0].content if has_system else 'You are a helpful AI assistant.' }}
{{- '\n\nReasoning strength: ' ~ (reasoning_strength or 'high') ~ '.\n\n' -}}
{%- set names = namespace(listed=[], called=[]) -%}
{%- if tools -%}
  {{- 'These functions are available:\n' ~ tools | map(attribute='function') | map('tojson') | join('\n') -}}
  {{- '\n\nTo call one, send it this:\n' ~ written({'name': 'NAME', 'arguments': {'KEY': 'VALUE'}}) ~ '\n\n' -}}
  {%- for tool in tools %}{% set names.listed = names.listed + [tool.function.name.split('.')[0]] %}{% endfor -%}
{%- endif -%}
# Valid recipients: "self", {% for name in names.listed | unique(true) %}"{{ name }}.*", {% endfor %}"user".<|eot|>
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message.role == 'tool' -%}
    {%- set name = message.name or names.called | first -%}
    {%- set names.called = names.called[1:] -%}
    <|start|>tool {{ name }}<|message|><tool_output name="{{ name }}">
    {{- '\n' ~ message.content ~ '\n' }}</tool_output><|eot|>
  {%- elif message.role == 'assistant' -%}
    {{- '<|start|>assistant to=self<|message|>' ~ message.reasoning_content ~ '<|eom|>' if message.reasoning_content -}}
    {%- set names.called = message.tool_calls | map(attribute='function.name') | list -%}
    {%- for call in message.tool_calls -%}
      <|start|>assistant to={{ call.function.name }}<|message|>{{ written(call.function) }}
      {{- '<|eot|>' if loop.last else '<|eom|>' -}}
    {%- else -%}
      <|start|>assistant to=user<|message|>{{ message.content }}
      {{- '<|eom|>' if message.end_turn is false else '<|eot|>' -}}
    {%- endfor -%}
  {%- else -%}
    <|start|>{{ message.role }}<|message|>{{ message.content }}<|eot|>
  {%- endif -%}
{%- endfor -%}
{{- '<|start|>assistant' if add_generation_prompt -}}
"""
GEMMA4 = r"""
{%- macro written(value) -%}
  {%- if value is string -%}
    <|"|>{{ value }}<|"|>
  {%- elif value is mapping -%}
    { {%- for key, inner in value | dictsort %}{{ ',' if not loop.first }}{{ key }}:{{ written(inner) }}{% endfor -%} }
  {%- elif value is iterable -%}
    [{% for item in value %}{{ ',' if not loop.first }}{{ written(item) }}{% endfor %}]
  {%- else -%}
    {{ value | tojson }}
  {%- endif -%}
{%- endmacro -%}
{%- macro declared(schema) -%}
  {%- set known = ['description', 'enum', 'items', 'nullable', 'parameters', 'properties', 'required', 'type'] -%}
  { {%- for key in known if schema is mapping and schema.get(key) -%}
    {{- (',' if not loop.first) ~ key }}:
    {%- if key == 'properties' -%}
      { {%- for name, inner in schema[key] | dictsort -%}
        {{- (',' if not loop.first) ~ name }}:{{ declared(inner) -}}
      {%- endfor -%} }
    {%- elif key in ('items', 'parameters') -%}
      {{- declared(schema[key]) -}}
    {%- else -%}
      {{- written(schema[key] | upper if key == 'type' else schema[key]) -}}
    {%- endif -%}
  {%- endfor -%} }
{%- endmacro -%}
{%- set thinks = enable_thinking is not false -%}
{{- bos_token -}}
{%- if thinks or tools or messages[0].role == 'system' -%}
  {{- '<|turn>system\n' ~ ('<|think|>\n' if thinks) ~ (messages[0].content | trim if messages[0].role == 'system') -}}
  {%- for tool in tools or [] -%}
    <|tool>declaration:{{ tool.function.name ~ declared(tool.function) }}<tool|>
  {%- endfor -%}
  {{- '<turn|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- set is_model = message.role == 'assistant' -%}
  {%- if message.role != 'system' or not loop.first -%}
    {%- if loop.first or not (is_model and loop.previtem.role == 'assistant') -%}
      {{- '<|turn>' ~ ('model' if is_model else message.role) ~ '\n' -}}
    {%- endif -%}
    {%- if message.reasoning_content and message.tool_calls and loop.index0 > last.question -%}
      {{- '<|channel>thought\n' ~ message.reasoning_content ~ '\n<channel|>' -}}
    {%- endif -%}
    {%- for call in message.tool_calls -%}
      <|tool_call>call:{{ call.function.name ~ written(call.function.arguments) }}<tool_call|>
    {%- endfor -%}
    {%- for result in message.tool_responses -%}
      <|tool_response>response:{{ result.name ~ written({'value': result.response}) }}<tool_response|>
    {%- endfor -%}
    {{- (message.content.rpartition('<channel|>')[2] if is_model else message.content) | trim -}}
    {%- if message.tool_calls and not message.tool_responses -%}
      <|tool_response>
    {%- elif message.content or not message.tool_calls -%}
      {{- '<turn|>\n' if loop.last or not (is_model and loop.nextitem.role == 'assistant') -}}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}
{%- set opens_turn = add_generation_prompt and not messages[-1].tool_calls -%}
{{- '<|turn>model\n' if opens_turn -}}
"""
GEMMA4_LARGE_OPENING = r"""
{{- '<|channel>thought\n<channel|>' if opens_turn and not thinks -}}
"""
QWEN_THINKING = LAST_QUESTION + QWEN.replace("THOUGHT", QWEN_THOUGHT)
TEMPLATES = {
    "qwen3.5": XML_CALL + QWEN_THINKING + QWEN_OPENING,
    "qwen3.8": QWEN38_EFFORT + XML_CALL + QWEN_THINKING + QWEN_OPENING,
    "qwen3-coder": XML_CALL + QWEN.replace("THOUGHT", ""),
    "qwen3-vl-instruct": JSON_CALL + QWEN.replace("THOUGHT", ""),
    "qwen3-vl-thinking": JSON_CALL + QWEN_THINKING + QWEN_VL_OPENING,
    "nemotron-3-nano": XML_CALL + LAST_QUESTION + NEMOTRON,
    "glm-4.7": LAST_QUESTION + GLM47,
    "lfm2": LFM2.replace("THOUGHT", ""),
    "lfm2-thinking": LAST_QUESTION + LFM2.replace("THOUGHT", LFM2_THOUGHT),
    "deepseek3.1": DEEPSEEK31,
    "glimmer": GLIMMER,
    "gemma4-small": LAST_QUESTION + GEMMA4,
    "gemma4-large": LAST_QUESTION + GEMMA4 + GEMMA4_LARGE_OPENING,
}


def renderer_template(name: str, header: Header) -> str | None:
    if name == "gemma4":  # only the small models have an embedding for each layer
        name += "-small" if header.metadata.get("gemma4.embedding_length_per_layer_input") else "-large"
    return TEMPLATES.get(name)
