"""Images on their way through a chat template."""

import base64
import io

import pytest

from nybble import LLM, RequestError, SamplingParams
from tests.tiny import CHAT_TEMPLATE, EXACT
from tests.vision.test_families import GREEDY, assert_answers
from tests.vision.tiny import oracle_answer, picture, question

NOTHING = SamplingParams(max_tokens=0)
IMAGE = "<|vision_start|>" + "<|image_pad|>" * 15 + "<|vision_end|>"  # of 40 by 24 pixels
SMALL_IMAGE = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"


@pytest.fixture(scope="module")
def llm(seeing):
    return LLM(seeing("qwen3-vl"), **EXACT, limit_mm_per_prompt={"image": 3}, max_model_len=180)


def prompt_of(llm, messages, **options):
    return llm.get_tokenizer().decode(llm.chat(messages, NOTHING, **options)[0].prompt_token_ids)


def test_openai_parts(llm, seeing):
    picture(0).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "image_pil", "image_pil": picture(1)}]
    [result] = llm.chat([{"role": "user", "content": content}], GREEDY)
    assert_answers(result, oracle_answer(seeing("qwen3-vl"), "qwen3-vl", question(picture(0), picture(1)), 6))


def test_a_placeholder_that_a_user_types_stays_text(llm):
    [result] = llm.chat(question("<|image_pad|>", picture(0), "<|image_", "pad|>"), NOTHING)
    tokenizer = llm.get_tokenizer()
    assert result.prompt_token_ids.count(tokenizer.image_token_id) == 15
    assert tokenizer.decode(result.prompt_token_ids) == f"user: <|image_pad|>{IMAGE}<|image_pad|></s>assistant:"


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{% for part in m.content %}{{ part.text or raise_exception('Only text') }}{% endfor %}",
    ],
)
def test_a_template_that_writes_no_images_still_shows_them(llm, content):
    template = CHAT_TEMPLATE.replace("{{ m.content }}", content)
    assert prompt_of(llm, question("a", picture(0), "b"), chat_template=template) == f"user: a{IMAGE}b</s>assistant:"


@pytest.mark.parametrize("role", ["user", "tool"])
def test_the_line_breaks_beside_an_image_stay(llm, role):
    """Those that the template writes, and those of the text."""
    template = TOOL_TEMPLATE.replace(": {{ m.content }}", "\n{{ m.content }}\n")
    for parts, shown in [([picture(0)], IMAGE), (["a\n", picture(0), "\nb", "c"], f"a\n{IMAGE}\nb\nc")]:
        messages = [question(*parts)[0] | {"role": role}]
        assert prompt_of(llm, messages, chat_template=template) == f"{role}\n{shown}\n</s>assistant:"


def test_images_stay_with_results_that_are_put_in_order(llm):
    calls = [{"id": name, "function": {"name": "f", "arguments": {}}} for name in "ab"]
    results = [
        {**question(image)[0], "role": "tool", "tool_call_id": name}
        for name, image in (("b", picture(1, 16, 16)), ("a", picture(0)))
    ]
    prompt = prompt_of(llm, [{"role": "assistant", "tool_calls": calls}, *results], chat_template=TOOL_TEMPLATE)
    assert f"{IMAGE}</s>tool: {SMALL_IMAGE}" in prompt


TOOL_TEMPLATE = CHAT_TEMPLATE.replace(
    "</s>",
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>",
).replace("<tool_call>{{ call.function | tojson }}", "<tool_call>\n{{ call.function | tojson }}\n")


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([picture(0)] * 4, r"may have 3 images \(--limit-mm-per-prompt\), and this one has 4"),
        ([picture(0, 64, 64)] * 3, "images take at least 192"),
        ([picture(0, 201, 1)], "201 by 1 pixels"),
    ],
)
def test_what_is_past_a_limit_is_refused(llm, images, message):
    with pytest.raises(RequestError, match=message):
        llm.chat(question(*images))


def test_an_image_three_pixels_high_is_not_taken_for_three_channels(llm):
    assert prompt_of(llm, question(picture(0, 12, 3))).count("<|image_pad|>") == 4


def test_a_text_model_refuses_an_image_anywhere_in_a_chat(tiny):
    llm, message = LLM(tiny, **EXACT), "only text, not an image. It has no vision tower"
    with pytest.raises(RequestError, match=message):
        llm.chat([*question(picture(0)), {"role": "assistant", "content": "a"}, *question("b")])
    with pytest.raises(RequestError, match=message):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": picture(0)}})
