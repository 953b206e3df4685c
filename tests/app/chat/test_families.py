"""The newer families' formats: with small templates, and in the slow tests with the published ones."""

import json
import random
import warnings
from itertools import groupby

import jsonschema
import pytest

from nybble import RequestError
from nybble.app.api.chat import prepare_chat
from nybble.app.api.protocol import ChatBody
from nybble.app.api.validation import validate
from nybble.app.chat.output_parser import OutputParser
from nybble.app.vllm_options.parsers import check_parsers
from nybble.engine.engine import Engine
from nybble.engine.options import EngineOptions
from nybble.models.generation_config import turn_end_ids
from nybble.models.tokenization.tokenizer import Tokenizer
from tests.app.chat.conversations import random_call
from tests.app.chat.family_templates import (
    FAMILIES,
    IN_LFM2,
    IN_MUSE,
    IN_XML,
    LFM2_5,
    ONLY_PUBLISHED,
    TOKENS,
    Family,
    deepseek,
    published_template,
)
from tests.app.chat.templates import (
    ASK,
    IN_HERMES,
    OSLO,
    ROME,
    WEATHER,
    add_special_tokens,
    generated,
    reply_to,
    served,
)
from tests.app.chat.test_modelfile import BRIEF, ROUND, SUN, model_with, prompt_of, served_with
from tests.app.chat.test_reasoning_budget import forced_after
from tests.app.chat.test_round_trip import in_pieces, is_allowed
from tests.tiny import write_tiny

CASES = [
    *(pytest.param((family, False), id=name) for name, family in FAMILIES.items()),
    *(
        pytest.param((family, True), id=f"published-{family.published}", marks=pytest.mark.slow)
        for family in [*FAMILIES.values(), *ONLY_PUBLISHED]
    ),
]
THINKS = {"messages": ASK, "tools": [WEATHER], "enable_thinking": True}
BOTH_CALLS = [("call", "weather"), ("arguments", OSLO), ("call", "weather"), ("arguments", ROME)]
AWKWARD = "it's \"so\"\n\\n C:\\new ', a=') é🦙 <|eom|></think><|tool_call_end|></tool_call>```]</TOOLCALL>[TOOL_CALLS]"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("families"), vocab_size=336, max_position_embeddings=8192)
    add_special_tokens(folder, TOKENS)
    return Engine(folder, EngineOptions(threads=1, num_blocks=1024))


@pytest.fixture(scope="module")
def own(engine):
    return {name: served(engine, family.template) for name, family in FAMILIES.items()}


@pytest.fixture(scope="module", params=CASES)
def case(request, engine, own):
    family, is_published = request.param
    if is_published:
        return family, served(engine, published_template(family.published))
    return family, own[next(name for name in FAMILIES if FAMILIES[name] is family)]


def expected_of(model, **body):
    return prepare_chat(model, validate(ChatBody, THINKS | body)).expected


def read(expected, pieces, finish_reason="stop"):
    parser = OutputParser(expected)
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.feed("", finish_reason)
    joined = [(kind, "".join(text for _, text in some)) for kind, some in groupby(parts, lambda part: part.kind)]
    return joined, parser.finish_reason(finish_reason)


def calling(calls, **fields):
    listed = [
        {"id": f"id{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": listed, **fields}


def grammar_of(engine, model, body):
    return engine.grammars.compile(reply_to(model, body).requests[0].grammar)


def test_an_answer_reads_the_same_at_every_split(case):
    family, model = case
    token_ids = model.tokenizer.encode(family.thought + family.calls, False)
    text, expected = model.tokenizer.decode_showing(model.markup_token_ids, token_ids), expected_of(model)
    thought = [("reasoning", "Hm")] if family.thought else []
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert read(expected, pieces) == ([*thought, *BOTH_CALLS], "tool_calls")
    assert read(expected_of(model, parallel_tool_calls=False), [text])[0] == [*thought, *BOTH_CALLS[:2]]


def test_an_answer_cut_after_any_token_leaks_no_markup(case):
    family, model = case
    token_ids = model.tokenizer.encode(family.thought + family.calls, False)
    wholes, expected = ([("reasoning", "Hm")] if family.thought else []) + BOTH_CALLS, expected_of(model)
    for count in range(2, len(token_ids)):
        begun = model.tokenizer.decode(token_ids[:count], False).removesuffix("<")  # which alone is taken for text
        parts, reason = read(expected, [begun], "length")
        assert reason == "length" and len(parts) <= len(wholes)
        for (kind, text), whole in zip(parts, wholes, strict=False):
            assert kind == whole[0] and whole[1].startswith(text), count


@pytest.mark.parametrize(
    "body",
    [
        {"tool_choice": "required"},
        {"tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}]},
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
    ],
    ids=["required", "strict", "named"],
)
def test_the_grammar_allows_the_familys_answer_and_no_wrong_one(engine, case, body):
    family, model = case
    guide, text = grammar_of(engine, model, THINKS | body), family.thought + family.calls
    is_single = isinstance(body.get("tool_choice"), dict)
    assert is_allowed(engine, guide.copy(), text) != is_single
    assert not is_allowed(engine, guide.copy(), text.replace("2", "0"))
    assert not is_allowed(engine, guide.copy(), text.replace("weather", "other"))
    assert read(expected_of(model, **body), [text])[0][-1] == BOTH_CALLS[1 if is_single else 3]


def test_a_random_model_is_held_to_its_budget_and_a_named_call(engine, case):
    _, model = case
    schema = {"type": "object", "properties": {"a": {"enum": ["x'", 1]}, "b": {"type": "boolean"}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}
    body = {"tools": [tool], "tool_choice": tool, "thinking_token_budget": 2, "seed": 0, "max_tokens": 300}
    [choice] = generated(engine, model, THINKS | body)["choices"]
    assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"]
    jsonschema.validate(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]), schema)


def replayed(family, model, tools, calls):
    """The calls as a later prompt has them."""
    results = [{"role": "tool", "tool_call_id": f"id{index}", "content": "Wet"} for index in range(len(calls))]
    text = prompt_of(model, [*ASK, calling(calls), *results], tools=tools).partition("Rain?")[2]
    first, last = family.calls[:4], family.calls[-11:]
    start = text.index(first if first == " to=" else family.calls[:10])
    if "[TOOL_CALLS]" in family.calls:  # nothing closes its calls
        return text[start : text.rindex("</s>", 0, text.index("Wet"))]
    return text[start : text.rindex(last) + len(last)]


@pytest.mark.parametrize("seeds", [[], pytest.param(range(12), marks=pytest.mark.long)], ids=["awkward", "random"])
def test_calls_come_back_from_a_prompt_equal_and_the_grammar_allows_them(engine, case, seeds):
    family, model = case
    offers = [[random_call(random.Random(seed + len(name)), name) for name in ("find", "run.v2")] for seed in seeds]
    for offered in offers or [[(WEATHER, {"city": AWKWARD, "days": 2}), (WEATHER, {"city": ""})]]:
        tools = list({tool["function"]["name"]: tool for tool, _ in offered}.values())
        calls = [(tool["function"]["name"], arguments) for tool, arguments in offered]
        text = family.thought + replayed(family, model, tools, calls)
        lax = [tool | {"function": tool["function"] | {"strict": False}} for tool in tools]
        for body in ({"tools": lax}, {"tools": tools, "tool_choice": "required"}):
            expected = expected_of(model, **body)
            parts, reason = whole = read(expected, [text])
            assert reason == "tool_calls" and read(expected, in_pieces(random.Random(0), text)) == whole, text
            found = [json.loads(part) if kind == "arguments" else part for kind, part in parts if kind != "reasoning"]
            assert found == [item for call in calls for item in call], text
        assert is_allowed(engine, grammar_of(engine, model, THINKS | body), text), text


def test_a_later_turn_has_the_words_the_calls_and_the_results(case):
    family, model = case
    asking = calling([("weather", json.loads(OSLO)), ("weather", json.loads(ROME))], content="Look")
    results = [{"role": "tool", "tool_call_id": key, "content": text} for key, text in [("id1", "Dry"), ("id0", "Wet")]]
    text = prompt_of(model, [*ASK, asking, *results], tools=[WEATHER])
    assert text.index("Forecast") < max(text.index("Look"), text.index("Oslo")) < text.index("Wet") < text.index("Dry")
    if "Nemo-" not in family.published:  # which adds ids
        assert family.calls.replace('"7"', "'7'").replace('"Oslo"', "'Oslo'") in (
            text.replace('"7"', "'7'").replace('"Oslo"', "'Oslo'")
        )


def test_the_ends_of_a_turn_and_vllms_parser_are_known(case):
    family, model = case
    assert {model.tokenizer.special_tokens[token_id] for token_id in turn_end_ids(model.tokenizer)} == {*family.ends}
    with warnings.catch_warnings(action="error"):
        check_parsers(model.chat_format, family.parser, None)
    with pytest.warns(UserWarning, match="hermes"):
        check_parsers(model.chat_format, "hermes", None)


@pytest.mark.parametrize("name", ["glm-4.7", "muse", "nano-v2"])
def test_a_gguf_file_has_the_same_ends(tmp_path, name):
    model = model_with(tmp_path, FAMILIES[name].template, control=TOKENS)
    ends = model.tokenizer.inner.convert_ids_to_tokens(turn_end_ids(model.tokenizer))
    assert set(ends) == set(FAMILIES[name].ends)
    assert read(expected_of(model), [FAMILIES[name].thought + FAMILIES[name].calls])[0][1:] == BOTH_CALLS


def test_reasoning_is_turned_off_and_comes_back_with_a_call(case):
    family, model = case
    on, off = (prompt_of(model, ASK, enable_thinking=is_on) for is_on in (True, False))
    if any(name in family.published for name in ("GLM", "V3.1", "Nano", "LFM3", "Qwen3.5")):
        assert off.rstrip().endswith("</think>") and not on.rstrip().endswith("</think>")
    if any(name in family.published for name in ("GLM", "muse", "LFM2.5-8B", "LFM3", "Ministral", "Nemotron-3")):
        messages = [*ASK, calling([("weather", {})], reasoning="Cold?"), {"role": "tool", "content": "Wet"}]
        assert prompt_of(model, messages, tools=[WEATHER]).count("Cold?") == 1


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("", {}),
        ("a='it's', b='print('x')'", {"a": "it's", "b": "print('x')"}),
        (r"a='\x41\u00e9\U0001f999\ud83e\udd99\d\u12'", {"a": r"Aé🦙🦙\d\u12"}),
        ('a="""x"\n""" , b = [ 1, (2,), ],', {"a": 'x"\n', "b": [1, [2]]}),
        ("a={'k': None, 1: true}, n-1=-.5, c=1_000", {"a": {"k": None, "1": True}, "n-1": -0.5, "c": 1000}),
        *((broken, None) for broken in ("'Oslo'", "a=1+2", "a=open('x')", "a=1, a=2", "a=[1}", "a=nan", "a=[1 2]")),
    ],
)
def test_python_arguments(own, written, arguments):
    text, expected = f"So <|tool_call_start|>[weather({written})]<|tool_call_end|>", expected_of(own["lfm2"])
    parts, reason = read(expected, text)
    assert read(expected, [text]) == (parts, reason) and parts[:2] == [("content", "So"), ("call", "weather")]
    assert reason == ("length" if arguments is None else "tool_calls") and len(parts) == 3
    assert arguments is None or json.loads(parts[2][1]) == arguments


def test_deep_brackets_do_not_overflow_the_stack(own):
    assert read(expected_of(own["lfm2"]), [IN_LFM2.replace("2", "[" * 5000)])[1] == "length"


def test_calls_on_lines_of_their_own_as_in_olmo_3(engine):
    template = LFM2_5.replace("<|tool_call_start|>[", "<function_calls>").replace("]<|tool_call_end|>", "</f>")
    model = served(engine, template.replace("){{ ', '", "){{ '\\n'"))
    text = "<function_calls>weather(city='Oslo', days=2)\nweather(city='7')</f>"
    assert read(expected_of(model), text) == (BOTH_CALLS, "tool_calls")


def test_muses_messages(engine, own):
    model, thought = own["muse"], FAMILIES["muse"].thought
    words = thought + " to=user<|message|>Look"
    said = [("reasoning", "Hm"), ("content", "Look")]
    assert read(expected_of(model, tools=[]), words) == (said, "stop")
    doubled = IN_MUSE.replace("weather", "weather.weather")
    assert read(expected_of(model), f"{words}<|eom|><|start|>assistant{doubled}")[0] == said + BOTH_CALLS
    assert forced_after(engine, model, [" to=self", "<|message|>", *"zz"]) == "<|eom|><|start|>assistant"
    guide = grammar_of(engine, model, {"messages": ASK, "guided_choice": ["Look"]})
    assert is_allowed(engine, guide.copy(), words) and not is_allowed(engine, guide, words + "s")
    assert "Look<|eom|>" in prompt_of(model, [*ASK, calling([("weather", {})], content="Look")], tools=[WEATHER])
    assert "strength: xhigh" in prompt_of(model, ASK, reasoning_effort="max")
    assert "strength: low" in prompt_of(model, ASK, chat_template_kwargs={"reasoning_strength": "low"})
    assert prompt_of(model, ASK, reasoning_effort="none").endswith(thought.replace("Hm", ""))


@pytest.mark.parametrize("written", ["<think>\n\n</think>\n\n", "</think>", "<think>\n", ""])
def test_a_continued_answer_reasons_only_if_it_has_begun_to(engine, written):
    """Before it, Qwen3.5's template writes the first, GLM-4.7's the second and Nemotron Nano v2's the third."""
    turn = "{{ m.role }}: {% if m.role == 'assistant' %}{{ " + repr(written) + " }}{% endif %}{{ m.content }}</s>"
    model = served(engine, "{# </think> #}{% for m in messages %}" + turn + "{% endfor %}")
    lead = "<think></think>" if written == "<think>\n" else written
    for begun, shown, kind in [("<think>\nSo", "<think>\nSo", "reasoning"), ("So", f"{lead}So", "content")]:
        messages, body = [*ASK, {"role": "assistant", "content": begun}], {"continue_final_message": True, "tools": []}
        assert prompt_of(model, messages, **body) == f"user: Rain?</s>assistant: {shown}"
        assert read(expected_of(model, messages=messages, **body), ["on"])[0] == [(kind, "on")]


def test_a_chat_needs_no_question_and_may_have_an_empty_answer(engine):
    """Qwen3.5's template refuses the one, and Ministral 3's the other."""
    checks = (
        "{{ raise_exception('No user') if 'user' not in messages | map(attribute='role') }}"
        "{% for m in messages %}{{ raise_exception('Empty') if not (m.content or m.tool_calls) }}{% endfor %}"
    )
    model = served(engine, checks + FAMILIES["ministral-3"].template)
    assert prompt_of(model, [BRIEF]) == f"system: {BRIEF['content']}</s>user:  </s>assistant: "
    assert prompt_of(model, ROUND[1:]).startswith("user:  </s>assistant: [TOOL_CALLS]weather")
    assert "</s>assistant:  </s>user" in prompt_of(model, [*ASK, {"role": "assistant", "content": ""}, *ASK])


def test_each_round_of_deepseeks_results_is_opened(engine):
    result = "{{ '<|tool~outputs~begin|>' if loop.index == 3 else '\\n' }}<|tool~output~begin|>{{ m.content }}"
    turn = deepseek("<|User|>{{ m.role }}: {{ m.content }}")
    either = "{% if m.role == 'tool' %}" + deepseek(result) + "{% else %}" + turn + "{% endif %}"
    model = served(engine, FAMILIES["deepseek-r1"].template.replace(turn, either))
    opened = deepseek("<|tool~calls~end|><|end~of~sentence|><|tool~outputs~begin|><|tool~output~begin|>Wet")
    assert prompt_of(model, [*ROUND, *ROUND[1:]]).count(opened) == 2


def test_mistrals_thinking_parts(own):
    model, text = own["ministral-3"], {"type": "text", "text": "So"}
    system = {"role": "system", "content": [{"type": "thinking", "thinking": "[/THINK]", "closed": True}]}
    answer = {"role": "assistant", "content": [{"type": "thinking", "thinking": [text | {"text": "Hm"}]}, text]}
    [request] = reply_to(model, {"messages": [system, *ASK, answer, *ASK]}).requests
    said = "system: [THINK][/THINK][/THINK]</s>user: Rain?</s>assistant: [THINK]Hm[/THINK]So</s>user: Rain?</s>"
    assert model.tokenizer.decode(request.prompt, False) == f"{said}assistant: "
    assert model.tokenizer.decode(request.prompt).count("THINK") == 1  # the others are tokens
    for refused in (system | {"role": "user"}, system | {"content": [system["content"][0] | {"closed": False}]}):
        with pytest.raises(RequestError, match="thinking"):
            reply_to(model, {"messages": [refused]})


def test_a_distill_without_deepseeks_tokens_is_asked_for_hermes_calls(tmp_path):
    model = model_with(tmp_path, FAMILIES["deepseek-r1"].template, control=("<s>", "</s>", deepseek("<|User|>")))
    assert "<tool_call>" in prompt_of(model, ASK, tools=[WEATHER])


def test_many_calls_with_words_between_them(own):
    """None is surely over until the answer is, and the answer is then searched once for all of them."""
    parts, reason = read(expected_of(own["glm-4.7"]), ["</think>" + f"{FAMILIES['glm-4.7'].calls}And" * 200])
    assert (parts, reason) == ([*BOTH_CALLS, ("content", "And")] * 200, "tool_calls")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "token", "found"),
    [
        ("moonshotai-Kimi-K2", "<|tool_call_begin|>", "refused"),
        ("Kimi-K2-Instruct", "<|tool_call_begin|>", "refused"),
        ("deepseek-ai-DeepSeek-V3.2", deepseek("|DSML|"), "refused"),
        ("upstage-Solar-Open-100B", "<|tool_calls|>", "refused"),
        ("openbmb-MiniCPM5-1B", "<function", "refused"),
        ("meetkai-functionary-medium-v3.2", "<|eot_id|>", "in Hermes format"),
        ("ibm-granite-granite-3.3-2B-Instruct", "<|tool_call|>", "JSON after <|tool_call|>"),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|START_ACTION|>", "JSON after <|START_ACTION|>"),
    ],
)
def test_other_published_templates(tmp_path, name, token, found):
    assert found in str(model_with(tmp_path, published_template(name), control=("<s>", "</s>", token)).chat_format)


def test_unreadable_calls_in_tokens_of_their_own_are_refused(engine):
    model = served(engine, LFM2_5.replace("List of tools", "Tools").replace("}}(", "}} with ("))
    with pytest.raises(RequestError, match=r"<\|tool_call_start\|>, in a format that nybble cannot read"):
        prompt_of(model, ASK, tools=[WEATHER])
    assert "Rain?" in prompt_of(model, ASK, tools=[WEATHER], tool_choice="none")


RENDERERS = {
    "glm-4.7": FAMILIES["glm-4.7"],
    "lfm2": FAMILIES["lfm2"],
    "lfm2-thinking": FAMILIES["lfm2.5"]._replace(published="LFM2-8B-A1B"),
    "deepseek3.1": FAMILIES["deepseek-v3.1"],
    "glimmer": FAMILIES["muse"],
    "nemotron-3-nano": Family("", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Hm\n</think>\n", IN_XML),
    "qwen3.8": Family("", "", "Hm\n</think>\n\n", IN_XML),
    "qwen3-vl-instruct": Family("", "", "", IN_HERMES),
    "qwen3-vl-thinking": Family("", "", "Hm\n</think>\n\n", IN_HERMES),
}


@pytest.mark.parametrize("renderer", RENDERERS)
def test_a_model_with_only_a_renderer_of_ollamas_calls_tools(tmp_path, renderer):
    family, model = RENDERERS[renderer], model_with(tmp_path, renderer=renderer)
    thought = [("reasoning", "Hm")] if family.thought else []
    assert read(expected_of(model), [family.thought + family.calls]) == (thought + BOTH_CALLS, "tool_calls")
    assert all(word in prompt_of(model, ROUND, tools=[WEATHER]) for word in ("Forecast", "Oslo", "Wet"))


@pytest.mark.slow
@pytest.mark.parametrize("renderer", [name for name, family in RENDERERS.items() if family.published])
def test_such_a_renderer_writes_what_the_makers_template_writes(tmp_path, renderer):
    ours = model_with(tmp_path, renderer=renderer)
    theirs = served_with(Tokenizer(ours.tokenizer.inner, published_template(RENDERERS[renderer].published)))
    thinking = [*ASK, ROUND[1] | ({} if "lfm2" in renderer else {"reasoning_content": "Hm"}), ROUND[2]]
    for messages in (ASK, [*ASK, SUN, *ASK], ROUND, thinking, [*thinking, SUN, *ASK]):
        for is_on in (True, False):
            own, published = (prompt_of(model, [BRIEF, *messages], think=is_on) for model in (ours, theirs))
            assert own == published.replace(
                "<think></think>", "</think>" if "deepseek" in renderer else "<think></think>"
            )
